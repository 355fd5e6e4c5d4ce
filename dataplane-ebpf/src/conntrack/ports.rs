//! Source ports: which to try next, and when one may pass from an old flow to a new.

use tidegate_common::progress::WAITING;
use tidegate_common::table::{Eviction, Life, Table as _, Words, mix, phase};
use tidegate_common::{Flow, FlowKey, Port};

use super::{store, tcp};
use crate::kernel::maps::port_cursor;
use crate::kernel::table::{CURRENT, shape};
use crate::kernel::{random_below, setting};
use crate::packet::Packet;

/// Twice as many as netfilter makes.
pub const ATTEMPTS: u32 = 256;
/// After these, ports are tried at random: the cursor may have met a long run of open connections.
const IN_TURN: u32 = 4;
/// From here on a port in TIME_WAIT will do, which costs the client a reset and a second SYN.
const UNSAFE_ATTEMPT: u32 = 128;
/// From here on a quiet flow that is not lasting gives up its port.
const EVICTING_ATTEMPT: u32 = 192;
/// A prime above any number of ports, so that a lap visits each once.
const STRIDE: u64 = 1_000_003;

#[inline(always)]
pub fn range() -> (u16, u16) {
    (setting(|all| &all.first_source_port), setting(|all| &all.last_source_port))
}

/// Each backend has a cursor that goes round all ports, so the next is the one that has been unused for longest.
#[inline(never)]
pub fn pick(flow: &mut Flow, protocol: u8, attempt: u32) {
    let (first, last) = range();
    let last =
        if flow.has(Flow::HOST_DNAT) { shape(|shape| &shape.last_host_dnat_port) } else { last.into() };
    let ports = last - u32::from(first) + 1;
    let [high, low]: [u64; 2] = bytemuck::cast(flow.rewritten.destination);
    let backend = [high, low, u64::from(protocol) << 16 | u64::from(flow.rewritten.destination_port.number)];
    let hash = backend.into_iter().fold(0, |hash, word| mix(hash ^ word, CURRENT.seed()));
    let place = match port_cursor((hash >> 32) as u32 ^ u32::from(flow.flags & Flow::HOST_DNAT)) {
        Some(cursor) if attempt < IN_TURN => {
            // Two CPUs may read the same turn. One of them then tries again.
            let turn = cursor.read(|turn| *turn);
            cursor.change(|next| *next = turn + 1);
            (turn.wrapping_mul(STRIDE).wrapping_add(hash >> 16) % u64::from(ports.max(1))) as u32
        }
        _ => random_below(ports),
    };
    flow.rewritten.source_port = Port::from(first + place as u16);
}

/// How many seconds an answered flow must have been silent to lose its port. Its client may still send more.
#[inline(always)]
fn port_reuse_timeout(attempt: u32) -> u32 {
    match attempt {
        ..IN_TURN => 15,
        IN_TURN..16 => 5,
        16..UNSAFE_ATTEMPT => Life::QUIET,
        _ => 0,
    }
}

/// Whether the key is free, after ending a flow that may give it up.
#[inline(never)]
pub fn make_way(packet: &Packet, key: &FlowKey, attempt: u32) -> bool {
    let Some(store::Found { record, life, .. }) = store::find(key, packet.now) else { return true };
    let is_quiet = life.idle(packet.now) >= Life::QUIET;
    let is_over = match life.phase {
        phase::CLOSED if life.server & WAITING != 0 => {
            attempt >= UNSAFE_ATTEMPT || record.view(|old| tcp::would_accept(old, packet))
        }
        phase::CLOSED | phase::RESET => true,
        _ => life.is_spent(packet.now) && life.idle(packet.now) >= port_reuse_timeout(attempt),
    };
    let is_evictable = attempt >= EVICTING_ATTEMPT && is_quiet && !life.is_lasting();
    let has_ended = (is_over || is_evictable) && store::end(record, life);
    if has_ended {
        CURRENT.count(if is_over { Eviction::Spent } else { Eviction::Live });
    }
    has_ended
}
