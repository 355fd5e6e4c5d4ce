//! Connections that are older than the hooks. The agent copies from netfilter which end is the client, and its
//! destination after DNAT.

use tidegate_common::{Backend, Flow, FlowKey, Tuple, older, protocol};

use crate::kernel::maps::{Entry, NODE_ADDRESSES, OLDER_FLOWS, Table, has_older};
use crate::kernel::table::other_key;
use crate::packet::{Kind, Packet};

/// Sets [`Flow::OLDER`] on a new flow that `older_flows` may list. [`recall`] checks that before policy decides.
#[inline(always)]
pub fn flag_candidate(packet: &Packet, flow: &mut Flow) {
    let may_be_listed = packet.key.protocol == protocol::TCP || has_older(older::DATAGRAMS);
    if packet.kind == Kind::Ordinary && may_be_listed && !flow.is_balanced() {
        flow.flags |= Flow::OLDER;
    }
}

#[inline(always)]
fn ask(packet: &Packet, is_reply: bool) -> Option<Entry<Tuple>> {
    let key = other_key(packet.is_dry_run)?;
    *key = FlowKey { side: 0, ..packet.key };
    if is_reply {
        packet.key.tuple.reverse_into(&mut key.tuple);
    }
    OLDER_FLOWS.entry(key)
}

#[inline(always)]
pub fn may_be_datagram(packet: &Packet) -> bool {
    packet.key.protocol == protocol::UDP && has_older(older::DATAGRAMS)
}

#[inline(never)]
pub fn is_reply(packet: &Packet) -> bool {
    ask(packet, true).is_some()
}

#[inline(never)]
pub fn is_listed(packet: &Packet) -> bool {
    ask(packet, false).is_some() || is_reply(packet)
}

/// Whether netfilter has given an older connection these ends.
#[inline(never)]
pub fn has_masqueraded(packet: &Packet, tuple: &Tuple) -> bool {
    has_older(older::MASQUERADED)
        && other_key(packet.is_dry_run).is_some_and(|key| {
            *key = FlowKey { tuple: *tuple, side: 0, ..packet.key };
            OLDER_FLOWS.contains(key)
        })
}

/// Where netfilter sends a client's packet.
#[inline(always)]
pub fn backend(packet: &Packet) -> Option<Backend> {
    Some(ask(packet, false)?.read(|real| Backend::new(real.destination, real.destination_port)))
}

/// For a segment to a Service that neither a hook nor netfilter has translated: whether its connection is lost.
/// netfilter also leaves a segment alone that is outside the window of one of its connections. A connection that it
/// knows and does not translate is older than the Service, and lives on if the address `has_own_host`.
#[inline(never)]
pub fn is_orphan(packet: &Packet, has_own_host: bool) -> bool {
    let is_mid_stream = packet.key.protocol == protocol::TCP && packet.kind == Kind::Ordinary;
    let lives = |real: &Tuple| has_own_host || !real.destination.is(&packet.key.tuple.destination);
    is_mid_stream && packet.is_trackable() && !ask(packet, false).is_some_and(|real| real.read(lives))
}

/// Notes the real peer in the packet, and the direction in the flow. Otherwise takes [`Flow::OLDER`] off.
#[inline(never)]
pub fn recall(packet: &mut Packet, flow: &mut Flow) {
    let as_request = ask(packet, false);
    let Some(real) = as_request.or_else(|| ask(packet, true)) else {
        flow.flags &= !Flow::OLDER;
        return;
    };
    flow.flags &= !Flow::PICKED_UP;
    // A new flow was begun as if the packet came from the client.
    if as_request.is_none() && !flow.has(Flow::REPLY) {
        let is_nodes = real.read(|real| NODE_ADDRESSES.contains(&real.source));
        flow.flags = flow.flags & !Flow::EXEMPT | Flow::REPLY | if is_nodes { Flow::EXEMPT } else { 0 };
    }
    let is_egress = packet.is_egress(flow);
    real.read(|real| {
        packet.older_peer = if is_egress { real.destination } else { real.source };
        packet.older_port = real.destination_port;
    });
}
