//! Follows a TCP connection's sequence numbers, so that only its own ends can confirm or close it. The rest of
//! TCP's checks are left to them: every segment passes.

use tidegate_common::Flow;
use tidegate_common::progress::{CONFIRMED, FINISHED, REOPENING, RESET, SEEN, SEQUENCED, WAITING};
use tidegate_common::table::{FlowRecord, Words};

use crate::kernel::table::Shared;
use crate::packet::{Kind, Packet};
use crate::wire::Tcp;

/// How far loss and reordering may take a segment from the number that was expected.
const NEAR: u32 = 1 << 18;
/// The largest window.
const MOST_IN_FLIGHT: u32 = 1 << 30;

#[inline(always)]
fn is_near(a: u32, b: u32) -> bool {
    a.wrapping_sub(b).wrapping_add(NEAR) <= 2 * NEAR
}

#[inline(always)]
fn is_after(a: u32, b: u32) -> bool {
    a.wrapping_sub(b).wrapping_sub(1) < i32::MAX as u32
}

/// The sequence numbers that the segment takes.
#[inline(always)]
fn span(packet: &Packet) -> u32 {
    let data = packet.length - u32::from(packet.payload - packet.network);
    data + u32::from(packet.tcp_flags & Tcp::FIN) + u32::from(packet.tcp_flags & Tcp::SYN) / 2
}

#[inline(always)]
pub fn end_of(packet: &Packet) -> u32 {
    packet.sequence.wrapping_add(span(packet))
}

/// The sender's place in `next`, and the receiver's.
#[inline(always)]
fn places(flow: &Flow) -> (usize, usize) {
    let own = usize::from(flow.flags & Flow::REPLY);
    (own, own ^ 1)
}

/// Moves both numbers on, and returns whether the segment is one of this connection's. The sender's follows what
/// has arrived with no gap, which is what the receiver expects in a reset. After a gap, the receiver's word counts.
#[inline(always)]
pub fn follow_stream(packet: &Packet, flow: &Flow, record: Shared) -> bool {
    let (own, other) = places(flow);
    let (expected, acknowledged) = record.view(|record| (record.next[own], record.next[other]));
    if expected.wrapping_sub(packet.sequence) < span(packet) {
        record.change(|record| record.next[own] = end_of(packet));
    } else if !is_near(packet.sequence, expected) {
        return false;
    }
    let news = packet.acknowledgement.wrapping_sub(acknowledged);
    if news.wrapping_sub(1) < MOST_IN_FLIGHT && packet.tcp_flags & Tcp::ACK != 0 {
        record.change(|record| record.next[other] = packet.acknowledgement);
    }
    true
}

/// Counts the segment towards the progress in `flow`.
#[inline(never)]
pub fn advance(packet: &Packet, flow: &mut Flow, record: Shared) {
    let (own, other) = places(flow);
    let (expected, others) = record.view(|record| (record.next[own], record.next[other]));
    let answers = packet.tcp_flags & Tcp::ACK != 0 && is_near(packet.acknowledgement, others);
    let is_confirmed = (flow.sent | flow.received) & CONFIRMED != 0;
    if flow.sent & flow.received & FINISHED != 0 {
        return;
    }
    if packet.tcp_flags & Tcp::RST != 0 {
        // A reset that answers a FIN's acknowledgement is one behind.
        let is_exact = flow.sent & SEQUENCED != 0 && expected.wrapping_sub(packet.sequence) <= 1;
        let refuses = answers && flow.received & SEQUENCED != 0 && flow.sent & SEQUENCED == 0;
        if is_exact || refuses || flow.received & REOPENING != 0 {
            flow.sent |= RESET;
        }
        return;
    }
    if packet.kind == Kind::Opening && is_confirmed {
        flow.sent |= REOPENING;
        return;
    }
    if packet.tcp_flags & Tcp::SYN != 0 && flow.received & REOPENING != 0 {
        // Both ends have forgotten the old connection.
        flow.sent &= !FINISHED;
        flow.received = flow.received & !FINISHED | SEQUENCED;
        record.change(|record| record.next[other] = packet.acknowledgement);
    } else if packet.tcp_flags & Tcp::SYN != 0 && is_confirmed {
        return;
    } else if packet.tcp_flags & Tcp::SYN == 0 && flow.sent & SEQUENCED != 0 {
        if follow_stream(packet, flow, record) {
            note_segment(packet, flow, record, answers);
        }
        return;
    } else if packet.kind != Kind::Opening && flow.received & SEQUENCED != 0 && !answers {
        return;
    }
    record.change(|record| record.next[own] = end_of(packet));
    flow.sent |= SEQUENCED;
    note_segment(packet, flow, record, answers && packet.kind != Kind::Opening);
}

#[inline(never)]
fn note_segment(packet: &Packet, flow: &mut Flow, record: Shared, answers: bool) {
    // An end that goes on sending has not reset, and one that is answered has not started over.
    flow.sent = flow.sent & !(RESET | REOPENING) | SEEN;
    flow.received &= !REOPENING;
    let may_be_client = !flow.has(Flow::REPLY) || flow.has(Flow::PICKED_UP | Flow::OLDER);
    if answers && may_be_client && flow.received & SEEN != 0 {
        flow.sent |= CONFIRMED;
    }
    if packet.tcp_flags & Tcp::FIN == 0 {
        return;
    }
    flow.sent |= FINISHED;
    if flow.received & FINISHED == 0 {
        return;
    }
    let mut timestamp = 0;
    if !flow.has(Flow::REPLY) {
        flow.received |= WAITING;
        timestamp = packet.timestamp;
    } else if record.view(|record| record.next[0]) != packet.acknowledgement {
        // The two FINs crossed.
        flow.sent |= WAITING;
    }
    record.change(|record| record.next[1] = timestamp);
}

/// Whether a server in TIME_WAIT after this connection would take the SYN for a new one, as RFC 6191 and Linux do.
#[inline(always)]
pub fn would_accept(record: &FlowRecord, syn: &Packet) -> bool {
    let [sequence, timestamp] = record.next;
    if timestamp != 0 && syn.timestamp != 0 {
        is_after(syn.timestamp, timestamp)
    } else {
        is_after(syn.sequence, sequence)
    }
}
