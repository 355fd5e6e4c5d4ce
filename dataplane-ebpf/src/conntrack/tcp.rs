//! Follows a TCP connection's sequence numbers, so that only its own ends can confirm or close it. The rest of
//! TCP's checks are left to them: every segment passes.

use tidegate_common::Flow;
use tidegate_common::progress::{CONFIRMED, FINISHED, REOPENING, RESET, SEEN, SEQUENCED, WAITING};
use tidegate_common::table::{FlowRecord, Words};

use super::step::Step;
use crate::kernel::table::Shared;
use crate::packet::Packet;
use crate::wire::Tcp;

/// How far loss and reordering may take a segment from the number that was expected.
const NEAR: u32 = 1 << 18;
/// A window eight times Linux's default send buffer. A blind segment has to hit one in both of its numbers.
const WINDOW: u32 = 1 << 25;
/// How far an acknowledgement may move on at once.
const MOST_IN_FLIGHT: u32 = 1 << 27;

#[inline(always)]
fn is_near(a: u32, b: u32) -> bool {
    a.wrapping_sub(b).wrapping_add(NEAR) <= 2 * NEAR
}

#[inline(always)]
fn is_after(a: u32, b: u32) -> bool {
    a.wrapping_sub(b).wrapping_sub(1) < i32::MAX as u32
}

#[inline(always)]
pub fn end_of(packet: &Packet) -> u32 {
    packet.sequence.wrapping_add(packet.sequence_span())
}

/// The sender's place in `next`, and the receiver's.
#[inline(always)]
fn places(step: &Step) -> (usize, usize) {
    let own = usize::from(step.flags & Flow::REPLY);
    (own, own ^ 1)
}

/// Moves both numbers on, and returns whether the segment is one of this connection's. The sender's follows what has
/// arrived with no gap, which is what the receiver expects in a reset. After a gap, it follows the receiver's
/// acknowledgements.
#[inline(always)]
pub fn follow_stream(step: &Step, record: Shared, is_confirmed: bool) -> bool {
    let (own, other) = places(step);
    let (expected, acknowledged) = record.view(|record| (record.next[own], record.next[other]));
    let news = step.acknowledgement.wrapping_sub(acknowledged);
    let is_past_gap =
        || step.sequence.wrapping_sub(expected) < WINDOW && news.wrapping_add(WINDOW) < 2 * WINDOW;
    if expected.wrapping_sub(step.sequence) < step.span {
        record.change(|record| record.next[own] = step.sequence.wrapping_add(step.span));
    } else if !is_near(step.sequence, expected) && !is_past_gap() {
        return false;
    }
    // Before confirmation, a forged acknowledgement must not become the expected number.
    if is_confirmed && news.wrapping_sub(1) < MOST_IN_FLIGHT && step.tcp_flags & Tcp::ACK != 0 {
        record.change(|record| record.next[other] = step.acknowledgement);
    }
    true
}

/// Counts the segment towards the progress in `step`.
#[inline(never)]
pub fn advance(step: &mut Step, record: Shared) {
    let (own, other) = places(step);
    let (expected, others) = record.view(|record| (record.next[own], record.next[other]));
    let answers = step.tcp_flags & Tcp::ACK != 0 && is_near(step.acknowledgement, others);
    let is_confirmed = (step.sent | step.received) & CONFIRMED != 0;
    if step.sent & step.received & FINISHED != 0 {
        return;
    }
    if step.tcp_flags & Tcp::RST != 0 {
        // A reset that answers a FIN's acknowledgement is one behind.
        let behind = u32::from(step.sent & FINISHED != 0);
        let is_exact = step.sent & SEQUENCED != 0 && expected.wrapping_sub(step.sequence) <= behind;
        let refuses = answers && step.received & SEQUENCED != 0 && step.sent & SEQUENCED == 0;
        if is_exact || refuses {
            step.sent |= RESET;
        }
        return;
    }
    if step.is_opening && is_confirmed {
        step.sent |= REOPENING;
        return;
    }
    if step.tcp_flags & Tcp::SYN != 0 && step.received & REOPENING != 0 {
        // Both ends have forgotten the old connection.
        step.sent &= !FINISHED;
        step.received = step.received & !FINISHED | SEQUENCED;
        record.change(|record| record.next[other] = step.acknowledgement);
    } else if step.tcp_flags & Tcp::SYN != 0 && is_confirmed {
        return;
    } else if step.tcp_flags & Tcp::SYN == 0 && step.sent & SEQUENCED != 0 {
        if follow_stream(step, record, is_confirmed) {
            note_segment(step, record, answers);
        }
        return;
    } else if !step.is_opening && step.received & SEQUENCED != 0 && !answers {
        return;
    }
    record.change(|record| record.next[own] = step.sequence.wrapping_add(step.span));
    step.sent |= SEQUENCED;
    note_segment(step, record, answers && !step.is_opening);
}

#[inline(never)]
fn note_segment(step: &mut Step, record: Shared, answers: bool) {
    // An end that goes on sending has not reset, and one that is answered has not started over.
    step.sent = step.sent & !(RESET | REOPENING) | SEEN;
    step.received &= !REOPENING;
    let may_be_client = !step.has(Flow::REPLY) || step.has(Flow::PICKED_UP | Flow::OLDER);
    if answers && may_be_client && step.received & SEEN != 0 {
        step.sent |= CONFIRMED;
    }
    if step.tcp_flags & Tcp::FIN == 0 {
        return;
    }
    step.sent |= FINISHED;
    if step.received & FINISHED == 0 {
        return;
    }
    let mut timestamp = 0;
    if !step.has(Flow::REPLY) {
        step.received |= WAITING;
        timestamp = step.timestamp;
    } else if record.view(|record| record.next[0]) != step.acknowledgement {
        // The two FINs crossed.
        step.sent |= WAITING;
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
