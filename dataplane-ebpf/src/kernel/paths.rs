//! The memory of `paths`, which all CPUs and the agent share with no lock.

use core::intrinsics::{AtomicOrdering, atomic_cxchg, atomic_xadd};

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::btf_maps::Array;
use aya_ebpf::macros::btf_map;
use tidegate_common::maps;
use tidegate_common::paths::{Bucket, Use};

use super::table::shape;

/// The loader sets the length. The flag lets the agent map it.
#[btf_map(name = "paths")]
static PATHS: Array<Bucket, { maps::PATHS.capacity }, { BPF_F_MMAPABLE as usize }> = Array::new();

/// The verifier refuses a slot's number unless it is within the bucket.
#[derive(Clone, Copy)]
pub struct Slots(*mut Bucket);

impl Slots {
    #[inline(always)]
    pub fn of(hash: u64) -> Option<Self> {
        PATHS.get_ptr_mut((((hash >> 32) * shape(|shape| &shape.path_buckets)) >> 32) as u32).map(Self)
    }

    #[inline(always)]
    fn seal_at(self, slot: usize) -> *mut u64 {
        self.0.cast::<u64>().wrapping_add(slot)
    }

    #[inline(always)]
    pub fn seal(self, slot: usize) -> u64 {
        // SAFETY: the memory stays mapped while the program runs, and the verifier has checked the offset.
        unsafe { self.seal_at(slot).read_volatile() }
    }

    /// It is a full barrier.
    #[inline(always)]
    pub fn replace_seal(self, slot: usize, old: u64, new: u64) -> bool {
        const ORDER: AtomicOrdering = AtomicOrdering::SeqCst;
        // SAFETY: as in `seal`.
        unsafe { atomic_cxchg::<u64, ORDER, ORDER>(self.seal_at(slot), old, new).1 }
    }

    #[inline(always)]
    fn use_at(self, slot: usize) -> *mut Use {
        self.0.wrapping_byte_add(core::mem::offset_of!(Bucket, uses)).cast::<Use>().wrapping_add(slot)
    }

    /// For the CPU that has claimed the slot.
    #[inline(always)]
    pub fn fill(self, slot: usize, fill: impl FnOnce(&mut Use)) {
        // SAFETY: as in `seal`, and any bytes are a valid `Use`.
        fill(unsafe { &mut *self.use_at(slot) })
    }

    #[inline(always)]
    pub fn count(self, slot: usize, now: u32) {
        let path = self.use_at(slot);
        // SAFETY: as in `seal`.
        unsafe {
            atomic_xadd::<u32, u32, { AtomicOrdering::Relaxed }>(&raw mut (*path).count, 1);
            (&raw mut (*path).last).write_volatile(now);
        }
    }
}
