//! Counts a packet towards its flow's progress, and stores that.

use core::ops::ControlFlow;

use tidegate_common::progress::{CONFIRMED, REOPENING, SEEN, TALKING};
use tidegate_common::table::{Life, Words};
use tidegate_common::{Flow, protocol};

use super::{layout1, quota, tcp};
use crate::kernel::repeat;
use crate::kernel::table::Shared;
use crate::packet::{Kind, Packet, Part};

/// netfilter's: how long UDP must have gone on to be a stream.
const STREAM_SECONDS: u32 = 2;
/// The usual port, and those of servers that run without privileges.
const DNS: [u16; 3] = [53, 1053, 5353];
/// Only the other direction competes.
const ATTEMPTS: u32 = 4;

#[inline(always)]
pub fn advance(packet: &Packet, flow: &mut Flow, record: Shared, life: Life) {
    if packet.kind == Kind::Error || packet.part == Part::LaterFragment {
        return;
    }
    layout1::trust(record, packet, flow);
    match packet.key.protocol {
        protocol::TCP => tcp::advance(packet, flow, record),
        protocol::UDP => advance_udp(packet, flow, record, life),
        _ => {
            let answers = flow.received != 0 && (packet.kind != Kind::Opening || !packet.has_ports());
            flow.sent |= if answers && !flow.has(Flow::REPLY) { SEEN | CONFIRMED } else { SEEN };
        }
    }
    store(packet, flow, record, life);
}

#[inline(never)]
fn advance_udp(packet: &Packet, flow: &mut Flow, record: Shared, life: Life) {
    flow.sent |= SEEN;
    if life.server & SEEN == 0 || life.is_lasting() {
        return;
    }
    let (began, port) = record.view(|record| (record.next[0], record.request.tuple.destination_port.number));
    let (is_request, is_dns) = (!flow.has(Flow::REPLY), DNS.into_iter().any(|dns| dns == port));
    if is_request && life.idle(packet.now) >= Life::QUIET && (flow.sent & TALKING == 0 || is_dns) {
        // Most likely a new socket has got the port. The flow gets a stream's time, and no lasting room.
        flow.sent |= if is_dns { 0 } else { REOPENING };
        flow.received &= !SEEN;
        record.change(|record| record.next[0] = packet.now);
    } else if packet.now.wrapping_sub(began) as i32 > STREAM_SECONDS as i32 && !is_dns {
        flow.sent |= CONFIRMED;
    } else if is_request {
        flow.sent |= TALKING;
    }
}

/// `read` is the life that `flow` was filled in from. What others have changed since then stays.
#[inline(never)]
fn store(packet: &Packet, flow: &Flow, record: Shared, read: Life) {
    repeat(ATTEMPTS, |_| match try_to_store(packet, flow, record, read) {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    });
}

#[inline(always)]
fn try_to_store(packet: &Packet, flow: &Flow, record: Shared, read: Life) -> bool {
    let old = record.life();
    if old.generation != read.generation || !old.is_live(packet.now) {
        return true;
    }
    let (client, server) =
        if flow.has(Flow::REPLY) { (flow.received, flow.sent) } else { (flow.sent, flow.received) };
    let merge = |stored: u8, read: u8, new: u8| stored & !(read & !new) | new & !read;
    let progress = [merge(old.client, read.client, client), merge(old.server, read.server, server)];
    let mut new = old.after(packet.key.protocol, progress, packet.now);
    if new.is_lasting() && (old.is_kept() || quota::has_room(record)) {
        new = new.kept();
    }
    if new == old {
        return true;
    }
    if !record.replace_life(old, new) {
        return false;
    }
    match (old.is_kept(), new.is_kept()) {
        (false, true) => quota::charge(record),
        (true, false) => quota::release(record),
        _ => {}
    }
    true
}
