//! An insert that other CPUs interrupt, at each of its accesses to the table in turn.

use std::cell::Cell;
use std::ops::ControlFlow;

use bytemuck::Zeroable;
use tidegate_common::table::{Eviction, FlowRecord, Group, Inserted, Search, Table, Words, insert, phase};

const GROUPS: usize = 4;
const GROUP_WORDS: usize = size_of::<Group>() / size_of::<u64>();

struct Memory {
    words: Vec<Cell<u64>>,
    /// The accesses that are left before the others run.
    fuse: Cell<u32>,
    others: Box<dyn Fn(&Memory)>,
}

#[derive(Clone, Copy)]
struct At<'a>(&'a Memory, usize);

impl<'a> At<'a> {
    fn cell(self, word: usize) -> &'a Cell<u64> {
        if self.0.fuse.replace(self.0.fuse.get().saturating_sub(1)) == 1 {
            (self.0.others)(self.0);
        }
        &self.0.words[self.1 + word]
    }
}

impl Words for At<'_> {
    fn skip(self, words: usize) -> Self {
        Self(self.0, self.1 + words)
    }

    fn get(self, word: usize) -> u64 {
        self.cell(word).get()
    }

    fn set(self, word: usize, value: u64) {
        self.cell(word).set(value);
    }

    fn replace(self, word: usize, old: u64, new: u64) -> bool {
        let cell = self.cell(word);
        cell.replace(if cell.get() == old { new } else { cell.get() }) == old
    }

    fn order_reads(self) {}

    fn view<T>(self, take: impl FnOnce(&FlowRecord) -> T) -> T {
        let words: [u64; size_of::<FlowRecord>() / 8] = std::array::from_fn(|word| self.get(word));
        take(&bytemuck::cast(words))
    }
}

impl<'a> Table for &'a Memory {
    type Words = At<'a>;

    fn groups(self) -> u32 {
        GROUPS as u32
    }

    fn seed(self) -> u64 {
        0x9e37_79b9_7f4a_7c15
    }

    fn group(self, number: u32) -> Option<At<'a>> {
        Some(At(self, number as usize * GROUP_WORDS))
    }

    fn repeat(times: u32, body: impl FnMut(u32) -> ControlFlow<()>) {
        _ = (0..times).try_for_each(body);
    }

    fn count(self, _: Eviction) {}
}

fn open(memory: &Memory, [request, reply]: [u16; 2], now: u32) -> bool {
    let mut record = FlowRecord::zeroed();
    (record.request.tuple.source_port, record.reply.tuple.destination_port) = (request.into(), reply.into());
    (record.life.seen, record.life.phase) = (now, phase::UNANSWERED);
    insert(memory, &record, now, &mut Search::zeroed()) == Inserted::Yes
}

/// Two CPUs open one connection, to different backends, while a third flow takes over an expired record.
#[test]
fn a_key_gets_one_record() {
    for (port, fuse) in (100..200).flat_map(|port| (1..200).map(move |fuse| (port, fuse))) {
        let others = Box::new(move |memory: &Memory| {
            open(memory, [port, 2], 100);
            open(memory, [port + 100, 3], 100);
        });
        let memory = &Memory { words: vec![Cell::new(0); GROUPS * GROUP_WORDS], fuse: Cell::new(0), others };
        (10..18).for_each(|old| _ = open(memory, [old, old], 0));
        memory.fuse.set(fuse);
        open(memory, [port, 1], 100);
        memory.fuse.set(0);

        let records = (0..memory.records()).filter_map(|number| Some(memory.record(number)?.view(|it| *it)));
        let holders =
            records.filter(|it| it.life.is_live(100) && it.request.tuple.source_port.number == port);
        assert!(holders.count() <= 1, "port {port}, interrupted at access {fuse}");
    }
}
