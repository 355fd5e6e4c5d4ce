//! Enters a new flow in the table, under a source port that makes its replies unique.

use core::ops::ControlFlow;

use aya_ebpf::bindings::{__sk_buff, xdp_md};
use bytemuck::Zeroable;
use tidegate_common::table::{Inserted, Search, Words};
use tidegate_common::{DropReason, Event, Flow, progress, protocol, side};

use super::{ports, store, tcp};
use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::maps::count;
use crate::kernel::stack::{Socket, socket_for};
use crate::kernel::table::{Draft, draft};
use crate::kernel::{argument, argument_mut, global, loads, repeat};
use crate::packet::{Kind, Packet, same};
use crate::{older, service};

/// Values of [`Draft::failure`].
const NONE: u32 = 0;
const NO_PORT: u32 = 1;
const NO_RECORD: u32 = 2;

/// Starts `flow` as one that changes nothing.
#[inline(never)]
pub fn begin(packet: &Packet, flow: &mut Flow) {
    let is_tcp = packet.key.protocol == protocol::TCP;
    *flow = Flow::zeroed();
    flow.rewritten = packet.key.tuple;
    (flow.interface, flow.payer) = (packet.pod, packet.pod);
    flow.flags = if is_tcp && packet.kind != Kind::Opening { Flow::PICKED_UP } else { 0 };
    flow.sent = if is_tcp { progress::SEEN | progress::SEQUENCED } else { progress::SEEN };
    if packet.has_turned_round {
        (flow.flags, flow.received) = (Flow::REPLY, progress::SEEN);
    }
    flow.partner_side = if packet.key.side == side::IN { side::OUT } else { side::IN };
}

#[inline(always)]
pub fn open<F: Frame>(frame: F, packet: &Packet, flow: &mut Flow) -> Result<(), DropReason> {
    let failure = match F::IS_XDP {
        true => open_in_xdp(frame.context().cast(), packet, flow),
        false => open_in_tc(frame.context().cast(), packet, flow),
    };
    match failure {
        NONE => Ok(()),
        NO_PORT => Err(DropReason::NoSourcePort),
        _ => Err(DropReason::FlowInsertFailed),
    }
}

global! {
    pub fn open_in_xdp(context: *mut xdp_md, packet: *const Packet, flow: *mut Flow) -> u32 {
        try_to_open(Xdp::at(context), packet, flow).unwrap_or(NO_RECORD)
    }
}

global! {
    pub fn open_in_tc(context: *mut __sk_buff, packet: *const Packet, flow: *mut Flow) -> u32 {
        try_to_open(Skb::at(context), packet, flow).unwrap_or(NO_RECORD)
    }
}

#[inline(always)]
fn try_to_open(frame: impl Frame, packet: *const Packet, flow: *mut Flow) -> Option<u32> {
    let (packet, flow) = (argument(packet)?, argument_mut(flow)?);
    if packet.has_leftover {
        forget(packet);
    }
    let draft = draft()?;
    // With its own port, a host DNAT flow could not be told from a connection that the same socket makes straight to
    // the backend.
    let must_move = flow.has(Flow::HOST_DNAT) | !flow.rewritten.source.is(&packet.key.tuple.source);
    (draft.search, draft.must_move) = (Search::zeroed(), must_move.into());
    repeat(ports::ATTEMPTS, |attempt| attempt_to_open(frame, packet, flow, draft, attempt));
    Some(draft.failure)
}

#[inline(never)]
pub fn forget(packet: &Packet) {
    if let Some(found) = store::find(&packet.key, packet.now) {
        store::end(found.record, found.life);
    }
}

#[inline(always)]
fn attempt_to_open(
    frame: impl Frame,
    packet: &Packet,
    flow: &mut Flow,
    draft: &mut Draft,
    attempt: u32,
) -> ControlFlow<()> {
    if draft.must_move != 0 && packet.has_ports() {
        ports::pick(flow, packet.key.protocol, attempt);
    }
    fill(packet, flow, draft);
    if is_free(frame, packet, flow, draft, attempt) {
        draft.failure = NO_RECORD;
        match store::insert(draft, packet.now) {
            Inserted::Yes => {
                draft.failure = NONE;
                count(Event::FlowOpened);
                if draft.record.is_counted() {
                    loads::follow(&draft.record, true);
                }
                return ControlFlow::Break(());
            }
            Inserted::Contested => {}
            _ => {
                count(Event::FlowTableFull);
                return ControlFlow::Break(());
            }
        }
    } else {
        (draft.must_move, draft.failure) = (1, NO_PORT);
    }
    if (draft.failure == NO_RECORD || attempt == 0) && join(packet, flow) {
        draft.failure = NONE;
    }
    let is_hopeless = draft.failure == NO_PORT && !packet.has_ports();
    if draft.failure == NONE || is_hopeless { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

#[inline(never)]
fn fill(packet: &Packet, flow: &mut Flow, draft: &mut Draft) {
    flow.flags &= !Flow::TRANSLATED;
    if !same(&flow.rewritten, &packet.key.tuple) {
        flow.flags |= Flow::TRANSLATED;
    }
    draft.record.write(&packet.key, flow, packet.now);
    draft.record.next =
        [if packet.key.protocol == protocol::TCP { tcp::end_of(packet) } else { packet.now }; 2];
}

/// Whether the packets of the other direction would be this flow's alone.
#[inline(always)]
fn is_free(frame: impl Frame, packet: &Packet, flow: &Flow, draft: &Draft, attempt: u32) -> bool {
    let other = draft.record.key(!flow.has(Flow::REPLY));
    ports::make_way(packet, other, attempt)
        && (draft.must_move == 0
            || !service::is_node_port(packet, flow.rewritten.source_port)
                && !older::has_masqueraded(packet, &flow.rewritten)
                && socket_for(frame, other, packet.is_ipv6()) == Socket::None)
}

/// Follows the choice of another CPU that was first with the same connection.
#[inline(never)]
fn join(packet: &Packet, flow: &mut Flow) -> bool {
    let Some(winner) = store::find(&packet.key, packet.now) else { return false };
    let is_twin = winner.record.view(|it| it.interface == flow.interface && it.flags & Flow::DENIED == 0);
    if is_twin {
        winner.record.view(|record| record.read(winner.life, winner.is_reply, flow));
    }
    is_twin
}
