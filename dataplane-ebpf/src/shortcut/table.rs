//! Where shortcuts are kept: an array for each family, in which a tuple has two slots to choose from.
//!
//! CPUs write a slot without a lock. So its first word is a seal: a hash of the others, and of the circumstances
//! in which they hold. It fails to match if the slot is half written, out of date, or meant for another hook.

use core::array;

use tidegate_common::{Family, FlowKey, InterfaceIndex, Settings, Tuple, side};

use super::Treatment;
use crate::kernel::maps::{SharedWords, policy_epoch, shortcut_era, shortcut_slots};
use crate::kernel::{is_set, random_below, setting, ticks};
use crate::packet::Packet;
use crate::wire::Ports;

/// The words in a tuple of each family.
pub const V4: usize = 3;
pub const V6: usize = 9;

/// After the seal comes the treatment, and then each word of the tuple beside its new value.
const SEAL: usize = 0;
const TREATMENT: usize = 1;
const ENDS: usize = 5;

/// A kind of hook. XDP shares its shortcuts with the tc program that follows it.
#[derive(Clone, Copy, PartialEq)]
pub struct Place(u64);

impl Place {
    pub const UPLINK_IN: Self = Self::new(side::IN, false);
    pub const POD_IN: Self = Self::new(side::IN, true);
    const POD: u64 = 2;

    #[inline(always)]
    pub const fn new(side: u8, at_pod: bool) -> Self {
        Self(side as u64 | if at_pod { Self::POD } else { 0 })
    }

    #[inline(always)]
    fn side(self) -> u8 {
        (self.0 & !Self::POD) as u8
    }

    #[inline(always)]
    fn follows_policy(self) -> bool {
        self.0 & Self::POD != 0 && !is_set(Settings::KEEP_CONNECTIONS)
    }
}

#[inline(always)]
pub fn ends<const WORDS: usize>(tuple: &Tuple) -> [u32; WORDS] {
    let (source, destination) = (tuple.source.words(), tuple.destination.words());
    array::from_fn(|word| match word {
        _ if word == WORDS - 1 => bytemuck::cast(Ports::of(tuple)),
        _ if word < WORDS / 2 => source[(word + 4 - WORDS / 2) % 4],
        _ => destination[(word + 5 - WORDS) % 4],
    })
}

#[inline(always)]
fn mix(hash: u64, word: u64) -> u64 {
    hash.wrapping_add(word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// A tuple's two slots.
struct Home<const WORDS: usize> {
    slots: [SharedWords; 2],
    hash: u64,
}

impl<const WORDS: usize> Home<WORDS> {
    #[inline(always)]
    fn of(ends: &[u32; WORDS], protocol: u8, side: u8) -> Option<Self> {
        let start = u64::from(protocol) << 32 | u64::from(side) << 40;
        let hash = ends.iter().fold(start, |hash, &word| mix(hash, word.into()));
        // Only the top bits depend on all of the tuple.
        let hash = mix(hash >> 32, hash);
        Some(Self { slots: shortcut_slots(WORDS == V6, (hash >> 48) as u32)?, hash })
    }

    /// The start of the seal. Each tuple's periods end at their own time.
    #[inline(always)]
    fn circumstances(&self, protocol: u8, interface: InterfaceIndex, place: Place, epoch: u32) -> u64 {
        let period = ticks().wrapping_add(self.hash >> 40) >> (setting(|all| &all.shortcut_ticks_log2) & 63);
        let hook = u64::from(interface.id) | u64::from(protocol) << 32 | place.0 << 40;
        let epoch = if place.follows_policy() { epoch } else { 0 };
        mix(mix(mix(0, hook), period), u64::from(epoch) | u64::from(shortcut_era()) << 32)
    }

    #[inline(always)]
    fn slot_for(&self, ends: &[u32; WORDS]) -> Option<SharedWords> {
        let holds = |slot: &SharedWords| {
            (0..WORDS).fold(0, |odd, word| odd | slot.get(ENDS + word) as u32 ^ ends[word]) == 0
        };
        self.slots.into_iter().find(holds)
    }
}

#[inline(always)]
pub fn find<const WORDS: usize>(
    ends: &[u32; WORDS],
    protocol: u8,
    interface: InterfaceIndex,
    place: Place,
) -> Option<([u32; WORDS], Treatment)> {
    let home = Home::of(ends, protocol, place.side())?;
    let slot = home.slot_for(ends)?;
    let epoch = if place.follows_policy() { policy_epoch() as u32 } else { 0 };
    let mut seal = home.circumstances(protocol, interface, place, epoch);
    // Each word is read once, so what is used is what the seal covers.
    let treatment: [u64; 4] = array::from_fn(|word| slot.get(TREATMENT + word));
    let new: [u32; WORDS] = array::from_fn(|word| (slot.get(ENDS + word) >> 32) as u32);
    seal = treatment.into_iter().fold(seal, mix);
    seal = (0..WORDS).fold(seal, |seal, word| mix(seal, pair(ends[word], new[word])));
    (seal == slot.get(SEAL)).then(|| (new, bytemuck::cast(treatment)))
}

#[inline(always)]
fn pair(old: u32, new: u32) -> u64 {
    u64::from(old) | u64::from(new) << 32
}

/// `epoch` is that of the verdict, which may be out of date already.
#[inline(always)]
pub fn put<const WORDS: usize>(
    packet: &Packet,
    interface: InterfaceIndex,
    epoch: u32,
    old: &[u32; WORDS],
    new: &[u32; WORDS],
    treatment: Treatment,
) {
    let key = &packet.key;
    let Some(home) = Home::of(old, key.protocol, key.side) else { return };
    // Two busy flows soon find a slot each.
    let slot = home
        .slot_for(old)
        .unwrap_or_else(|| if random_below(2) == 0 { home.slots[0] } else { home.slots[1] });
    let place = Place::new(key.side, packet.pod != InterfaceIndex::NONE);
    let mut seal = home.circumstances(key.protocol, interface, place, epoch);
    let mut write = |index, word| {
        slot.set(index, word);
        seal = mix(seal, word);
    };
    let treatment: [u64; 4] = bytemuck::cast(treatment);
    (0..treatment.len()).for_each(|word| write(TREATMENT + word, treatment[word]));
    (0..WORDS).for_each(|word| write(ENDS + word, pair(old[word], new[word])));
    slot.set(SEAL, seal);
}

/// For an entry that comes or goes.
#[inline(never)]
pub fn forget(key: &FlowKey) {
    #[inline(always)]
    fn unseal<const WORDS: usize>(key: &FlowKey) {
        let ends = ends::<WORDS>(&key.tuple);
        let Some(home) = Home::of(&ends, key.protocol, key.side) else { return };
        // Two CPUs may have put it in one slot each.
        for slot in home.slots {
            if slot.get(ENDS + WORDS - 1) as u32 == ends[WORDS - 1] {
                slot.set(SEAL, 0);
            }
        }
    }
    if key.tuple.source.family() == Family::V4 { unseal::<V4>(key) } else { unseal::<V6>(key) }
}
