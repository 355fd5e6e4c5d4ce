//! The tables of nftables, with those of iptables' nf_tables back end.

use std::io;

use nix::libc::{
    EINVAL, EPROTONOSUPPORT, NF_DROP, NF_INET_FORWARD, NFNL_SUBSYS_NFTABLES, NFPROTO_BRIDGE, NFPROTO_INET,
    NFPROTO_IPV4, NFPROTO_IPV6, NFT_MSG_GETCHAIN, NFT_MSG_GETRULE, NFT_MSG_GETTABLE, NFT_REG_VERDICT,
};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::{Chain, HOOKS_OF_FORWARDED, STOPPING_TARGETS, Table};
use crate::host::call::{attributes, find, find_text, find_u32, split};
use crate::host::request::{Connection, Request};

// From linux/netfilter/nf_tables.h.
const TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const HOOK_NUMBER: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
/// Of an expression, and of a target of iptables.
const NAME: u16 = 1;
/// Of an expression, and of an `immediate`.
const DATA: u16 = 2;
const LOOKUP_DESTINATION: u16 = 3;
const VERDICT: u16 = 2;
const VERDICT_CODE: u16 = 1;
const VERDICT_CHAIN: u16 = 2;

pub(super) fn without_rules() -> io::Result<Vec<Table>> {
    let mut tables = Vec::new();
    dump(NFT_MSG_GETTABLE, |place, fields| {
        tables.extend(find_text(fields, TABLE).map(|name| Table {
            place,
            name: name.into(),
            ..Table::default()
        }));
    })?;
    dump(NFT_MSG_GETCHAIN, |place, fields| {
        let Some(table) = tables.iter_mut().find(|table| table.place == place) else { return };
        let is_on = |hook| find(fields, CHAIN_HOOK).is_some_and(|it| is(it, HOOK_NUMBER, hook));
        let stops = is(fields, CHAIN_POLICY, NF_DROP);
        table.drops_forwarded |= stops && is_on(NF_INET_FORWARD);
        let chain =
            Chain { sees_forwarded: HOOKS_OF_FORWARDED.into_iter().any(is_on), stops, ..Chain::default() };
        table.chains.extend(find_text(fields, CHAIN_NAME).map(|name| (name.into(), chain)));
    })?;
    Ok(tables)
}

pub fn of_nftables() -> io::Result<Vec<Table>> {
    let mut tables = without_rules()?;
    dump(NFT_MSG_GETRULE, |place, fields| {
        let table = tables.iter_mut().find(|table| table.place == place);
        let Some(chain) = table.and_then(|it| it.chains.get_mut(find_text(fields, RULE_CHAIN)?)) else {
            return;
        };
        attributes(find(fields, RULE_EXPRESSIONS).unwrap_or_default()).for_each(|(_, it)| note(chain, it));
    })?;
    Ok(tables)
}

fn note(chain: &mut Chain, expression: &[u8]) {
    let data = find(expression, DATA).unwrap_or_default();
    match find_text(expression, NAME) {
        Some("reject" | "queue") => chain.stops = true,
        Some("target") => {
            chain.stops |= find_text(data, NAME).is_some_and(|it| STOPPING_TARGETS.contains(&it))
        }
        Some("lookup") => chain.stops |= is(data, LOOKUP_DESTINATION, NFT_REG_VERDICT),
        Some("immediate") => {
            let verdict = find(data, DATA).and_then(|value| find(value, VERDICT)).unwrap_or_default();
            chain.stops |= is(verdict, VERDICT_CODE, NF_DROP);
            chain.jumps.extend(find_text(verdict, VERDICT_CHAIN).map(String::from));
        }
        _ => {}
    }
}

fn is(fields: &[u8], kind: u16, value: i32) -> bool {
    find_u32(fields, kind) == Some((value as u32).to_be())
}

/// Shows `visitor` the place of each object's table, and the object's attributes.
fn dump(kind: i32, mut visitor: impl FnMut(String, &[u8])) -> io::Result<()> {
    let families =
        [(NFPROTO_INET, "inet"), (NFPROTO_IPV4, "ip"), (NFPROTO_IPV6, "ip6"), (NFPROTO_BRIDGE, "bridge")];
    let visit = |body: &[u8]| {
        if let Some(([family, ..], fields)) = split::<[u8; 4]>(body)
            && let Some((_, family)) = families.iter().find(|it| it.0 == i32::from(family))
            && let Some(name) = find_text(fields, TABLE)
        {
            visitor(format!("nftables table {family} {name}"), fields);
        }
    };
    let request = Request::new((NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, 0, &[0; 4], &[]);
    match Connection::open(NETLINK_NETFILTER).and_then(|connection| connection.dump(&request, visit)) {
        // The kernel has no nftables.
        Err(error) if matches!(error.raw_os_error(), Some(EINVAL | EPROTONOSUPPORT)) => Ok(()),
        outcome => outcome,
    }
}
