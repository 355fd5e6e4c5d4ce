//! The destinations that IPsec policies cover. A packet that a program sends to one would leave in clear.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use futures::Stream;
use ipnet::IpNet;
use nix::libc::{AF_INET, AF_INET6, EPROTONOSUPPORT};
use rtnetlink::packet_core::NlasIterator;
use rtnetlink::sys::protocols::NETLINK_XFRM;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, TokioSocket};

use super::request::{Connection, Request};

// From linux/xfrm.h.
const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRMNLGRP_EXPIRE: u32 = 2;
const XFRMNLGRP_POLICY: u32 = 4;
const XFRM_POLICY_OUT: u8 = 1;
const XFRM_POLICY_BLOCK: u8 = 1;
const XFRMA_TMPL: u16 = 5;
const XFRMA_IF_ID: u16 = 31;

// Places in `struct xfrm_userpolicy_info`, which starts with the destination.
const FAMILY: usize = 40;
const PREFIX_LENGTH: usize = 42;
const DIRECTION: usize = 160;
const ACTION: usize = 161;
const ATTRIBUTES: usize = 168;

pub fn covered_destinations() -> io::Result<BTreeSet<IpNet>> {
    let mut found = BTreeSet::new();
    if let Some(connection) = if_supported(Connection::open(NETLINK_XFRM))? {
        let request = Request::new(XFRM_MSG_GETPOLICY, 0, &[], &[]);
        match connection.dump(&request, |policy| found.extend(destination(policy))) {
            // `doctor` may run without privileges, and has its own check of those.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            outcome => outcome?,
        }
    }
    Ok(found)
}

/// An item for each change of a policy, and for each overrun.
pub fn changes() -> io::Result<impl Stream<Item = ()> + use<>> {
    let mut socket = if_supported(TokioSocket::new(NETLINK_XFRM))?;
    if let Some(socket) = socket.as_mut().map(TokioSocket::socket_mut) {
        socket.bind_auto()?;
        [XFRMNLGRP_POLICY, XFRMNLGRP_EXPIRE]
            .into_iter()
            .try_for_each(|group| socket.add_membership(group))?;
    }
    Ok(futures::stream::unfold(socket, async |socket| {
        let _ = socket.as_ref()?.recv_from_full().await;
        Some(((), socket))
    }))
}

fn if_supported<T>(opened: io::Result<T>) -> io::Result<Option<T>> {
    match opened {
        Err(error) if error.raw_os_error() == Some(EPROTONOSUPPORT) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// `None` if the policy lets packets bypass IPsec, or is that of an xfrm interface, which a route leads to.
fn destination(policy: &[u8]) -> Option<IpNet> {
    let attributes = policy.get(ATTRIBUTES..)?;
    let has = |kind| NlasIterator::new(attributes).map_while(Result::ok).any(|found| found.kind() == kind);
    let acts = has(XFRMA_TMPL) || policy[ACTION] == XFRM_POLICY_BLOCK;
    if policy[DIRECTION] != XFRM_POLICY_OUT || !acts || has(XFRMA_IF_ID) {
        return None;
    }
    let address = match u16::from_ne_bytes(*policy[FAMILY..].first_chunk()?).into() {
        AF_INET => IpAddr::from(*policy.first_chunk::<4>()?),
        AF_INET6 => IpAddr::from(*policy.first_chunk::<16>()?),
        _ => return None,
    };
    Some(IpNet::new(address, policy[PREFIX_LENGTH]).ok()?.trunc())
}
