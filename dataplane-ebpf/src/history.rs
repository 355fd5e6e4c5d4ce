//! Counts each verdict on a new connection in `paths`, for the agent's history.

use tidegate_common::paths::{LOST, SLOTS, SLOTS_OF_A_POD, Use, seal};
use tidegate_common::table::{absorb, hash_ends, mix};
use tidegate_common::{ANSWER_EXPIRED, Address, Flow, Port, side};

use crate::kernel::maps::count_slot;
use crate::kernel::paths::Slots;
use crate::kernel::table::shape;
use crate::packet::{Kind, Packet};

/// `flow` holds a verdict that has just been reached.
#[inline(never)]
pub fn record(packet: &Packet, flow: &Flow) {
    // In mid-stream the client cannot be told from the server. The agent finds those that last in the flow table.
    let is_unclear = flow.has(Flow::PICKED_UP) || packet.kind == Kind::Loose && packet.has_ports();
    if is_unclear && !flow.has(Flow::DENIED) {
        return;
    }
    let (asked, real) = (&packet.key.tuple, &flow.rewritten);
    let is_reply = flow.has(Flow::REPLY);
    let (mut client, mut server, destination) = match is_reply {
        false => (&asked.source, &real.destination, &asked.destination),
        true => (&real.destination, &asked.source, &real.source),
    };
    let mut ports = match is_reply {
        _ if !packet.has_ports() => 0,
        false => pair(real.destination_port, asked.destination_port),
        true => pair(asked.source_port, real.source_port),
    };
    let is_egress = (packet.key.side == side::IN) != is_reply;
    if flow.has(Flow::OLDER) {
        *(if is_egress { &mut server } else { &mut client }) = &packet.older_peer;
        ports = ports & !0xffff | u32::from(packet.older_port.number);
    }
    let mut verdict = u32::from(packet.key.protocol) | u32::from(flow.audit) << 16;
    let flags =
        if is_egress { Use::EGRESS } else { 0 } | if flow.has(Flow::EXEMPT) { Use::EXEMPT } else { 0 };
    let expired = if flow.marks & ANSWER_EXPIRED != 0 { Use::EXPIRED } else { 0 };
    verdict |= u32::from(flags | expired) << 8;
    if flow.has(Flow::DENIED) {
        verdict |= u32::from(Use::DENIED) << 8 | (packet.drop_reason as u32) << 24;
    }
    count(packet, flow, &Ends { client, server, destination }, u64::from(verdict) << 32 | u64::from(ports));
}

struct Ends<'a> {
    client: &'a Address,
    server: &'a Address,
    destination: &'a Address,
}

#[inline(always)]
fn pair(first: Port, second: Port) -> u32 {
    u32::from(first.number) | u32::from(second.number) << 16
}

/// `details` are the eight bytes of a [`Use`] from its port on.
#[inline(always)]
fn count(packet: &Packet, flow: &Flow, ends: &Ends, details: u64) {
    let seed = shape(|shape| &shape.seed);
    // No tenant chooses a frontend's address freely, so that is folded before it is hashed.
    let [high, low]: [u64; 2] = bytemuck::cast(*ends.destination.words());
    let mut hash =
        absorb(hash_ends(ends.client, ends.server, seed), [flow.rule.id, flow.audited_rule.id], seed);
    hash = mix(mix(hash ^ details, seed) ^ high.wrapping_add(low), seed);
    let Some(slots) = Slots::of(hash.wrapping_mul(seed)) else { return };
    let (sealed, mut own) = (seal::of(hash, packet.pod), 0);
    for slot in 0..SLOTS {
        let found = slots.seal(slot);
        if found == sealed {
            return slots.count(slot, packet.now);
        }
        if found == seal::FREE && slots.replace_seal(slot, seal::FREE, seal::CLAIMED) {
            slots.fill(slot, |path| {
                (path.client, path.server, path.destination) =
                    (*ends.client, *ends.server, *ends.destination);
                bytemuck::cast_mut::<_, [u64; 10]>(path)[core::mem::offset_of!(Use, port) / 8] = details;
                (path.rule, path.audited_rule, path.pod) = (flow.rule, flow.audited_rule, packet.pod);
                (path.count, path.first, path.last) = (1, packet.now, packet.now);
            });
            slots.replace_seal(slot, seal::CLAIMED, sealed);
            return;
        }
        own += u32::from(found as u16 == sealed as u16);
        if own == SLOTS_OF_A_POD {
            break;
        }
    }
    count_slot(LOST);
}
