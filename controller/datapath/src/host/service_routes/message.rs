//! The routes, rules and next hop as netlink has them.

use std::net::IpAddr;
use std::ops::Range;

use nix::libc::{RTM_DELROUTE, RTM_DELRULE, RTM_GETROUTE, RTM_GETRULE, RTM_NEWROUTE, RTM_NEWRULE};
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType,
};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};
use tidegate_common::routing::metric;
use tidegate_common::{Family, InterfaceIndex};

use super::Port;
use crate::host::request::{Request, attribute};

/// As in `ip route show table all proto 116`.
pub(crate) const PROTOCOL: RouteProtocol = RouteProtocol::Other(116);
/// Every lookup reads it first, so it takes no rule, and routing daemons do not announce what it holds.
pub(crate) const LOCAL_TABLE: u32 = 255;
/// One for each port. Each rule costs every route lookup on the node a comparison, so they are few.
pub(crate) const PORT_TABLES: Range<u32> = 29_800..29_800 + 128;
/// Ahead of the rules of the CNIs, and of VPNs that take all traffic.
const RULE_PRIORITY: u32 = 90;
/// IPv6 turns a route to `lo` into one that rejects, unless it goes by a next hop object. Routing daemons count
/// their own up from 1, and FRR's end at 250 million.
const NEXT_HOP_ID: u32 = 2_980_000_000;

const LEAST_IPV6_MTU: u32 = 1280;
const IPV6_TCP_HEADERS: u32 = 60;

// From linux/rtnetlink.h and linux/nexthop.h.
const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;
const RTAX_MTU: u32 = 2;
const NHA_ID: u16 = 1;
const NHA_OIF: u16 = 5;

/// One address, sent to `lo`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub table: u32,
    pub address: IpAddr,
    /// The source and the MTU.
    pub via: Option<(IpAddr, u32)>,
}

impl Route {
    pub(crate) fn dump(family: Family) -> Request {
        let mut message = RouteMessage::default();
        (message.header.address_family, message.header.protocol) = (number_of(family), PROTOCOL);
        Request::of(RTM_GETROUTE, 0, &message)
    }

    pub(crate) fn read(message: &RouteMessage) -> Option<Self> {
        let ip = |address: &RouteAddress| match *address {
            RouteAddress::Inet(address) => Some(IpAddr::from(address)),
            RouteAddress::Inet6(address) => Some(address.into()),
            _ => None,
        };
        let (mut table, mut address, mut source, mut priority, mut sizes) = (None, None, None, None, &[][..]);
        for found in &message.attributes {
            match found {
                RouteAttribute::Table(number) => table = Some(*number),
                RouteAttribute::Destination(to) => address = ip(to),
                RouteAttribute::PrefSource(from) => source = ip(from),
                RouteAttribute::Priority(number) => priority = Some(*number),
                RouteAttribute::Metrics(all) => sizes = all.as_slice(),
                _ => {}
            }
        }
        let mut route = Self { table: table?, address: address?, via: None };
        let mtu = sizes.last().and_then(|last| match *last {
            RouteMetric::Mtu(mtu) => Some(mtu),
            RouteMetric::Advmss(segment) => segment.checked_add(IPV6_TCP_HEADERS),
            _ => None,
        });
        route.via = source.zip(mtu.filter(|&mtu| mtu >= LEAST_IPV6_MTU && route.sizes(mtu) == sizes));
        (message.header.protocol == PROTOCOL && priority == Some(route.metric())).then_some(route)
    }

    /// Without `via`, it deletes the route.
    pub(crate) fn request(&self) -> Request {
        let (mut message, is_ipv4) = (RouteMessage::default(), self.address.is_ipv4());
        let header = &mut message.header;
        (header.address_family, header.protocol) = (number_of(Family::of(self.address)), PROTOCOL);
        (header.kind, header.destination_prefix_length) =
            (RouteType::Unicast, if is_ipv4 { 32 } else { 128 });
        header.scope = if is_ipv4 { RouteScope::Link } else { RouteScope::Universe };
        message.attributes = vec![
            RouteAttribute::Table(self.table),
            RouteAttribute::Destination(self.address.into()),
            RouteAttribute::Priority(self.metric()),
            if is_ipv4 {
                RouteAttribute::Oif(InterfaceIndex::LOOPBACK.id)
            } else {
                RouteAttribute::NhId(NEXT_HOP_ID)
            },
        ];
        let Some((source, mtu)) = self.via else { return Request::of(RTM_DELROUTE, 0, &message) };
        message.attributes.push(RouteAttribute::PrefSource(source.into()));
        message.attributes.push(RouteAttribute::Metrics(self.sizes(mtu)));
        Request::of(RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE, &message)
    }

    /// The kernel learns no path MTU for a next hop object without a gateway, nor behind a rule that selects by port.
    fn sizes(&self, mtu: u32) -> Vec<RouteMetric> {
        if self.address.is_ipv6() {
            // This fits every path. The node may still receive more.
            vec![RouteMetric::Mtu(LEAST_IPV6_MTU), RouteMetric::Advmss(mtu - IPV6_TCP_HEADERS)]
        } else if self.table == LOCAL_TABLE {
            vec![RouteMetric::Mtu(mtu)]
        } else {
            // A locked MTU lets routers fragment.
            vec![RouteMetric::Lock(1 << RTAX_MTU), RouteMetric::Mtu(mtu)]
        }
    }

    fn metric(&self) -> u32 {
        if self.table == LOCAL_TABLE { metric::WHOLE_ADDRESS } else { metric::ONE_PORT }
    }
}

/// Sends the node's own connections to one port to a table.
#[derive(Clone, Copy)]
pub(crate) struct Rule {
    pub port: Port,
    pub table: u32,
}

impl Rule {
    pub(crate) fn dump() -> Request {
        Request::of(RTM_GETRULE, 0, &RuleMessage::default())
    }

    /// `None` if it is not ours.
    pub(crate) fn read(message: &RuleMessage) -> Option<Self> {
        let (mut table, mut protocol, mut number) = (None, None, None);
        for found in &message.attributes {
            match found {
                RuleAttribute::Table(found) => table = Some(*found).filter(|it| PORT_TABLES.contains(it)),
                RuleAttribute::IpProtocol(found) => protocol = Some(u8::from(*found)),
                RuleAttribute::DestinationPortRange(range) => number = Some(range.start),
                _ => {}
            }
        }
        let port = Port { family: family_of(message.header.family)?, protocol: protocol?, number: number? };
        let rule = Self { port, table: table? };
        message.attributes.contains(&RuleAttribute::Priority(RULE_PRIORITY)).then_some(rule)
    }

    pub(crate) fn add(self) -> Request {
        Request::of(RTM_NEWRULE, NLM_F_CREATE | NLM_F_EXCL, &self.message())
    }

    pub(crate) fn delete(self) -> Request {
        Request::of(RTM_DELRULE, 0, &self.message())
    }

    fn message(self) -> RuleMessage {
        let (mut message, Port { family, protocol, number }) = (RuleMessage::default(), self.port);
        (message.header.family, message.header.action) = (number_of(family), RuleAction::ToTable);
        message.attributes = vec![
            RuleAttribute::Priority(RULE_PRIORITY),
            RuleAttribute::Iifname("lo".into()),
            RuleAttribute::IpProtocol(protocol.into()),
            RuleAttribute::DestinationPortRange(RulePortRange { start: number, end: number }),
            RuleAttribute::Table(self.table),
            // systemd-networkd deletes every other rule that it did not make.
            RuleAttribute::Protocol(RouteProtocol::Kernel),
        ];
        message
    }
}

pub(crate) fn add_next_hop() -> Request {
    let header = [AddressFamily::Inet6.into(), 0, PROTOCOL.into(), 0, 0, 0, 0, 0];
    let loopback = attribute(NHA_OIF, InterfaceIndex::LOOPBACK.id.to_ne_bytes());
    let attributes = [attribute(NHA_ID, NEXT_HOP_ID.to_ne_bytes()), loopback];
    Request::new(RTM_NEWNEXTHOP, NLM_F_CREATE | NLM_F_EXCL, &header, &attributes)
}

pub(crate) fn delete_next_hop() -> Request {
    Request::new(RTM_DELNEXTHOP, 0, &[0; 8], &[attribute(NHA_ID, NEXT_HOP_ID.to_ne_bytes())])
}

fn number_of(family: Family) -> AddressFamily {
    if family == Family::V4 { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

pub(crate) fn family_of(number: AddressFamily) -> Option<Family> {
    Family::ALL.into_iter().find(|&family| number_of(family) == number)
}
