//! A lookup on a machine that may do its reads in any order, as arm64 may, while the record changes hands.

use std::cell::{Cell, RefCell};
use std::ops::ControlFlow;

use bytemuck::Zeroable;
use tidegate_common::table::{
    Eviction, FlowRecord, Found, Group, Search, Table, Words, candidate, insert, phase,
};

const WORDS: usize = size_of::<Group>() / size_of::<u64>();

/// The table after each write. A read sees any moment since the last barrier.
struct History {
    moments: RefCell<Vec<[u64; WORDS]>>,
    is_writing: Cell<bool>,
    honours_barriers: bool,
    earliest: Cell<usize>,
    latest_read: Cell<usize>,
    random: Cell<u64>,
}

impl History {
    fn pick_moment(&self) -> usize {
        let count = self.moments.borrow().len();
        if self.is_writing.get() {
            return count - 1;
        }
        self.random.update(|it| it.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
        let (earliest, random) = (self.earliest.get(), (self.random.get() >> 33) as usize);
        // Mostly the two ends, since only a whole key is taken for a match.
        let moment = [earliest, count - 1, earliest + random / 3 % (count - earliest)][random % 3];
        self.latest_read.update(|latest| latest.max(moment));
        moment
    }
}

#[derive(Clone, Copy)]
struct At<'a>(&'a History, usize);

impl Words for At<'_> {
    fn skip(self, words: usize) -> Self {
        Self(self.0, self.1 + words)
    }

    fn get(self, word: usize) -> u64 {
        let moment = self.0.pick_moment();
        self.0.moments.borrow()[moment][self.1 + word]
    }

    fn set(self, word: usize, value: u64) {
        let mut moments = self.0.moments.borrow_mut();
        let mut next = moments[moments.len() - 1];
        next[self.1 + word] = value;
        moments.push(next);
    }

    fn replace(self, word: usize, old: u64, new: u64) -> bool {
        (self.get(word) == old).then(|| self.set(word, new)).is_some()
    }

    fn order_reads(self) {
        if self.0.honours_barriers {
            self.0.earliest.set(self.0.latest_read.get());
        }
    }

    fn view<T>(self, take: impl FnOnce(&FlowRecord) -> T) -> T {
        let words: [u64; size_of::<FlowRecord>() / 8] = std::array::from_fn(|word| self.get(word));
        take(&bytemuck::cast(words))
    }
}

impl<'a> Table for &'a History {
    type Words = At<'a>;

    fn groups(self) -> u32 {
        1
    }

    fn seed(self) -> u64 {
        0x9e37_79b9_7f4a_7c15
    }

    fn group(self, _: u32) -> Option<At<'a>> {
        Some(At(self, 0))
    }

    fn repeat(times: u32, body: impl FnMut(u32) -> ControlFlow<()>) {
        _ = (0..times).try_for_each(body);
    }

    fn count(self, _: Eviction) {}
}

/// Its marks tell whose record was read.
fn flow(port: u16) -> FlowRecord {
    let mut record = FlowRecord::zeroed();
    (record.request.tuple.source_port, record.reply.tuple.destination_port) = (port.into(), port.into());
    (record.life.phase, record.marks) = (phase::UNANSWERED, port);
    record
}

/// How many lookups got their own flow's fields, and how many another's, while a third flow evicts one of two.
fn lookups(honours_barriers: bool) -> [usize; 2] {
    let history = &History {
        moments: vec![[0; WORDS]].into(),
        is_writing: true.into(),
        honours_barriers,
        earliest: 0.into(),
        latest_read: 0.into(),
        random: 1.into(),
    };
    let mut before_eviction = 0;
    for port in 1..=3 {
        before_eviction = history.moments.borrow().len() - 1;
        insert(history, &flow(port), 0, &mut Search::zeroed());
    }
    history.is_writing.set(false);
    let mut counts = [0; 2];
    for port in (1..=3).cycle().take(30_000) {
        history.earliest.set(before_eviction);
        history.latest_read.set(before_eviction);
        let key = flow(port).request;
        let Some(found) = candidate(history, &key).and_then(|record| Found::at(record, &key, 0)) else {
            continue;
        };
        let marks = found.record.view(|record| record.marks);
        counts[usize::from(marks != port)] += usize::from(found.is_still_there());
    }
    counts
}

#[test]
fn a_lookup_never_gets_the_fields_of_another_flow() {
    let [own, another] = lookups(true);
    assert!(own > 10_000 && another == 0, "{own} and {another}");
    assert!(lookups(false)[1] > 0, "the model shows no fault even without barriers");
}
