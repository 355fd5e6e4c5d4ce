//! The node's netfilter chains, read from the kernel: the image has no `nft` or `iptables`.

use std::{fs, io, iter};

use nix::libc::{
    EINVAL, EPROTONOSUPPORT, NF_DROP, NF_INET_FORWARD, NFNL_SUBSYS_NFTABLES, NFPROTO_BRIDGE, NFPROTO_INET,
    NFPROTO_IPV4, NFPROTO_IPV6, NFT_MSG_GETCHAIN, NFT_MSG_GETTABLE,
};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use tidegate_common::Family;

use super::call::{find, find_text, find_u32, split};
use super::request::{Connection, Request};
use crate::sys::read_iptables_option;

#[non_exhaustive]
pub struct Table {
    /// Such as `nftables table ip nat`, or `iptables-legacy`.
    pub place: String,
    pub name: String,
    pub chains: Vec<String>,
    /// A chain on the forward hook drops what no rule accepts.
    pub drops_forwarded: bool,
}

/// The tables of nftables, with those of iptables' nf_tables back end.
pub fn of_nftables() -> io::Result<Vec<Table>> {
    // From linux/netfilter/nf_tables.h.
    const TABLE: u16 = 1;
    const NAME: u16 = 3;
    const HOOK: u16 = 4;
    const HOOK_NUMBER: u16 = 1;
    const POLICY: u16 = 5;
    let mut tables: Vec<Table> = Vec::new();
    let note = |body: &[u8]| {
        let ([family, ..], fields): ([u8; 4], _) = split(body)?;
        let families =
            [(NFPROTO_INET, "inet"), (NFPROTO_IPV4, "ip"), (NFPROTO_IPV6, "ip6"), (NFPROTO_BRIDGE, "bridge")];
        let (family, name) =
            (families.iter().find(|it| it.0 == i32::from(family))?.1, find_text(fields, TABLE)?);
        Some((format!("nftables table {family} {name}"), name.to_owned(), fields.to_vec()))
    };
    dump(NFT_MSG_GETTABLE, |body| {
        let table = |(place, name, _)| Table { place, name, chains: Vec::new(), drops_forwarded: false };
        tables.extend(note(body).map(table));
    })?;
    dump(NFT_MSG_GETCHAIN, |body| {
        let Some((place, _, fields)) = note(body) else { return };
        let Some(table) = tables.iter_mut().find(|table| table.place == place) else { return };
        let is = |fields, kind, value: i32| find_u32(fields, kind) == Some((value as u32).to_be());
        table.chains.extend(find_text(&fields, NAME).map(String::from));
        table.drops_forwarded |= is(&fields, POLICY, NF_DROP)
            && find(&fields, HOOK).is_some_and(|hook| is(hook, HOOK_NUMBER, NF_INET_FORWARD));
    })?;
    Ok(tables)
}

fn dump(kind: i32, visitor: impl FnMut(&[u8])) -> io::Result<()> {
    let request = Request::new((NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, 0, &[0; 4], &[]);
    match Connection::open(NETLINK_NETFILTER).and_then(|connection| connection.dump(&request, visitor)) {
        // The kernel has no nftables.
        Err(error) if matches!(error.raw_os_error(), Some(EINVAL | EPROTONOSUPPORT)) => Ok(()),
        outcome => outcome,
    }
}

/// Only the tables that are loaded: asking for another would load it.
pub fn of_legacy_iptables() -> io::Result<Vec<Table>> {
    let mut tables = Vec::new();
    for (family, prefix) in [(Family::V4, "ip"), (Family::V6, "ip6")] {
        let names = match fs::read_to_string(format!("/proc/net/{prefix}_tables_names")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            names => names?,
        };
        for name in names.lines() {
            tables.push(legacy_table(family, format!("{prefix}tables-legacy"), name)?);
        }
    }
    Ok(tables)
}

/// The layouts are those of linux/netfilter_ipv4/ip_tables.h, and of its twin for IPv6.
fn legacy_table(family: Family, place: String, name: &str) -> io::Result<Table> {
    const GET_INFO: i32 = 64;
    const GET_ENTRIES: i32 = 65;
    const NAME_BYTES: usize = 32;
    const ENTRIES_AT: usize = 40;
    const TARGET_DATA_AT: usize = 32;
    let ask = |option, header: &[u8], length| {
        let mut buffer = Vec::from(name);
        buffer.resize(NAME_BYTES, 0);
        buffer.extend(header);
        buffer.resize(length, 0);
        read_iptables_option(family, option, &mut buffer).map(|()| buffer)
    };
    // The hooks in use, each one's first entry and its policy, and the number and bytes of all entries.
    let info: [u32; 13] = bytemuck::pod_read_unaligned(&ask(GET_INFO, &[], NAME_BYTES + 52)?[NAME_BYTES..]);
    let (hooks, policies, bytes) = (info[0], &info[6..11], info[12]);
    let entries = &ask(GET_ENTRIES, &bytes.to_ne_bytes(), ENTRIES_AT + bytes as usize)?[ENTRIES_AT..];

    // After its addresses, an entry says where its target and the next entry begin.
    let offsets_at = if family == Family::V4 { 88 } else { 140 };
    let offsets = |at: usize| Some(split::<[u16; 2]>(entries.get(at + offsets_at..)?)?.0.map(usize::from));
    let target = |at: usize| entries.get(at + offsets(at)?[0]..);
    let starts = iter::successors(Some(0), |&at| Some(at + offsets(at)?[1]).filter(|&next| next > at));
    // A chain begins with an ERROR target that holds its name.
    let chain = |at| {
        let name = target(at).filter(|it| it.get(2..8) == Some(b"ERROR\0"))?.get(TARGET_DATA_AT..)?;
        Some(String::from_utf8_lossy(name.split(|&byte| byte == 0).next()?).into())
    };
    let policy = target(policies[NF_INET_FORWARD as usize] as usize);
    let verdict = policy.and_then(|it| Some(split::<i32>(it.get(TARGET_DATA_AT..)?)?.0));
    let drops_forwarded = hooks & 1 << NF_INET_FORWARD != 0 && verdict == Some(-NF_DROP - 1);
    Ok(Table { place, name: name.into(), chains: starts.filter_map(chain).collect(), drops_forwarded })
}
