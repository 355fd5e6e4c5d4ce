//! XDP's recent route lookups. Each CPU has its own, and flows to one backend share an entry.

use bytemuck::{Pod, Zeroable, cast};
use tidegate_common::routing::hazard;
use tidegate_common::table::{Table as _, mix};
use tidegate_common::{Flow, InterfaceIndex};

use crate::kernel::frame::Frame;
use crate::kernel::maps::{Entry, cached_route, hazards};
use crate::kernel::table::CURRENT;
use crate::kernel::{setting, ticks};
use crate::packet::Packet;
use crate::wire::Macs;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CachedRoute {
    /// A secret hash of all that the route depends on.
    question: u64,
    macs: [u32; 3],
    exit: InterfaceIndex,
    /// The timer tick of the lookup.
    since: u32,
    /// The longest packet that is known to fit.
    longest: u32,
}

#[inline(always)]
fn look_up(packet: &Packet, flow: &Flow) -> Option<(Entry<CachedRoute>, u64)> {
    let (tuple, hazards, seed) = (&flow.rewritten, hazards(), CURRENT.seed());
    let class = u16::from_ne_bytes(packet.class_bytes);
    let kind =
        u32::from(class) << 16 | u32::from(packet.key.protocol) << 8 | u32::from(flow.flags & Flow::REPLY);
    let mut hash = mix(cast([packet.device.id, flow.arrival().id]), seed) ^ cast::<_, u64>([kind, hazards]);
    if hazards & (hazard::IPSEC | hazard::ROUTES_READ_PORTS) != 0 {
        hash = mix(hash, seed) ^ u64::from(cast::<_, u32>([tuple.source_port, tuple.destination_port]));
    }
    let (source, destination) = (tuple.source.words(), tuple.destination.words());
    for word in if packet.is_ipv6() { 0..4 } else { 3..4 } {
        hash = mix(hash, seed) ^ cast::<_, u64>([source[word], destination[word]]);
    }
    let hash = mix(hash, seed).wrapping_mul(seed);
    Some((cached_route(hash)?, hash))
}

/// Addresses the frame to its next hop, and returns the device that leads there.
#[inline(always)]
pub fn aim(frame: impl Frame, packet: &Packet, flow: &Flow) -> Option<InterfaceIndex> {
    let (entry, question) = look_up(packet, flow)?;
    let age = (ticks() as u32).wrapping_sub(entry.read(|route| route.since));
    let holds = entry.read(|route| route.question == question && packet.length <= route.longest)
        && age >> (setting(|all| &all.shortcut_ticks_log2) % u32::BITS) == 0;
    (holds && entry.read(|route| frame.store(0, &route.macs)).is_ok()).then(|| entry.read(|route| route.exit))
}

#[inline(never)]
pub fn learn(packet: &Packet, flow: &Flow, exit: InterfaceIndex, macs: &Macs) {
    if let Some((entry, question)) = look_up(packet, flow) {
        let (since, longest) = (ticks() as u32, packet.length);
        entry.change(|route| *route = CachedRoute { question, macs: cast(*macs), exit, since, longest });
    }
}
