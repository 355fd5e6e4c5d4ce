//! The destinations that IPsec policies cover. A packet that a program sends to one would leave in clear.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::{io, iter};

use ipnet::IpNet;
use nix::libc::{AF_INET, AF_INET6, EPROTONOSUPPORT};
use rtnetlink::sys::protocols::NETLINK_XFRM;
use tidegate_common::protocol;
use tidegate_common::routing::Covered;

use super::call::find;
use super::request::{Connection, Request};

// From linux/xfrm.h.
const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRMNLGRP_EXPIRE: u32 = 2;
const XFRMNLGRP_POLICY: u32 = 4;
const XFRM_POLICY_OUT: u8 = 1;
const XFRM_POLICY_BLOCK: u8 = 1;
const XFRM_MODE_TRANSPORT: u8 = 0;
const XFRMA_TMPL: u16 = 5;
const XFRMA_IF_ID: u16 = 31;

/// The netlink groups that report each change of a policy.
pub(super) const GROUPS: [u32; 2] = [XFRMNLGRP_POLICY, XFRMNLGRP_EXPIRE];

// Places in `struct xfrm_userpolicy_info`.
const DESTINATION: usize = 0;
const SOURCE: usize = 16;
const PORT: usize = 32;
const PORT_MASK: usize = 34;
const FAMILY: usize = 40;
const DESTINATION_LENGTH: usize = 42;
const SOURCE_LENGTH: usize = 43;
const PROTOCOL: usize = 44;
const DIRECTION: usize = 160;
const ACTION: usize = 161;
const ATTRIBUTES: usize = 168;
// Of `struct xfrm_user_tmpl`.
const TEMPLATE_MODE: usize = 48;
const TEMPLATE_SIZE: usize = 64;

pub(super) fn read_policies() -> io::Result<Vec<Policy>> {
    let mut policies = Vec::new();
    if let Some(connection) = if_supported(Connection::open(NETLINK_XFRM))? {
        let request = Request::new(XFRM_MSG_GETPOLICY, 0, &[], &[]);
        match connection.dump(&request, |bytes| policies.extend(Policy::read(bytes))) {
            // `doctor` may run without privileges, and has its own check of those.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            outcome => outcome?,
        }
    }
    policies.sort_by_key(|policy| (policy.destination.prefix_len(), policy.destination));
    Ok(policies)
}

/// What the policies cover, by destination. A packet may take an address that `is_ours` after a program has asked,
/// so such a source stands for any. A node that is a VPN gateway also has policies for other hosts' packets.
pub(super) fn destinations(policies: &[Policy], is_ours: impl Fn(IpNet) -> bool) -> BTreeMap<IpNet, Covered> {
    let mut all = BTreeMap::<IpNet, Covered>::new();
    for &Policy { source, destination, covered, .. } in policies {
        let covered = if is_ours(source) {
            covered
        } else {
            covered.only_from(source.addr().into(), source.netmask().into())
        };
        // The programs see only the longest match, so a range takes on what the wider ones cover.
        let wider = iter::successors(Some(destination), IpNet::supernet).find_map(|it| all.get(&it));
        all.insert(destination, wider.map_or(covered, |wider| wider.and(covered)));
    }
    all
}

/// A destination whose replies are decrypted after the hooks.
pub(super) fn in_transport_mode(policies: &[Policy]) -> Option<IpNet> {
    // One for a single port is that of an overlay, whose device sees its packets in clear.
    policies.iter().find(|policy| policy.is_transport && policy.covered.port == 0).map(|it| it.destination)
}

pub(super) fn if_supported<T>(opened: io::Result<T>) -> io::Result<Option<T>> {
    match opened {
        Err(error) if error.raw_os_error() == Some(EPROTONOSUPPORT) => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Policy {
    source: IpNet,
    destination: IpNet,
    covered: Covered,
    is_transport: bool,
}

impl Policy {
    /// `None` if it concerns no Service, lets packets bypass IPsec, or is that of an xfrm interface, which a
    /// route leads to.
    fn read(bytes: &[u8]) -> Option<Self> {
        let attributes = bytes.get(ATTRIBUTES..)?;

        let (templates, protocol) = (find(attributes, XFRMA_TMPL), bytes[PROTOCOL]);
        let acts = templates.is_some() || bytes[ACTION] == XFRM_POLICY_BLOCK;
        let has_services = [0, protocol::TCP, protocol::UDP, protocol::SCTP].contains(&protocol);
        if bytes[DIRECTION] != XFRM_POLICY_OUT
            || !acts
            || !has_services
            || find(attributes, XFRMA_IF_ID).is_some()
        {
            return None;
        }
        let pair = |place: usize| [bytes[place], bytes[place + 1]];
        let range = |place: usize, length: usize| {
            let address = match u16::from_ne_bytes(pair(FAMILY)).into() {
                AF_INET => IpAddr::from(*bytes[place..].first_chunk::<4>()?),
                AF_INET6 => IpAddr::from(*bytes[place..].first_chunk::<16>()?),
                _ => return None,
            };
            Some(IpNet::new(address, bytes[length]).ok()?.trunc())
        };
        let port = if pair(PORT_MASK) == [0xff; 2] { u16::from_be_bytes(pair(PORT)) } else { 0 };
        Some(Self {
            source: range(SOURCE, SOURCE_LENGTH)?,
            destination: range(DESTINATION, DESTINATION_LENGTH)?,
            covered: Covered::new(protocol, port),
            is_transport: templates.is_some_and(|all| {
                all.chunks_exact(TEMPLATE_SIZE).all(|it| it[TEMPLATE_MODE] == XFRM_MODE_TRANSPORT)
            }),
        })
    }
}
