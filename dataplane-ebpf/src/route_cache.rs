//! Recent route lookups. Flows to one backend share an entry.

use bytemuck::{Pod, Zeroable, cast};
use tidegate_common::routing::hazard;
use tidegate_common::table::{Table as _, absorb, hash_ends};
use tidegate_common::{Address, Family, Flow, InterfaceIndex, protocol};

use crate::kernel::frame::Frame;
use crate::kernel::maps::{CachedRoute, Entry, cached_route, hazards, write_turn};
use crate::kernel::table::CURRENT;
use crate::kernel::{setting, ticks};
use crate::packet::Packet;
use crate::wire::Macs;

impl CachedRoute {
    /// Turns a lookup's hash into `check`, and back. A torn entry matches no hash.
    #[inline(always)]
    fn seal(&self, word: u64) -> u64 {
        let [_, first, second, third]: [u64; 4] = cast(*self);
        word.wrapping_neg().wrapping_sub(first).wrapping_sub(second).wrapping_sub(third)
    }

    #[inline(always)]
    fn answers(&self, hash: u64) -> bool {
        self.seal(self.check) == hash
    }

    #[inline(always)]
    fn age(&self) -> u32 {
        (ticks() as u32).wrapping_sub(self.since)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Hop {
    macs: [u32; 3],
    /// The longest packet that is known to fit.
    longest: u32,
}

/// The two entries that may hold a lookup's result, and a secret hash of all that the result depends on.
#[derive(Clone, Copy)]
struct Place(Entry<[CachedRoute; 2]>, u64);

impl Place {
    /// `detail` is whatever else the answer depends on.
    #[inline(always)]
    fn of(packet: &Packet, flow: &Flow, is_new: bool, detail: u32) -> Option<Self> {
        let (tuple, hazards, seed) = (&flow.rewritten, hazards(), CURRENT.seed());
        // Where no route depends on the client, all new flows to a backend share an answer.
        let by_source = hazard::IPSEC | hazard::ROUTES_READ_SOURCES;
        let is_shared = is_new && !packet.is_ipv6() && hazards & by_source == 0;
        let source = if is_shared { Address::any(Family::V4) } else { tuple.source };
        let narrow = |address: &Address| Address::from_v4_word(address.words()[3]);
        let mut hash = match packet.is_ipv6() {
            true => hash_ends(&tuple.source, &tuple.destination, seed),
            false => hash_ends(&narrow(&source), &narrow(&tuple.destination), seed),
        };
        if hazards & (hazard::IPSEC | hazard::ROUTES_READ_PORTS) != 0 {
            hash =
                absorb(hash, [tuple.source_port.number.into(), tuple.destination_port.number.into()], seed);
        }
        let direction = if is_new { 2 } else { (flow.flags & Flow::REPLY) as u8 };
        let kind = cast([direction, packet.key.protocol, packet.class_bytes[0], packet.class_bytes[1]]);
        let add = |hash: u64, word: u32| hash.wrapping_add(word.into()).wrapping_mul(seed);
        let hash = [kind, packet.device.id, detail, hazards].into_iter().fold(hash, add);
        Some(Self(cached_route(hash)?, hash))
    }

    #[inline(always)]
    fn answer(self) -> Option<CachedRoute> {
        let mut route = self.0.copy(0);
        if !route.answers(self.1) {
            route = Some(self.0.copy(1)).filter(|route| route.answers(self.1))?;
        }
        (route.age() >> (setting(|all| &all.shortcut_ticks_log2) % u32::BITS) == 0).then_some(route)
    }

    /// Replaces this lookup's last result, or else the older entry.
    #[inline(always)]
    fn fill(self, exit: InterfaceIndex, answer: [u32; 4]) {
        let mut route = CachedRoute { check: 0, since: ticks() as u32, exit, answer };
        route.check = route.seal(self.1);
        self.0.change(|[first, second]| {
            let takes_first = first.answers(self.1) || !second.answers(self.1) && first.age() >= second.age();
            *(if takes_first { first } else { second }) = route;
        });
    }
}

/// Addresses the frame to its next hop, and returns the device that leads there.
#[inline(always)]
pub fn aim(frame: impl Frame, packet: &Packet, flow: &Flow) -> Option<InterfaceIndex> {
    let route = Place::of(packet, flow, false, flow.arrival().id)?.answer()?;
    let (exit, Hop { macs, longest }) = (route.exit, cast(route.answer));
    (packet.length <= longest && frame.store(0, &macs).is_ok()).then_some(exit)
}

#[inline(never)]
pub fn learn(packet: &Packet, flow: &Flow, exit: InterfaceIndex, macs: &Macs) {
    if let Some(place) = Place::of(packet, flow, false, flow.arrival().id) {
        place.fill(exit, cast(Hop { macs: cast(*macs), longest: packet.length }));
    }
}

/// The uplink that a new flow can leave by, or none. With one, the flow has been given its SNAT address. `find` does
/// the same without the cache.
#[inline(always)]
pub fn direct_exit<E>(
    packet: &Packet,
    flow: &mut Flow,
    find: impl FnOnce(&mut Flow) -> Result<InterfaceIndex, E>,
) -> Result<InterfaceIndex, E> {
    // The answer depends on `interfaces` too.
    let Some(place) = Place::of(packet, flow, true, write_turn() as u32) else {
        return Ok(InterfaceIndex::NONE);
    };
    if let Some(CachedRoute { exit, answer, .. }) = place.answer() {
        if exit != InterfaceIndex::NONE {
            flow.rewritten.source = cast(answer);
        }
        return Ok(exit);
    }
    let exit = find(flow)?;
    // Between two devices, the answer for an IPv4 datagram depends on the way back to its client.
    if packet.key.protocol == protocol::TCP || packet.is_ipv6() || exit == packet.device {
        place.fill(exit, cast(flow.rewritten.source));
    }
    Ok(exit)
}
