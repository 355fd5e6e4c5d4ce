//! The flow table's memory, for the code that the programs share with the agent.

use core::intrinsics::{AtomicOrdering, atomic_cxchg};
use core::ops::ControlFlow;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::btf_maps::{Array, PerCpuArray};
use aya_ebpf::macros::btf_map;
use bytemuck::{Pod, Zeroable};
use tidegate_common::table::{Eviction, FlowRecord, Group, Search, Shape, State, Table, Words};
use tidegate_common::{Flow, FlowKey};

use super::maps::count_slot;

/// The loader sets the length. The flag starts the array on a page, and lets the agent map it.
type Groups = Array<Group, 1, { BPF_F_MMAPABLE as usize }>;

#[btf_map(name = "flow_table")]
static FLOW_TABLE: Groups = Array::new();
#[btf_map(name = "outgoing_flow_table")]
static OUTGOING_FLOW_TABLE: Groups = Array::new();
#[btf_map(name = "flow_state")]
static FLOW_STATE: Array<State, 1> = Array::new();

// SAFETY: the loader looks it up by name, and nothing else has the name.
#[unsafe(no_mangle)]
static SHAPE: Shape = bytemuck::zeroed();

#[inline(always)]
pub fn shape<T: Copy>(field: impl FnOnce(&Shape) -> &T) -> T {
    // SAFETY: it is a reference. The read is volatile because the loader replaces the value.
    unsafe { core::ptr::read_volatile(field(&SHAPE)) }
}

#[inline(always)]
pub fn state(field: impl FnOnce(&State) -> &u32) -> u32 {
    // SAFETY: it is a reference. The read is volatile because the agent writes the value.
    let value = FLOW_STATE.get(0).map_or(0, |state| unsafe { core::ptr::read_volatile(field(state)) });
    super::order_reads();
    value
}

/// A place in a map's value. The verifier refuses an access outside the value.
#[derive(Clone, Copy)]
pub struct Shared(*mut u64);

impl Shared {
    /// For a [global](super::global) function, which the verifier lets reach only the record.
    #[inline(always)]
    pub fn as_argument(self) -> *mut FlowRecord {
        self.0.cast()
    }

    #[inline(always)]
    pub fn of_argument(record: *mut FlowRecord) -> Option<Self> {
        (!record.is_null()).then_some(Self(record.cast()))
    }

    /// The compiler drops the null check of a pointer that equals a good one, and Linux 6.1 insists on that check.
    #[inline(always)]
    pub fn is(self, other: Self) -> bool {
        let mut hidden = other.0;
        // SAFETY: it is no instruction at all.
        unsafe { core::arch::asm!("/* {0} */", inout(reg) hidden, options(nostack, preserves_flags)) };
        self.0 == hidden
    }

    /// Stores single fields of the record that starts here, which the CPU does not tear.
    #[inline(always)]
    pub fn change(self, change: impl FnOnce(&mut FlowRecord)) {
        // SAFETY: as in `view`.
        change(unsafe { &mut *self.0.cast() })
    }
}

impl Words for Shared {
    #[inline(always)]
    fn skip(self, words: usize) -> Self {
        Self(self.0.wrapping_add(words))
    }

    #[inline(always)]
    fn get(self, word: usize) -> u64 {
        // SAFETY: the memory stays mapped while the program runs, and the verifier has checked the index.
        unsafe { self.0.add(word).read_volatile() }
    }

    #[inline(always)]
    fn set(self, word: usize, value: u64) {
        // SAFETY: as in `get`.
        unsafe { self.0.add(word).write_volatile(value) }
    }

    #[inline(always)]
    fn replace(self, word: usize, old: u64, new: u64) -> bool {
        const ORDER: AtomicOrdering = AtomicOrdering::SeqCst;
        // SAFETY: as in `get`. `core` offers no compare-and-swap on this target, though the kernel has one.
        unsafe { atomic_cxchg::<u64, ORDER, ORDER>(self.0.add(word), old, new).1 }
    }

    #[inline(always)]
    fn order_reads(self) {
        super::order_reads();
    }

    #[inline(always)]
    fn view<T>(self, take: impl FnOnce(&FlowRecord) -> T) -> T {
        // SAFETY: as in `get`, and any bytes are a valid record.
        take(unsafe { &*self.0.cast() })
    }
}

/// `flow_table`, or the table that it replaces.
#[derive(Clone, Copy)]
pub struct Flows<const IS_OUTGOING: bool>;

pub const CURRENT: Flows<false> = Flows;
pub const OUTGOING: Flows<true> = Flows;

impl<const IS_OUTGOING: bool> Table for Flows<IS_OUTGOING> {
    type Words = Shared;

    #[inline(always)]
    fn groups(self) -> u32 {
        shape(|shape| if IS_OUTGOING { &shape.outgoing_groups } else { &shape.groups })
    }

    #[inline(always)]
    fn seed(self) -> u64 {
        shape(|shape| &shape.seed)
    }

    #[inline(always)]
    fn group(self, number: u32) -> Option<Shared> {
        let map = if IS_OUTGOING { &OUTGOING_FLOW_TABLE } else { &FLOW_TABLE };
        Some(Shared(map.get_ptr_mut(number)?.cast()))
    }

    #[inline(always)]
    fn repeat(times: u32, body: impl FnMut(u32) -> ControlFlow<()>) {
        super::repeat(times, body);
    }

    #[inline(always)]
    fn count(self, eviction: Eviction) {
        count_slot(eviction as u8);
    }

    #[inline(always)]
    fn uncount(self, record: &FlowRecord) {
        super::loads::follow(record, false);
    }
}

/// A flow that is being opened. Like the workspace, it spares the stack and the verifier.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Draft {
    pub record: FlowRecord,
    pub search: Search,
    /// The flow cannot keep its source port.
    pub must_move: u32,
    /// What the last attempt lacked, or 0.
    pub failure: u32,
}

/// An entry of layout 1, as a record.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Copied {
    pub record: FlowRecord,
    pub flow: Flow,
    /// The key to look up, since a global function's argument cannot be one on Linux 6.1.
    pub key: FlowKey,
}

impl Copied {
    #[inline(always)]
    pub fn shared(&mut self) -> Shared {
        Shared((&raw mut self.record).cast())
    }
}

#[btf_map(name = "draft")]
static DRAFT: PerCpuArray<Draft, 1> = PerCpuArray::new();
#[btf_map(name = "copied")]
static COPIED: PerCpuArray<Copied, 1> = PerCpuArray::new();
/// The second is for dry runs, as in the workspace.
#[btf_map(name = "other_key")]
static OTHER_KEY: PerCpuArray<FlowKey, 2> = PerCpuArray::new();

/// This CPU's own. Its user must be done with it before it is asked for again.
#[inline(always)]
pub(super) fn own<V: Pod, const LENGTH: usize>(
    map: &PerCpuArray<V, LENGTH>,
    slot: u32,
) -> Option<&'static mut V> {
    // SAFETY: network hooks do not interrupt each other, and any bytes are a valid `V`.
    map.get_ptr_mut(slot).map(|value| unsafe { &mut *value })
}

#[inline(always)]
pub fn draft() -> Option<&'static mut Draft> {
    own(&DRAFT, 0)
}

#[inline(always)]
pub fn copied() -> Option<&'static mut Copied> {
    own(&COPIED, 0)
}

#[inline(always)]
pub fn other_key(is_dry_run: bool) -> Option<&'static mut FlowKey> {
    own(&OTHER_KEY, is_dry_run.into())
}
