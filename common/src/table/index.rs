//! From a key to its record.

use core::mem::offset_of;

use bytemuck::cast;

use super::{FlowRecord, Life, SLOTS, Slot, Table, Words};
use crate::{Address, Family, FlowKey, Tuple, side};

#[inline(always)]
pub fn mix(word: u64, odd: u64) -> u64 {
    let product = word.wrapping_mul(odd);
    product ^ product >> 32
}

/// Adds two words to a hash.
#[inline(always)]
pub fn absorb(hash: u64, [first, second]: [u32; 2], seed: u64) -> u64 {
    mix(hash.wrapping_add(first.into()).wrapping_mul(seed).wrapping_add(second.into()), seed)
}

/// The hash of two addresses, to which [`absorb`] can add more.
#[inline(always)]
pub fn hash_ends(source: &Address, destination: &Address, seed: u64) -> u64 {
    // Where the family is known to be IPv4, the first three rounds cost nothing.
    let blank = *Address::any(Family::V4).words();
    let pair = |word: usize| [source.words()[word] ^ blank[word], destination.words()[word] ^ blank[word]];
    (0..4).fold(0, |hash, word| absorb(hash, pair(word), seed))
}

#[inline(always)]
pub fn hash(key: &FlowKey, seed: u64) -> u64 {
    let [.., rest]: [[u32; 2]; 5] = cast(*key);
    mix(absorb(hash_ends(&key.tuple.source, &key.tuple.destination, seed), rest, seed), seed)
}

/// A number below `bound`, from the hash's high half.
#[inline(always)]
pub(super) fn below(hash: u64, bound: u32) -> u32 {
    (((hash >> 32) * u64::from(bound)) >> 32) as u32
}

#[inline(always)]
pub(super) fn tag(hash: u64) -> u32 {
    hash as u32 | 1
}

#[inline(always)]
pub(super) fn bucket<T: Table>(table: T, hash: u64) -> Option<T::Words> {
    table.group(below(hash, table.groups()))
}

/// Reads the groups of all four keys that a new connection with these ends can have on a node. Each is a miss of the
/// CPU's caches, and this way they wait for memory together.
#[inline(always)]
pub fn prefetch<T: Table>(table: T, tuple: &Tuple, protocol: u8) {
    const WORDS_IN_A_LINE: usize = 8;
    let mut reverse = *tuple;
    tuple.reverse_into(&mut reverse);
    let group =
        |tuple, side| bucket(table, hash(&FlowKey { tuple, protocol, side, _pad: [0; 2] }, table.seed()));
    let groups = [
        group(*tuple, side::IN),
        group(*tuple, side::OUT),
        group(reverse, side::IN),
        group(reverse, side::OUT),
    ];
    let [Some(a), Some(b), Some(c), Some(d)] = groups else { return };
    // A request's record is likely to be the first of its group.
    for line in 0..4 {
        a.get(line * WORDS_IN_A_LINE);
        b.get(line * WORDS_IN_A_LINE);
    }
    for line in 0..2 {
        c.get(line * WORDS_IN_A_LINE);
        d.get(line * WORDS_IN_A_LINE);
    }
}

/// The record that the key's tag leads to. [`Found::at`] tells whether it has the key.
#[inline(always)]
pub fn candidate<T: Table>(table: T, key: &FlowKey) -> Option<T::Words> {
    let hash = hash(key, table.seed());
    let bucket = bucket(table, hash)?;
    let mut slots = (0..SLOTS).map(|place| cast::<_, Slot>(bucket.get(place)));
    table.record(slots.find(|slot| slot.tag == tag(hash))?.record)
}

/// A live flow. What is read of its record counts only if it [is still there](Self::is_still_there) afterwards.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Found<W> {
    pub record: W,
    pub life: Life,
    pub is_reply: bool,
}

impl<W: Words> Found<W> {
    #[inline(always)]
    pub fn at(record: W, key: &FlowKey, now: u32) -> Option<Self> {
        let life = record.life();
        record.order_reads();
        let is_reply = !is_at(record, offset_of!(FlowRecord, request), key);
        if is_reply && !is_at(record, offset_of!(FlowRecord, reply), key) {
            return None;
        }
        life.is_live(now).then_some(Self { record, life, is_reply })
    }

    #[inline(always)]
    pub fn is_still_there(&self) -> bool {
        // Keeps the compiler from putting the reads off until after this one.
        core::hint::black_box(());
        self.record.order_reads();
        self.record.life().generation == self.life.generation
    }
}

/// The ports come first, since they differ most often.
#[inline(always)]
fn is_at(record: impl Words, offset: usize, key: &FlowKey) -> bool {
    let differences =
        |word: usize| record.get(offset / size_of::<u64>() + word) ^ cast::<_, [u64; 5]>(*key)[word];
    differences(4) == 0 && differences(0) | differences(1) | differences(2) | differences(3) == 0
}
