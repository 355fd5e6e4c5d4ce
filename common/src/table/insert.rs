//! Finds a record for a new flow, and enters both of its keys in the index.

use core::ops::ControlFlow;

use bytemuck::{Pod, Zeroable, cast, cast_ref};

use super::index::{below, bucket, hash, tag};
use super::{Eviction, FlowRecord, Life, RECORDS, SLOTS, Slot, Table, Words, mix, phase};
use crate::FlowKey;

/// If an eighth of the records are free or spent, the search misses them all once in 26 million times.
const PROBES: u32 = 128;

/// What a record is worth: the start of its class, less the seconds that it has been idle.
const SPENT: u32 = 1 << 20;
const LIVE: u32 = 2 << 20;
const UNEVICTABLE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Inserted {
    Yes,
    /// Another flow has one of the keys, or another CPU won a race. The caller should look the key up, and try
    /// again.
    Contested,
    /// Every record that was tried holds a kept flow.
    Full,
}

/// What [`insert`] works with. It starts zeroed, and lasts for all tries of one flow.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Search {
    hash: u64,
    /// The hash of a key whose bucket was full at the last try, or 0. Then one of that bucket's flows must go.
    crowded: u64,
    /// The cheapest record so far.
    life: Life,
    number: u32,
    worth: u32,
}

#[inline(always)]
fn worth(life: Life, now: u32) -> u32 {
    match life.is_in_use(now) {
        false => 0,
        true if life.is_kept() || life.phase == phase::CLAIMED => UNEVICTABLE,
        true => (if life.is_spent(now) { SPENT } else { LIVE }) - life.idle(now),
    }
}

/// The worth at which the search stops. It rises with each stage, and only a full search evicts a live flow.
#[inline(always)]
fn good_enough(probe: u32) -> u32 {
    match probe {
        ..8 => 0,
        8..24 => SPENT - 2 * Life::QUIET,
        _ => SPENT,
    }
}

#[inline(always)]
pub fn insert<T: Table>(table: T, new: &FlowRecord, now: u32, search: &mut Search) -> Inserted {
    (search.hash, search.worth) = (hash_of(table, &new.request), UNEVICTABLE);
    T::repeat(PROBES, |probe| {
        look(table, probe, now, search);
        if search.worth <= good_enough(probe) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    search.crowded = 0;
    let Some(record) = table.record(search.number).filter(|_| search.worth != UNEVICTABLE) else {
        return Inserted::Full;
    };
    let generation = search.life.generation.wrapping_add(1);
    let claimed = Life { seen: now, client: 0, server: 0, phase: phase::CLAIMED, generation };
    if !record.replace_life(search.life, claimed) {
        return Inserted::Contested;
    }
    if search.worth != 0 {
        table.count(if search.worth <= SPENT { Eviction::Spent } else { Eviction::Live });
    }
    // A record keeps its slots until it is reused, however its flow ended.
    record.view(|old| {
        if old.is_counted() && search.life.is_open() {
            table.uncount(old);
        }
        unlink(table, hash_of(table, &old.request), search.number);
        unlink(table, hash_of(table, &old.reply), search.number);
    });
    let words: &[u64; FlowRecord::WORDS] = cast_ref(new);
    (1..FlowRecord::WORDS).for_each(|word| record.set(word, words[word]));
    let is_linked =
        link(table, search.hash, now, search) && link(table, hash_of(table, &new.reply), now, search);
    record.replace_life(claimed, if is_linked { Life { generation, ..new.life } } else { claimed.ended() });
    if is_linked { Inserted::Yes } else { Inserted::Contested }
}

#[inline(never)]
fn hash_of<T: Table>(table: T, key: &FlowKey) -> u64 {
    hash(key, table.seed())
}

/// The first probes stay in the group of the request's bucket, whose page is already cached.
#[inline(always)]
fn look<T: Table>(table: T, probe: u32, now: u32, search: &mut Search) {
    let number = if search.crowded != 0 {
        let Some(bucket) = bucket(table, search.crowded) else { return };
        let slot: Slot = cast(bucket.get(probe as usize % SLOTS));
        // The last try may have left the request's slot here. Taking that record again would make no room.
        if slot.tag == tag(search.hash) {
            return;
        }
        slot.record
    } else if probe < RECORDS as u32 {
        below(search.hash, table.groups()) * RECORDS as u32 + probe
    } else {
        below(mix(mix(search.hash ^ u64::from(probe), table.seed()), table.seed()), table.records())
    };
    let Some(life) = table.record(number).map(Words::life) else { return };
    let worth = worth(life, now);
    if worth < search.worth {
        (search.life, search.number, search.worth) = (life, number, worth);
    }
}

/// The place of the first slot that `is_wanted`, or [`SLOTS`].
#[inline(always)]
fn place_of(bucket: impl Words, is_wanted: impl Fn(u64) -> bool) -> usize {
    let place = (0..SLOTS).find(|&place| is_wanted(bucket.get(place))).unwrap_or(SLOTS);
    // The verifier would walk all that follows once for each place. Adding and subtracting an unknown value hides
    // the place from it.
    let unknown = core::hint::black_box(bucket.get(0));
    (place as u64).wrapping_add(unknown).wrapping_sub(core::hint::black_box(unknown)) as usize
}

#[inline(never)]
fn find(bucket: impl Words, slot: u64) -> usize {
    place_of(bucket, |found| found == slot)
}

/// Another slot with this one's tag.
#[inline(never)]
fn find_rival(bucket: impl Words, slot: u64) -> usize {
    place_of(bucket, |found| cast::<_, Slot>(found).tag == cast::<_, Slot>(slot).tag && found != slot)
}

#[inline(never)]
fn unlink<T: Table>(table: T, hash: u64, record: u32) {
    let Some(bucket) = bucket(table, hash) else { return };
    let slot = cast(Slot { tag: tag(hash), record });
    let place = find(bucket, slot);
    if place < SLOTS {
        bucket.replace(place, slot, 0);
    }
}

/// Takes a slot first, and looks for rivals afterwards. Of two CPUs with one key, at least one then sees the other.
#[inline(never)]
fn link<T: Table>(table: T, hash: u64, now: u32, search: &mut Search) -> bool {
    let Some(bucket) = bucket(table, hash) else { return false };
    let (new, free) = (cast(Slot { tag: tag(hash), record: search.number }), find(bucket, 0));
    if free >= SLOTS {
        search.crowded = hash;
        return false;
    }
    if !bucket.replace(free, 0, new) {
        return false;
    }
    let rival = find_rival(bucket, new);
    if rival >= SLOTS {
        return true;
    }
    let old: Slot = cast(bucket.get(rival));
    let is_over =
        old.tag == tag(hash) && table.record(old.record).is_some_and(|it| !it.life().is_in_use(now));
    if is_over && bucket.replace(rival, cast(old), 0) && find_rival(bucket, new) >= SLOTS {
        return true;
    }
    bucket.replace(free, new, 0);
    false
}
