//! A table's memory, shared with the programs.

use std::cell::Cell;
use std::io;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Zeroable;
use tidegate_common::FlowKey;
use tidegate_common::table::{
    self, Eviction, FlowRecord, Found, Group, Inserted, Search, Table, Words, phase,
};

use crate::sys::{Mapping, RawMap};

const GROUP_WORDS: usize = size_of::<Group>() / size_of::<u64>();
/// Whole pages of any size. What is mapped counts as the agent's memory.
const WINDOW: u32 = 2048;

#[derive(Clone, Copy)]
pub struct Shared<'a>(&'a [AtomicU64]);

impl Words for Shared<'_> {
    fn skip(self, words: usize) -> Self {
        Self(&self.0[words..])
    }

    fn get(self, word: usize) -> u64 {
        self.0[word].load(Ordering::SeqCst)
    }

    fn set(self, word: usize, value: u64) {
        self.0[word].store(value, Ordering::Release);
    }

    fn replace(self, word: usize, old: u64, new: u64) -> bool {
        self.0[word].compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst).is_ok()
    }

    /// Each read is an acquire.
    fn order_reads(self) {}

    fn view<T>(self, take: impl FnOnce(&FlowRecord) -> T) -> T {
        let words: [u64; size_of::<FlowRecord>() / size_of::<u64>()] =
            std::array::from_fn(|word| self.get(word));
        take(&bytemuck::cast(words))
    }
}

pub struct Mapped {
    memory: Mapping,
    seed: u64,
    /// The live flows that gave way to others.
    pub evicted: Cell<usize>,
}

impl Mapped {
    pub fn whole(map: &RawMap, seed: u64) -> io::Result<Self> {
        Ok(Self { seed, ..Self::part(map, 0..map.capacity())? })
    }

    fn part(map: &RawMap, groups: Range<u32>) -> io::Result<Self> {
        let bytes = |groups: u32| groups as usize * size_of::<Group>();
        Ok(Self { memory: map.map(bytes(groups.start)..bytes(groups.end))?, seed: 0, evicted: Cell::new(0) })
    }

    pub fn find(&self, key: &FlowKey, now: u32) -> Option<Found<Shared<'_>>> {
        Found::at(table::candidate(self, key)?, key, now)
    }

    /// Ends the flow that has this key, if one has.
    pub fn end(&self, key: &FlowKey, now: u32) {
        while let Some(found) = self.find(key, now) {
            if found.record.replace_life(found.life, found.life.ended()) {
                return;
            }
        }
    }

    /// Enters a flow, in place of any that has one of its keys. Returns whether it found room.
    pub fn put(&self, record: &FlowRecord, now: u32) -> bool {
        const ATTEMPTS: usize = 64;
        let mut search = Search::zeroed();
        (0..ATTEMPTS).any(|_| {
            self.end(&record.request, now);
            self.end(&record.reply, now);
            table::insert(self, record, now, &mut search) == Inserted::Yes
        })
    }
}

impl<'a> Table for &'a Mapped {
    type Words = Shared<'a>;

    fn groups(self) -> u32 {
        (self.memory.words().len() / GROUP_WORDS) as u32
    }

    fn seed(self) -> u64 {
        self.seed
    }

    fn group(self, number: u32) -> Option<Shared<'a>> {
        self.memory.words().get(number as usize * GROUP_WORDS..)?.get(..GROUP_WORDS).map(Shared)
    }

    fn repeat(times: u32, body: impl FnMut(u32) -> ControlFlow<()>) {
        _ = (0..times).try_for_each(body);
    }

    fn count(self, eviction: Eviction) {
        self.evicted.update(|count| count + usize::from(eviction == Eviction::Live));
    }
}

/// Each flow that has not been ended, whether or not it has expired: where it is, and a copy.
pub(crate) fn visit_records(
    map: &RawMap,
    mut visitor: impl FnMut(Shared, &FlowRecord) -> io::Result<()>,
) -> io::Result<()> {
    for first in (0..map.capacity()).step_by(WINDOW as usize) {
        let window = &Mapped::part(map, first..map.capacity().min(first + WINDOW))?;
        for shared in (0..window.records()).filter_map(|number| window.record(number)) {
            if shared.life().phase == phase::FREE {
                continue;
            }
            let record = shared.view(|record| *record);
            if record.life.phase > phase::CLAIMED && shared.life().generation == record.life.generation {
                visitor(shared, &record)?;
            }
        }
    }
    Ok(())
}
