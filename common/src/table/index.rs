//! From a key to its record.

use bytemuck::cast;

use super::{Life, SLOTS, Slot, Table, Words};
use crate::FlowKey;

#[inline(always)]
pub fn mix(word: u64, odd: u64) -> u64 {
    let product = word.wrapping_mul(odd);
    product ^ product >> 32
}

#[inline(always)]
fn words(key: &FlowKey) -> [u64; 5] {
    cast(*key)
}

#[inline(always)]
pub fn hash(key: &FlowKey, seed: u64) -> u64 {
    let [source_high, source, destination_high, destination, rest] = words(key);
    // The high halves of IPv4 addresses are zero, so where the family is known their rounds cost nothing.
    let hash = mix(rest ^ mix(source_high, seed), seed);
    let hash = mix(hash.wrapping_add(source) ^ mix(mix(destination_high, seed), seed), seed);
    mix(mix(hash.wrapping_add(destination), seed), seed)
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
        let is_reply =
            match record.view(|record| (is_same(&record.request, key), is_same(&record.reply, key))) {
                (true, _) => false,
                (_, true) => true,
                _ => return None,
            };
        life.is_live(now).then_some(Self { record, life, is_reply })
    }

    #[inline(always)]
    pub fn is_still_there(&self) -> bool {
        // Keeps the compiler from putting the reads off until after this one.
        core::hint::black_box(());
        self.record.life().generation == self.life.generation
    }
}

/// `==` with no loop over bytes. The ports differ most often.
#[inline(always)]
fn is_same(a: &FlowKey, b: &FlowKey) -> bool {
    let (a, b) = (words(a), words(b));
    a[4] == b[4] && (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
}
