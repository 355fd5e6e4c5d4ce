//! The one netfilter rule that Tidegate may need, in the nftables table `inet tidegate`.
//!
//! A packet that a program hands to the stack on `lo` goes one way only: a hook takes its reply before netfilter
//! could see that. Tracked, its connection would be invalid from the second packet on.

use std::io;

use nix::libc::{
    NF_INET_PRE_ROUTING, NF_IP_PRI_RAW, NFNL_MSG_BATCH_BEGIN, NFNL_MSG_BATCH_END, NFNL_SUBSYS_NFTABLES,
    NFPROTO_INET, NFT_CMP_EQ, NFT_META_IIF, NFT_MSG_DELTABLE, NFT_MSG_GETRULE, NFT_MSG_NEWCHAIN,
    NFT_MSG_NEWRULE, NFT_MSG_NEWTABLE, NFT_PAYLOAD_LL_HEADER, NFT_REG_1,
};
use rtnetlink::packet_core::NLM_F_CREATE;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use tidegate_common::InterfaceIndex;
use tidegate_common::routing::UNTRACKED_MAC;

use super::request::{Connection, Request, attribute, nested};

const TABLE: &[u8] = b"tidegate\0";
const CHAIN: &[u8] = b"untracked\0";

/// `iif lo ether saddr UNTRACKED_MAC notrack`. Attributes are numbered as in linux/netfilter/nf_tables.h.
pub fn ensure_rule() -> io::Result<()> {
    let (connection, table) = (Connection::open(NETLINK_NETFILTER)?, attribute(1, TABLE));
    let mut is_there = false;
    connection.dump(&request(NFT_MSG_GETRULE, std::slice::from_ref(&table)), |_| is_there = true)?;
    if is_there {
        return Ok(());
    }
    let equals = |value: &[u8]| {
        expression("cmp", &[number(1, NFT_REG_1), number(2, NFT_CMP_EQ), nested(3, &[attribute(1, value)])])
    };
    let source_mac = [number(1, NFT_REG_1), number(2, NFT_PAYLOAD_LL_HEADER), number(3, 6), number(4, 6)];
    let rule = [
        expression("meta", &[number(1, NFT_REG_1), number(2, NFT_META_IIF)]),
        equals(&InterfaceIndex::LOOPBACK.id.to_ne_bytes()),
        expression("payload", &source_mac),
        equals(&UNTRACKED_MAC),
        expression("notrack", &[]),
    ];
    let hook = nested(4, &[number(1, NF_INET_PRE_ROUTING), number(2, NF_IP_PRI_RAW)]);
    commit(
        &connection,
        &[
            request(NFT_MSG_NEWTABLE, std::slice::from_ref(&table)),
            request(NFT_MSG_NEWCHAIN, &[table.clone(), attribute(3, CHAIN), hook, attribute(7, b"filter\0")]),
            request(NFT_MSG_NEWRULE, &[table, attribute(2, CHAIN), nested(4, &rule)]),
        ],
    )
}

/// Succeeds also if there is no table, or no nftables.
pub fn remove_rule() -> io::Result<()> {
    let Ok(connection) = Connection::open(NETLINK_NETFILTER) else { return Ok(()) };
    match commit(&connection, &[request(NFT_MSG_DELTABLE, &[attribute(1, TABLE)])]) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::Unsupported) => Ok(()),
        outcome => outcome,
    }
}

fn commit(connection: &Connection, changes: &[Request]) -> io::Result<()> {
    let bound = |kind: i32| Request::new(kind as u16, 0, &[0, 0, 0, NFNL_SUBSYS_NFTABLES as u8], &[]);
    let batch = [&[bound(NFNL_MSG_BATCH_BEGIN)], changes, &[bound(NFNL_MSG_BATCH_END)]].concat();
    connection.change(&batch)?.into_iter().next().map_or(Ok(()), Err)
}

fn request(command: i32, attributes: &[Vec<u8>]) -> Request {
    let flags = if [NFT_MSG_GETRULE, NFT_MSG_DELTABLE].contains(&command) { 0 } else { NLM_F_CREATE };
    Request::new(
        (NFNL_SUBSYS_NFTABLES << 8 | command) as u16,
        flags,
        &[NFPROTO_INET as u8, 0, 0, 0],
        attributes,
    )
}

fn expression(name: &str, data: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[attribute(1, format!("{name}\0")), nested(2, data)])
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, value.to_be_bytes())
}
