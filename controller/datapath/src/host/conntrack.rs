//! The connections that netfilter tracks.

use std::io;

use netlink_packet_netfilter::conntrack::{
    self, ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Status,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use nix::libc::{AF_INET, AF_INET6, NFNL_SUBSYS_CTNETLINK};
use rtnetlink::packet_core::{Nla, ParseableParametrized};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use tidegate_common::{Family, Tuple, protocol};

use super::request::{Connection, Request, attribute, nested};
use super::{call, read_sysctl};

// From linux/netfilter/nfnetlink_conntrack.h, nf_conntrack_tcp.h and nf_conntrack_sctp.h.
const CT_NEW: u16 = (NFNL_SUBSYS_CTNETLINK as u16) << 8;
const CT_GET: u16 = CT_NEW | 1;
const CT_DELETE: u16 = CT_NEW | 2;
const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_PARTS: [u16; 2] = [1, 2];
const IPV4_ENDS: [u16; 2] = [1, 2];
const IPV6_ENDS: [u16; 2] = [3, 4];
const PROTOCOL_AND_PORTS: [u16; 3] = [1, 2, 3];
const PROTOINFO_SCTP: u16 = 3;
const PROTOINFO_SCTP_STATE: u16 = 1;
const TCP_TIME_WAIT: u8 = 7;
const TCP_CLOSE: u8 = 8;
const SCTP_CLOSED: u8 = 1;

/// A TCP, UDP or SCTP connection that has not closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracked {
    pub protocol: u8,
    /// The client's packets, before any NAT.
    pub original: Tuple,
    /// The same packets after it: the reverse of the reply tuple.
    pub translated: Tuple,
    /// More than one exchange, or a whole handshake.
    pub is_assured: bool,
}

/// Any request makes the kernel load conntrack. It tracks nothing until a rule needs it.
pub(super) fn load_modules() -> io::Result<()> {
    const CT_GET_STATS: u16 = CT_NEW | 5;
    Connection::open(NETLINK_NETFILTER)?.ask(&Request::new(CT_GET_STATS, 0, &[0; 4], &[]), 0, |_| {})
}

/// Shows `visitor` the connections of both families. A kernel without conntrack has none.
pub fn visit(mut visitor: impl FnMut(Tracked)) -> io::Result<()> {
    // A request would make the kernel load the modules.
    match read_sysctl("net.netfilter.nf_conntrack_count") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        Ok(count) if count == "0" => return Ok(()),
        _ => {}
    }
    let request = Request::of(CT_GET, 0, &NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0));
    Connection::open(NETLINK_NETFILTER)?.dump(&request, |body| read(body).into_iter().for_each(&mut visitor))
}

/// The next packet of each starts a new connection. One that has gone already is no error.
pub fn delete(connections: &[Tracked]) -> io::Result<()> {
    let request = |&Tracked { protocol, original: tuple, .. }: &Tracked| {
        let (family, kinds, skipped) = match tuple.source.family() {
            Family::V4 => (AF_INET, IPV4_ENDS, 12),
            Family::V6 => (AF_INET6, IPV6_ENDS, 0),
        };
        let ends = [tuple.source, tuple.destination];
        let addresses = [0, 1].map(|end| attribute(kinds[end], &ends[end].octets[skipped..]));
        let ports = [tuple.source_port, tuple.destination_port].map(|port| port.number.to_be_bytes());
        let values = [&[protocol][..], &ports[0], &ports[1]];
        let transport = [0, 1, 2].map(|field| attribute(PROTOCOL_AND_PORTS[field], values[field]));
        let parts = [nested(TUPLE_PARTS[0], &addresses), nested(TUPLE_PARTS[1], &transport)];
        Request::new(CT_DELETE, 0, &[family as u8, 0, 0, 0], &[nested(TUPLE_ORIGINAL, &parts)])
    };
    let refusals =
        Connection::open(NETLINK_NETFILTER)?.change(&Vec::from_iter(connections.iter().map(request)))?;
    refusals.into_iter().find(|error| error.kind() != io::ErrorKind::NotFound).map_or(Ok(()), Err)
}

fn read(body: &[u8]) -> Option<Tracked> {
    let message = NetfilterMessage::parse_with_param(body, CT_NEW).ok()?;
    let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = message.inner else {
        return None;
    };
    let (mut original, mut reply, mut is_assured) = (None, None, false);
    for attribute in attributes {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(parts) => original = read_tuple(&parts),
            ConntrackAttribute::CtaTupleReply(parts) => reply = read_tuple(&parts),
            ConntrackAttribute::CtaStatus(status) => is_assured = status.contains(Status::Assured),
            ConntrackAttribute::CtaProtoInfo(details) if details.iter().any(is_closed) => return None,
            _ => {}
        }
    }
    let ((protocol, original), (_, reply)) = original.zip(reply)?;
    let mut translated = reply;
    reply.reverse_into(&mut translated);
    let is_served = [protocol::TCP, protocol::UDP, protocol::SCTP].contains(&protocol);
    is_served.then_some(Tracked { protocol, original, translated, is_assured })
}

/// The protocol and the tuple. `None` if the protocol has no ports.
fn read_tuple(parts: &[conntrack::Tuple]) -> Option<(u8, Tuple)> {
    let (mut protocol, mut addresses, mut ports) = (None, [None; 2], [None; 2]);
    for part in parts {
        match part {
            conntrack::Tuple::Ip(fields) => fields.iter().for_each(|field| match *field {
                IPTuple::SourceAddress(address) => addresses[0] = Some(address.into()),
                IPTuple::DestinationAddress(address) => addresses[1] = Some(address.into()),
                _ => {}
            }),
            conntrack::Tuple::Proto(fields) => fields.iter().for_each(|field| match *field {
                ProtoTuple::Protocol(number) => protocol = Some(number.into()),
                ProtoTuple::SourcePort(port) => ports[0] = Some(port.into()),
                ProtoTuple::DestinationPort(port) => ports[1] = Some(port.into()),
                _ => {}
            }),
            _ => {}
        }
    }
    let (source, destination) = (addresses[0]?, addresses[1]?);
    Some((protocol?, Tuple { source, destination, source_port: ports[0]?, destination_port: ports[1]? }))
}

fn is_closed(details: &ProtoInfo) -> bool {
    match details {
        ProtoInfo::TCP(fields) => {
            fields.iter().any(|field| matches!(field, ProtoInfoTCP::State(TCP_TIME_WAIT | TCP_CLOSE)))
        }
        ProtoInfo::Other(other) if other.kind() == PROTOINFO_SCTP => {
            let mut fields = vec![0; other.value_len()];
            other.emit_value(&mut fields);
            call::find(&fields, PROTOINFO_SCTP_STATE) == Some(&[SCTP_CLOSED])
        }
        _ => false,
    }
}
