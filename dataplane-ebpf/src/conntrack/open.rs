//! Enters a new flow in the table, under a source port that makes its replies unique.

use core::ops::ControlFlow;

use bytemuck::Zeroable;
use tidegate_common::{
    DropReason, Event, Flow, FlowKey, InterfaceIndex, MARK_EGRESS, Port, progress, protocol, side,
};

use super::pair::{self, Place};
use super::state;
use crate::kernel::frame::Frame;
use crate::kernel::maps::{FLOWS_PENDING, Table, count};
use crate::kernel::stack::{Socket, socket_for};
use crate::kernel::{random_below, repeat, setting};
use crate::packet::{Kind, Packet, reverse, same};
use crate::{service, shortcut};

const PORT_ATTEMPTS: u32 = 32;
/// From this attempt on, a closed connection gives up its port before its time.
const EVICTING_ATTEMPT: u32 = 4;

/// Starts `flow` as one that changes nothing.
#[inline(never)]
pub fn begin(packet: &Packet, flow: &mut Flow) {
    let mid_stream = packet.key.protocol == protocol::TCP && packet.kind != Kind::Opening;
    *flow = Flow::zeroed();
    flow.rewritten = packet.key.tuple;
    (flow.interface, flow.payer) = (packet.pod, packet.pod);
    flow.flags = if mid_stream { Flow::PICKED_UP } else { 0 };
    flow.sent = progress::SEEN;
    flow.partner_side = if packet.key.side == side::IN { side::OUT } else { side::IN };
}

/// What the hook where a connection came in asks of the hook where it leaves.
#[derive(Clone, Copy, PartialEq)]
pub enum Entered {
    /// No hook saw it come in.
    Unseen,
    AsItIs,
    ToMasquerade,
}

/// For a connection that is leaving the node, takes over what was decided where it came in.
#[inline(never)]
pub fn inherit(packet: &Packet, flow: &mut Flow) -> Entered {
    let mut reply = packet.key;
    reverse(&packet.key.tuple, &mut reply.tuple);
    let Some(entry) = pair::find(&reply) else { return Entered::Unseen };
    let (flags, marks, deadline) = entry.read(|entered| (entered.flags, entered.marks, entered.deadline));
    let from_pod = entry.read(|entered| entered.interface != InterfaceIndex::NONE);
    if flags & Flow::REPLY == 0 || deadline <= packet.now {
        return Entered::Unseen;
    }
    let payer = entry.read(|entered| entered.payer);
    if payer != InterfaceIndex::NONE {
        flow.payer = payer;
    }
    flow.marks |= marks & MARK_EGRESS;
    flow.flags |= flags & Flow::EXEMPT;
    if flags & Flow::DETOUR != 0 {
        flow.flags |= Flow::REPLY_BY_LOOPBACK;
    }
    if flags & (Flow::TRANSLATED | Flow::DETOUR) == Flow::TRANSLATED && from_pod {
        flow.flags |= Flow::REPLY_BY_NODE;
    }
    if flags & Flow::MASQUERADE_ON_EXIT == 0 { Entered::AsItIs } else { Entered::ToMasquerade }
}

/// Whether replies to a connection that is leaving could be taken for those of a masqueraded flow on an uplink,
/// or for a new connection to a NodePort. The node's sockets and the CNI's masquerade may pick any port.
#[inline(never)]
pub fn could_clash(frame: impl Frame, packet: &Packet, flow: &Flow) -> bool {
    let (port, (first, last)) = (packet.key.tuple.source_port, source_ports());
    let is_contested = (first..=last).contains(&port.number) && frame.interface() != InterfaceIndex::LOOPBACK
        || (packet.key.protocol == protocol::UDP && service::is_node_port(packet, port));
    if !is_contested {
        return false;
    }
    // A Service's reply that has been translated already: by a device on top of this one, or on `lo`.
    let mut request = FlowKey { side: flow.partner_side, ..packet.key };
    reverse(&packet.key.tuple, &mut request.tuple);
    !pair::find(&request).is_some_and(|entry| {
        entry.read(|flow| service::is_balanced(flow) & !flow.has(Flow::REPLY) & (flow.deadline > packet.now))
    })
}

#[inline(always)]
fn source_ports() -> (u16, u16) {
    (setting(|all| &all.first_source_port), setting(|all| &all.last_source_port))
}

#[inline(never)]
pub fn open(frame: impl Frame, packet: &Packet, flow: &mut Flow) -> Result<(), DropReason> {
    if packet.has_leftover {
        pair::forget(&packet.key);
    }
    state::renew(packet, flow);
    let mut claimed = false;
    repeat(if packet.has_ports() { PORT_ATTEMPTS } else { 1 }, |attempt| {
        // A detour could not be told from a connection that the same socket makes straight to the backend.
        let moves =
            attempt > 0 || flow.has(Flow::DETOUR) || !flow.rewritten.source.is(&packet.key.tuple.source);
        if moves {
            let (first, last) = source_ports();
            flow.rewritten.source_port = Port::from(first + random_below(u32::from(last - first) + 1) as u16);
        }
        claimed = claim_reply(frame, packet, flow, moves, attempt >= EVICTING_ATTEMPT);
        if claimed { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    if claimed { insert(packet, flow) } else { Err(DropReason::NoSourcePort) }
}

#[inline(always)]
fn claim_reply(frame: impl Frame, packet: &Packet, flow: &mut Flow, moves: bool, evict: bool) -> bool {
    if !same(&flow.rewritten, &packet.key.tuple) {
        flow.flags |= Flow::TRANSLATED;
    }
    let reply = pair::partner_key(&packet.key, flow);
    if moves
        && (service::is_node_port(packet, flow.rewritten.source_port)
            || socket_for(frame, &reply, packet.is_ipv6()) != Socket::None)
    {
        return false;
    }
    if let Some(other) = pair::find(&reply) {
        // Another CPU is opening this very flow, or the client's half was evicted.
        let is_ours = pair::points_at(other, &packet.key);
        let (is_reply, expired, closed) = other.read(|other| {
            (
                other.has(Flow::REPLY) & (other.interface == packet.pod),
                other.deadline <= packet.now,
                state::is_closed(other),
            )
        });
        if is_ours && is_reply && !expired && other.read(|other| other.sent == 0) {
            return true;
        }
        if !(is_ours || expired || (evict && closed)) {
            return false;
        }
        pair::delete(&reply);
    }
    pair::put_partner(&packet.key, flow, &reply, Place::NewPending)
}

#[inline(never)]
fn insert(packet: &Packet, flow: &mut Flow) -> Result<(), DropReason> {
    let reply = pair::partner_key(&packet.key, flow);
    if FLOWS_PENDING.put_new(&packet.key, flow) {
        shortcut::forget(&packet.key);
        shortcut::forget(&reply);
        count(Event::FlowOpened);
        return Ok(());
    }
    // Another CPU was first with the same connection: follow its choice.
    let winner = FLOWS_PENDING.entry(&packet.key);
    if !winner.is_some_and(|winner| winner.read(|winner| same(&winner.rewritten, &flow.rewritten))) {
        FLOWS_PENDING.delete(&reply);
    }
    winner.ok_or(DropReason::FlowInsertFailed)?.read(|winner| *flow = *winner);
    Ok(())
}
