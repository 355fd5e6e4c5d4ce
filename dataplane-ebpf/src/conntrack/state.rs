//! Counts a packet towards its flow's progress, and stores that.

use tidegate_common::progress::{CONFIRMED, REOPENING, SEEN, TALKING};
use tidegate_common::table::{FlowRecord, Life, Words};
use tidegate_common::{Flow, protocol};

use super::step::Step;
use super::{layout1, quota, tcp};
use crate::kernel::table::Shared;
use crate::kernel::{argument_mut, global, loads};

/// How long UDP must have gone on to be a stream, as in netfilter.
const STREAM_SECONDS: u32 = 2;
/// The usual port, and those of servers that run without privileges.
const DNS: [u16; 3] = [53, 1053, 5353];
/// Few are needed: only the other direction's packets race for the word.
const ATTEMPTS: u32 = 3;

/// `life` is the record's when it was found.
#[inline(always)]
pub fn advance(step: &mut Step, record: Shared, life: Life) {
    advance_flow(step, record.as_argument(), bytemuck::cast(life));
}

global! {
    pub fn advance_flow(step: *mut Step, record: *mut FlowRecord, life: u64) -> i32 {
        if let (Some(step), Some(record)) = (argument_mut(step), Shared::of_argument(record)) {
            take_step(step, record, bytemuck::cast(life));
        }
        0
    }
}

#[inline(always)]
fn take_step(step: &mut Step, record: Shared, life: Life) {
    [step.sent, step.received] = step.turn([life.client, life.server]);
    layout1::trust(record, step);
    match step.protocol {
        protocol::TCP => tcp::advance(step, record),
        protocol::UDP => advance_udp(step, record, life),
        _ => {
            let answers = step.received != 0 && !step.is_opening;
            step.sent |= if answers && !step.has(Flow::REPLY) { SEEN | CONFIRMED } else { SEEN };
        }
    }
    store(step, record, life);
}

#[inline(never)]
fn advance_udp(step: &mut Step, record: Shared, life: Life) {
    step.sent |= SEEN;
    if life.server & SEEN == 0 || life.is_lasting() {
        return;
    }
    let (began, port) = record.view(|record| (record.next[0], record.request.tuple.destination_port.number));
    let (is_request, is_dns) = (!step.has(Flow::REPLY), DNS.into_iter().any(|dns| dns == port));
    if is_request && life.idle(step.now) >= Life::QUIET && (step.sent & TALKING == 0 || is_dns) {
        // A new socket may have got the port. The flow gets a stream's time, and no lasting room.
        step.sent |= if is_dns { 0 } else { REOPENING };
        step.received &= !SEEN;
        record.change(|record| record.next[0] = step.now);
    } else if step.now.wrapping_sub(began) as i32 > STREAM_SECONDS as i32 && !is_dns {
        step.sent |= CONFIRMED;
    } else if is_request {
        step.sent |= TALKING;
    }
}

#[inline(always)]
fn store(step: &Step, record: Shared, read: Life) {
    let ours = read.after(step.protocol, step.turn([step.sent, step.received]), step.now);
    let may_keep = ours.is_lasting() && (read.is_kept() || quota::has_room(record));
    let (mut old, mut new) = (read, if may_keep { ours.kept() } else { ours });
    for _ in 0..ATTEMPTS {
        if new == old {
            return;
        }
        if record.replace_life(old, new) {
            return settle(record, old, new);
        }
        old = record.life();
        new = merge(read, new, old, step.protocol);
    }
}

/// Applies our change, from `read` to `ours`, to the life that another CPU has `stored` meanwhile.
#[inline(never)]
fn merge(read: Life, ours: Life, stored: Life, protocol: u8) -> Life {
    if stored.generation != read.generation || !stored.is_live(ours.seen) {
        return stored;
    }
    let merge = |stored: u8, read: u8, ours: u8| stored & !(read & !ours) | ours & !read;
    let progress =
        [merge(stored.client, read.client, ours.client), merge(stored.server, read.server, ours.server)];
    let new = stored.after(protocol, progress, ours.seen);
    if new.is_lasting() && (stored.is_kept() || ours.is_kept()) { new.kept() } else { new }
}

#[inline(always)]
fn settle(record: Shared, old: Life, new: Life) {
    if record.view(FlowRecord::is_counted) && old.is_open() != new.is_open() {
        record.view(|record| loads::follow(record, new.is_open()));
    }
    match (old.is_kept(), new.is_kept()) {
        (false, true) => quota::charge(record),
        (true, false) => quota::release(record),
        _ => {}
    }
}
