//! Recent route lookups. Flows to one backend share an entry.

use bytemuck::cast;
use tidegate_common::routing::hazard;
use tidegate_common::table::{Table as _, absorb, hash_ends};
use tidegate_common::{Address, Family, Flow, InterfaceIndex, Tuple, protocol};

use crate::kernel::maps::{CachedRoute, Entry, cached_route, hazards, write_turn};
use crate::kernel::table::CURRENT;
use crate::kernel::{setting, ticks};
use crate::packet::Packet;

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
}

#[inline(always)]
fn age(since: u32) -> u32 {
    (ticks() as u32).wrapping_sub(since)
}

/// Whether a lookup from that timer tick may still be used.
#[inline(always)]
pub fn is_fresh(since: u32) -> bool {
    age(since) >> (setting(|all| &all.shortcut_ticks_log2) % u32::BITS) == 0
}

#[derive(Clone, Copy)]
pub struct Hop {
    pub exit: InterfaceIndex,
    /// Those of the frame. If the device has no Ethernet, the first word is the IPv4 next hop.
    pub macs: [u32; 3],
}

/// What was looked up.
#[derive(Clone, Copy, PartialEq)]
enum Question {
    /// The next hop of a direct flow's packet.
    Direct,
    /// The exit and the SNAT address of a new one.
    New,
    /// The next hop of a host-routed packet. Its source tells where it came in.
    HostRouted,
}

/// The two entries that may hold a lookup's result, and a secret hash of all that the result depends on.
#[derive(Clone, Copy)]
struct Place(Entry<[CachedRoute; 2]>, u64);

impl Place {
    #[inline(always)]
    fn of_direct(packet: &Packet, flow: &Flow) -> Option<Self> {
        let direction = (flow.flags & Flow::REPLY) as u8;
        Self::of(packet, &flow.rewritten, Question::Direct, direction, flow.arrival().id)
    }

    /// `direction` and `detail` are whatever else the answer depends on.
    #[inline(always)]
    fn of(packet: &Packet, tuple: &Tuple, question: Question, direction: u8, detail: u32) -> Option<Self> {
        let (hazards, seed) = (hazards(), CURRENT.seed());
        // Where no route depends on the client, all new flows to a backend share an answer.
        let by_source = hazard::IPSEC | hazard::ROUTES_READ_SOURCES;
        let is_shared = question == Question::New && !packet.is_ipv6() && hazards & by_source == 0;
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
        let device = if question == Question::HostRouted { 0 } else { packet.device.id };
        let kind = cast([
            (question as u8) << 1 | direction,
            packet.key.protocol,
            packet.class_bytes[0],
            packet.class_bytes[1],
        ]);
        let add = |hash: u64, word: u32| hash.wrapping_add(word.into()).wrapping_mul(seed);
        let hash = [kind, device, detail, hazards].into_iter().fold(hash, add);
        Some(Self(cached_route(hash)?, hash))
    }

    #[inline(always)]
    fn answer(self) -> Option<CachedRoute> {
        let mut route = self.0.copy(0);
        if !route.answers(self.1) {
            route = Some(self.0.copy(1)).filter(|route| route.answers(self.1))?;
        }
        is_fresh(route.since).then_some(route)
    }

    /// Replaces this lookup's last result, or else the older entry.
    #[inline(always)]
    fn fill(self, exit: InterfaceIndex, answer: [u32; 4]) {
        let mut route = CachedRoute { check: 0, since: ticks() as u32, exit, answer };
        route.check = route.seal(self.1);
        self.0.change(|[first, second]| {
            let takes_first =
                first.answers(self.1) || !second.answers(self.1) && age(first.since) >= age(second.since);
            *(if takes_first { first } else { second }) = route;
        });
    }

    /// The entry's last word is the longest packet that is known to fit.
    #[inline(always)]
    fn hop(self, length: u32) -> Option<Hop> {
        let CachedRoute { exit, answer: [macs @ .., longest], .. } = self.answer()?;
        (length <= longest).then_some(Hop { exit, macs })
    }

    #[inline(always)]
    fn fill_hop(self, &Hop { exit, macs: [first, second, third] }: &Hop, length: u32) {
        self.fill(exit, [first, second, third, length]);
    }
}

/// The next hop of a direct flow's packet.
#[inline(always)]
pub fn hop(packet: &Packet, flow: &Flow) -> Option<Hop> {
    Place::of_direct(packet, flow)?.hop(packet.length)
}

#[inline(never)]
pub fn learn(packet: &Packet, flow: &Flow, hop: &Hop) {
    if let Some(place) = Place::of_direct(packet, flow) {
        place.fill_hop(hop, packet.length);
    }
}

/// The next hop of a host-routed packet with these ends and `length` bytes. `veth` is that of a local destination.
#[inline(always)]
pub fn host_routed_hop(packet: &Packet, tuple: &Tuple, veth: InterfaceIndex, length: u32) -> Option<Hop> {
    Place::of(packet, tuple, Question::HostRouted, 0, veth.id)?.hop(length)
}

#[inline(never)]
pub fn learn_host_routed(packet: &Packet, tuple: &Tuple, veth: InterfaceIndex, hop: &Hop, length: u32) {
    if let Some(place) = Place::of(packet, tuple, Question::HostRouted, 0, veth.id) {
        place.fill_hop(hop, length);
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
    let Some(place) = Place::of(packet, &flow.rewritten, Question::New, 0, write_turn() as u32) else {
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
