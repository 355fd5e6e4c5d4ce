//! The tables of iptables' legacy back end.

use std::collections::BTreeMap;
use std::{fs, io, iter};

use nix::libc::{NF_DROP, NF_INET_FORWARD};
use tidegate_common::Family;

use super::{Chain, HOOKS_OF_FORWARDED, STOPPING_TARGETS, Table};
use crate::host::call::split;
use crate::sys::read_iptables_option;

const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
const DROP: i32 = -NF_DROP - 1;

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
    const TARGET_NAME_AT: usize = 2;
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
    let (hooks, firsts, policies, bytes) = (info[0], &info[1..6], &info[6..11], info[12]);
    let entries = &ask(GET_ENTRIES, &bytes.to_ne_bytes(), ENTRIES_AT + bytes as usize)?[ENTRIES_AT..];

    // After its addresses, an entry says where its target and the next entry begin.
    let offsets_at = if family == Family::V4 { 88 } else { 140 };
    let offsets = |at: usize| Some(split::<[u16; 2]>(entries.get(at + offsets_at..)?)?.0.map(usize::from));
    let target = |at: usize| entries.get(at + offsets(at)?[0]..);
    let starts = iter::successors(Some(0), |&at| Some(at + offsets(at)?[1]).filter(|&next| next > at));
    let text =
        |at, from| Some(String::from_utf8_lossy(target(at)?.get(from..)?.split(|&byte| byte == 0).next()?));
    // The standard target has no name. Its verdict is negative, or the entry to jump to.
    let verdict = |at| Some(split::<i32>(target(at)?.get(TARGET_DATA_AT..)?)?.0);
    let used = || (0..BUILT_IN.len()).filter(|hook| hooks & 1 << hook != 0);
    let mut names =
        BTreeMap::from_iter(used().map(|hook| (firsts[hook] as usize, BUILT_IN[hook].to_owned())));
    // Any other chain begins with an ERROR target that holds its name.
    let headings = starts.clone().filter(|&at| text(at, TARGET_NAME_AT).is_some_and(|it| it == "ERROR"));
    names.extend(headings.filter_map(|at| Some((at, text(at, TARGET_DATA_AT)?.into()))));
    let chain_at = |at: usize| names.range(..=at).next_back().map(|(_, name)| name);

    let mut table = Table { place, name: name.into(), ..Table::default() };
    for (at, name) in starts.filter_map(|at| Some((at, chain_at(at)?))) {
        let is_on = |hook: i32| name == BUILT_IN[hook as usize];
        let sees_forwarded = HOOKS_OF_FORWARDED.into_iter().any(is_on);
        let chain = table.chains.entry(name.clone()).or_insert(Chain { sees_forwarded, ..Chain::default() });
        match (text(at, TARGET_NAME_AT).as_deref(), verdict(at)) {
            (Some(""), Some(DROP)) => {
                chain.stops = true;
                table.drops_forwarded |=
                    is_on(NF_INET_FORWARD) && policies[NF_INET_FORWARD as usize] as usize == at;
            }
            (Some(""), Some(next @ 0..)) => chain.jumps.extend(chain_at(next as usize).cloned()),
            (other, _) => chain.stops |= other.is_some_and(|it| STOPPING_TARGETS.contains(&it)),
        }
    }
    Ok(table)
}
