//! The flow table: one record for each connection at a hook, and an index that finds it from either end.
//!
//! The programs and the agent both run this code, on the same memory and with no lock. A record passes to a new flow
//! by one compare-and-swap of its [`Life`], and a key enters the index by one of a [`Slot`].

mod index;
mod insert;
mod life;
mod record;

use core::ops::ControlFlow;

use bytemuck::{Pod, Zeroable};
pub use index::{Found, absorb, candidate, hash, hash_ends, mix, prefetch};
pub use insert::{Inserted, Search, insert};
pub use life::{Life, phase};
pub use record::FlowRecord;

const SLOTS: usize = 16;
const RECORDS: usize = 2;

/// The value of `flow_table`. A slot may lead to a record in any group.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Group {
    /// Four for each key that the records can have, so that one bucket in 200,000 is full.
    pub index: [Slot; SLOTS],
    pub flows: [FlowRecord; RECORDS],
}

impl Group {
    /// A record counts as two entries, one for each direction.
    pub const ENTRIES: u32 = 2 * RECORDS as u32;
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
#[non_exhaustive]
pub struct Slot {
    /// Half of the key's hash, or 0 in an empty slot. No two in a bucket are the same.
    pub tag: u32,
    pub record: u32,
}

/// Words of the table, which other CPUs may change at any time.
pub trait Words: Copy {
    fn skip(self, words: usize) -> Self;
    fn get(self, word: usize) -> u64;
    fn set(self, word: usize, value: u64);
    /// Compares and swaps. If it succeeds, no other access moves across it.
    fn replace(self, word: usize, old: u64, new: u64) -> bool;
    /// Keeps later reads after earlier ones, which arm64 does not by itself.
    fn order_reads(self);
    /// Reads the record that starts here.
    fn view<T>(self, take: impl FnOnce(&FlowRecord) -> T) -> T;

    #[inline(always)]
    fn life(self) -> Life {
        bytemuck::cast(self.get(0))
    }

    #[inline(always)]
    fn replace_life(self, old: Life, new: Life) -> bool {
        self.replace(0, bytemuck::cast(old), bytemuck::cast(new))
    }
}

/// What the programs and the agent each provide.
pub trait Table: Copy {
    type Words: Words;

    fn groups(self) -> u32;
    /// Odd and secret, so that nobody can aim keys at one bucket.
    fn seed(self) -> u64;
    fn group(self, number: u32) -> Option<Self::Words>;
    /// Calls `body` with `0..times` until it breaks.
    fn repeat(times: u32, body: impl FnMut(u32) -> ControlFlow<()>);
    /// Notes that a flow lost its record before its time.
    fn count(self, eviction: Eviction);
    /// Notes that a [counted](FlowRecord::is_counted) flow lost its record while it was open.
    fn uncount(self, _: &FlowRecord) {}

    #[inline(always)]
    fn records(self) -> u32 {
        self.groups() * RECORDS as u32
    }

    #[inline(always)]
    fn record(self, number: u32) -> Option<Self::Words> {
        let group = self.group(number / RECORDS as u32)?;
        Some(group.skip(SLOTS + number as usize % RECORDS * FlowRecord::WORDS))
    }
}

/// Each is a slot of `events`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[non_exhaustive]
pub enum Eviction {
    /// Closed or answered, and silent since.
    Spent = 32,
    Live = 33,
}

/// The only value of `flow_state`. It names a table by its number of groups.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct State {
    pub seed: u64,
    /// The entries that lasting connections may take, and those that are kept for the others.
    pub flows: u32,
    pub flows_pending: u32,
    /// Where new flows go.
    pub active: u32,
    /// Where they will go once every hook can find them there.
    pub desired: u32,
    /// Where they went before, until the agent has moved them all. Otherwise 0.
    pub draining: u32,
    _pad: u32,
}

impl State {
    /// In place of a table: the two maps of layout 1.
    pub const LAYOUT_1: u32 = u32::MAX;
}

/// Fixed when the programs are loaded, like [`crate::Settings`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[non_exhaustive]
pub struct Shape {
    pub seed: u64,
    pub groups: u32,
    pub outgoing_groups: u32,
    /// As in [`State`].
    pub flows: u32,
    /// The last source port for host DNAT, which is below those that the node's sockets pick.
    pub last_host_dnat_port: u32,
    /// The length of `paths`.
    pub path_buckets: u64,
}
