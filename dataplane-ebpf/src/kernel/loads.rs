//! The counts that schedulers choose by, which all CPUs share.

use core::intrinsics::{AtomicOrdering, atomic_xadd};
use core::mem::offset_of;

use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST};
use aya_ebpf::btf_maps::HashMap;
use aya_ebpf::macros::btf_map;
use bytemuck::Zeroable;
use tidegate_common::table::FlowRecord;
use tidegate_common::{Backend, Load, MemberKey, SetId, maps};

use super::maps::Table;

#[btf_map(name = "backend_loads")]
static LOADS: HashMap<MemberKey, Load, { maps::BACKEND_LOADS.capacity }, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

#[inline(always)]
fn get_or_add(key: &MemberKey) -> Option<*mut Load> {
    const ZEROES: &Load = &bytemuck::zeroed();
    LOADS.get_ptr_mut(key).or_else(|| {
        let _ = LOADS.insert(key, ZEROES, BPF_NOEXIST.into());
        LOADS.get_ptr_mut(key)
    })
}

/// Returns the number before.
#[inline(always)]
fn add(count: *mut u64, number: u64) -> u64 {
    // SAFETY: callers pass a field of a map's value, which stays mapped while the program runs.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::SeqCst }>(count, number) }
}

#[inline(always)]
fn raise(load: *mut Load, field: usize, number: u64) -> u64 {
    add(load.wrapping_byte_add(field).cast(), number)
}

/// The set's turn, which then goes up by `step`. `None` if the map is full.
#[inline(always)]
pub fn take_turn(set: SetId, step: u64) -> Option<u64> {
    get_or_add(&MemberKey { set, backend: Backend::zeroed() })
        .map(|load| raise(load, offset_of!(Load, opened), step))
}

#[inline(always)]
pub fn connections(key: &MemberKey) -> u64 {
    LOADS.entry(key).map_or(0, |load| load.read(Load::connections))
}

/// With a full map, the agent's next count finds the connection.
#[inline(always)]
pub fn open(key: MemberKey) {
    get_or_add(&key).inspect(|&load| _ = raise(load, offset_of!(Load, opened), 1));
}

#[inline(always)]
pub fn close(key: MemberKey) {
    LOADS.get_ptr_mut(key).inspect(|&load| _ = raise(load, offset_of!(Load, closed), 1));
}

/// Follows a counted flow that has just been opened, or has just closed.
#[inline(never)]
pub fn follow(record: &FlowRecord, is_open: bool) {
    if is_open { open(record.member()) } else { close(record.member()) }
}
