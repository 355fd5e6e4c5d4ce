//! What other hooks have recorded about a packet's connection.

use tidegate_common::table::Words;
use tidegate_common::{Flow, FlowKey, Interface, InterfaceIndex, MARK_EGRESS, SetId, protocol, side};

use super::{ports, store};
use crate::kernel::frame::{Frame, Skb};
use crate::kernel::maps::{INTERFACES, NODE_ADDRESSES, Table};
use crate::kernel::table::other_key;
use crate::packet::{Kind, Packet};
use crate::{older, service};

/// The flow that the packet's reverse would find on `side`.
#[inline(always)]
pub(super) fn of_reverse(side: u8, packet: &Packet) -> Option<store::Found> {
    let key = other_key(packet.is_dry_run)?;
    *key = FlowKey { side, ..packet.key };
    packet.key.tuple.reverse_into(&mut key.tuple);
    store::find(key, packet.now)
}

/// The flags of the flow that the packet has on `side`, or 0.
#[inline(never)]
pub fn flags_at(side: u8, packet: &mut Packet) -> u16 {
    let own_side = core::mem::replace(&mut packet.key.side, side);
    let found = store::find(&packet.key, packet.now);
    packet.key.side = own_side;
    found.map_or(0, |it| it.record.view(|record| record.flags) | if it.is_reply { Flow::REPLY } else { 0 })
}

/// The marks of the packet's flow, unless it has none, or reuses the ends of one that has closed.
#[inline(never)]
pub fn marks_of(packet: &Packet) -> Option<u16> {
    let found = store::find(&packet.key, packet.now)?;
    (packet.kind != Kind::Opening || !found.life.is_closed())
        .then(|| found.record.view(|record| record.marks))
}

/// Whether a hook has sent the packet on as a flow's, and expects its replies on `side`.
#[inline(never)]
pub fn expects_reply(side: u8, packet: &Packet) -> bool {
    of_reverse(side, packet).is_some()
}

/// Whether the packet is leaving as a direct flow has translated it.
#[inline(never)]
pub fn was_sent_direct(packet: &Packet) -> bool {
    of_reverse(side::IN, packet).is_some_and(|it| it.record.view(|record| record.flags & Flow::DIRECT != 0))
}

/// Whether the flow has another source port only because its own was taken.
#[inline(always)]
pub fn has_moved(packet: &Packet, flow: &Flow) -> bool {
    flow.flags & (Flow::TRANSLATED | Flow::REPLY) == Flow::TRANSLATED
        && flow.rewritten.source.is(&packet.key.tuple.source)
}

/// What the hook where a connection came in asks of the hook where it leaves.
#[derive(Clone, Copy, PartialEq)]
pub enum Entered {
    /// No hook saw it come in.
    Unseen,
    /// It is a pod's answer, and no new connection.
    AsReply,
    AsItIs,
    ToSnat,
}

/// For a connection that is leaving the node, takes over what was decided where it came in.
#[inline(never)]
pub fn inherit(packet: &Packet, flow: &mut Flow) -> Entered {
    let Some(found) = of_reverse(packet.key.side, packet) else { return Entered::Unseen };
    // The hook that saw this SYN would have put a new flow in its place.
    if packet.kind == Kind::Opening && found.life.is_closed() {
        return Entered::Unseen;
    }
    let (flags, marks, quota_owner) =
        found.record.view(|entered| (entered.flags, entered.marks, entered.payer));
    let from_pod = found.record.view(|entered| entered.interface != InterfaceIndex::NONE);
    if !found.is_reply {
        return if from_pod && flags & Flow::HOST_DNAT == 0 { Entered::AsReply } else { Entered::Unseen };
    }
    if quota_owner != InterfaceIndex::NONE {
        flow.payer = quota_owner;
    }
    flow.marks |= marks & MARK_EGRESS;
    flow.flags |= flags & Flow::EXEMPT;
    if flags & Flow::HOST_DNAT != 0 {
        flow.flags |= Flow::REPLY_BY_LOOPBACK;
    }
    if flags & (Flow::TRANSLATED | Flow::HOST_DNAT) == Flow::TRANSLATED && from_pod {
        flow.flags |= Flow::REPLY_BY_NODE;
    }
    if flags & Flow::SNAT_ON_EXIT == 0 { Entered::AsItIs } else { Entered::ToSnat }
}

/// Whether a connection that is leaving needs a flow only so that its replies are not taken for another flow's, or
/// for a new connection to a Service. The node's sockets and the CNI's masquerade may pick any port.
#[inline(never)]
pub fn could_clash(skb: Skb, packet: &Packet, flow: &Flow) -> bool {
    let (port, (first, last)) = (packet.key.tuple.source_port, ports::range());
    let is_udp = packet.key.protocol == protocol::UDP;
    let is_nodes = skb.interface() != InterfaceIndex::LOOPBACK && has_nodes_address(skb, packet);
    let may_be_taken =
        is_nodes && (first..=last).contains(&port.number) && !(is_udp && is_for_tunnel(packet));
    // A new flow passes over the ports of the node's own sockets, which it can look up.
    let has_no_socket = !skb.is_from_node() || packet.key.protocol == protocol::SCTP;
    let is_contested = may_be_taken && has_no_socket
        || is_udp && is_nodes && looks_like_request(packet)
        || is_udp && service::is_frontend_at(packet, &packet.key.tuple.source, port);
    // A flow for netfilter's reply would keep the client's datagrams from following their Service.
    if !(is_contested || may_be_taken) || older::may_be_datagram(packet) && older::is_reply(packet) {
        return false;
    }
    let Some(other) = of_reverse(flow.partner_side, packet) else { return is_contested };
    // A Service's reply that has been translated already: by a device on top of this one, or on `lo`.
    other.is_reply || other.record.view(|record| record.set == SetId::NONE)
}

/// Whether the node has sent the packet, or masqueraded it. A device in several subnets has addresses that no map lists.
#[inline(never)]
fn has_nodes_address(skb: Skb, packet: &Packet) -> bool {
    let source = &packet.key.tuple.source;
    let is_devices =
        |it: &Interface| it.ipv4.is(source) | it.ipv6.is(source) | (it.flags & Interface::SUBNETS != 0);
    skb.is_from_node()
        || NODE_ADDRESSES.contains(source)
        || INTERFACES.entry(&skb.interface()).is_some_and(|device| device.read(is_devices))
}

/// VXLAN and Geneve fill the source port with a hash, and get no reply there.
#[inline(always)]
fn is_for_tunnel(packet: &Packet) -> bool {
    matches!(packet.key.tuple.destination_port.number, 4789 | 6081 | 8472)
}

/// A Service may get the datagram's source later. What the node's servers send must get no flow: it would hide
/// such a Service from their clients.
#[inline(always)]
fn looks_like_request(packet: &Packet) -> bool {
    const FIRST_EPHEMERAL: u16 = 32768;
    let (own, other) = (packet.key.tuple.source_port.number, packet.key.tuple.destination_port.number);
    (own >= FIRST_EPHEMERAL || own >= 1024 && other < FIRST_EPHEMERAL) && !is_for_tunnel(packet)
}

/// Whether the flow exists only because it [`could_clash`].
#[inline(always)]
pub fn only_holds_port(packet: &Packet, flow: &Flow) -> bool {
    packet.key.side == side::OUT
        && packet.pod == InterfaceIndex::NONE
        && !flow.has(Flow::REPLY | Flow::HOST_DNAT | Flow::DIRECT | Flow::REPLY_BY_LOOPBACK)
}
