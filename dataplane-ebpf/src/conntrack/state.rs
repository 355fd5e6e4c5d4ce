//! How far a connection has come, and how long it may stay idle.

use tidegate_common::progress::{CONFIRMED, FINISHED, RESET, SEEN};
use tidegate_common::{Flow, protocol};

use crate::packet::{Kind, Packet, Part};
use crate::wire::Tcp;

/// Longer than the longest pause between two SYNs.
const TCP_OPENING: u32 = 120;
/// These two are kube-proxy's defaults.
const TCP_OPEN: u32 = 24 * 60 * 60;
const TCP_HALF_CLOSED: u32 = 60 * 60;
const TCP_CLOSED: u32 = 10;
const OTHER_UNCONFIRMED: u32 = 30;
/// Longer than netfilter's for UDP, and the same as its for SCTP.
const OTHER_CONFIRMED: u32 = 210;

#[inline(always)]
pub fn is_closed(flow: &Flow) -> bool {
    ((flow.sent | flow.received) & RESET) | (flow.sent & flow.received & FINISHED) != 0
}

#[inline(always)]
fn is_confirmed(flow: &Flow) -> bool {
    (flow.sent | flow.received) & CONFIRMED != 0
}

/// Whether the flow has earned a place that nothing can evict it from.
#[inline(always)]
pub fn is_established(flow: &Flow) -> bool {
    is_confirmed(flow) && !is_closed(flow)
}

#[inline(always)]
fn timeout(packet: &Packet, flow: &Flow) -> u32 {
    match (packet.key.protocol == protocol::TCP, is_confirmed(flow)) {
        (false, false) => OTHER_UNCONFIRMED,
        (false, true) => OTHER_CONFIRMED,
        _ if is_closed(flow) => TCP_CLOSED,
        (true, false) => TCP_OPENING,
        _ if (flow.sent | flow.received) & FINISHED != 0 => TCP_HALF_CLOSED,
        (true, true) => TCP_OPEN,
    }
}

/// Whether the deadline has come nearer than the timeout.
#[inline(always)]
pub fn is_due(packet: &Packet, flow: &Flow) -> bool {
    flow.deadline < packet.now + timeout(packet, flow)
}

/// Sets the deadline an eighth further than needed, so that most packets write nothing.
#[inline(always)]
pub fn renew(packet: &Packet, flow: &mut Flow) {
    let timeout = timeout(packet, flow);
    flow.deadline = packet.now + timeout + timeout / 8;
}

/// Counts the packet towards the flow's progress. Returns whether the entry must be written.
#[inline(always)]
pub fn advance(packet: &Packet, flow: &mut Flow, in_confirmed_table: bool) -> bool {
    if packet.part == Part::LaterFragment {
        return false;
    }
    // A later packet takes back a reset: that was forged, or the peer would have fallen silent.
    let mut sent = flow.sent & !RESET | SEEN;
    if packet.tcp_flags & Tcp::FIN != 0 {
        sent |= FINISHED;
    }
    if packet.tcp_flags & Tcp::RST != 0 {
        sent |= RESET;
    }
    let answers = flow.received != 0 && (packet.kind != Kind::Opening || !packet.has_ports());
    if answers && (!flow.has(Flow::REPLY) || flow.has(Flow::PICKED_UP)) {
        sent |= CONFIRMED;
    }

    let changed = sent != flow.sent;
    flow.sent = sent;
    let must_write = changed || is_due(packet, flow) || is_established(flow) != in_confirmed_table;
    if must_write {
        renew(packet, flow);
    }
    must_write
}
