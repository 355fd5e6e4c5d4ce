//! Safe wrappers for what the kernel offers: all the `unsafe` of this crate.

use aya_ebpf::btf_maps::{Array, PerCpuArray, ProgramArray};
use aya_ebpf::{EbpfContext, helpers};
use bytemuck::Pod;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

/// Works on the start of the frame that lies between a context's two bounds, if it is long enough.
#[inline(always)]
pub fn with_frame<T: Pod, R>(start: usize, end: usize, work: impl FnOnce(&mut T) -> R) -> Option<R> {
    // SAFETY: in bounds, and any bytes are a valid `T`.
    (start + size_of::<T>() <= end).then(|| work(unsafe { &mut *(start as *mut T) }))
}

/// Adds one to this CPU's counter, and returns what it was.
#[inline(always)]
pub fn step(counter: &PerCpuArray<u64, 1>) -> u64 {
    // SAFETY: the pointer is to this CPU's own value.
    counter.get_ptr_mut(0).map_or(0, |count| unsafe { count.replace(*count + 1) })
}

/// Does nothing if the index is out of bounds.
#[inline(always)]
pub fn overwrite<T: Pod, const N: usize>(array: &Array<T, N>, index: u32, value: T) {
    if let Some(entry) = array.get_ptr_mut(index) {
        // SAFETY: the pointer is to an entry, and no program holds a reference to one.
        unsafe { entry.write(value) }
    }
}

/// Returns only if the array is empty.
#[inline(always)]
pub fn hand_over(context: &impl EbpfContext, next: &ProgramArray<1>) {
    // SAFETY: the callers hold nothing that needs dropping.
    unsafe { next.tail_call(context, 0) }
}

#[inline(always)]
pub fn redirect(interface: u32) -> u32 {
    // SAFETY: the helper takes only numbers.
    unsafe { helpers::bpf_redirect(interface, 0) as u32 }
}
