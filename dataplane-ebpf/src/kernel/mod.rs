//! Safe wrappers for what the kernel offers: all the `unsafe` of this crate.

pub mod dns;
pub mod dsr;
pub mod frame;
pub mod loads;
pub mod maps;
pub mod paths;
pub mod stack;
pub mod table;
pub mod upper;

use core::ffi::c_void;
use core::intrinsics::{AtomicOrdering, atomic_cxchg, atomic_xchg};
use core::ops::ControlFlow;
use core::sync::atomic::AtomicU64;

use aya_ebpf::helpers;
use tidegate_common::{DropReason, Settings};

// SAFETY: the loader and the kernel look these two up by name, and nothing else has the names.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[unsafe(no_mangle)]
static SETTINGS: Settings = Settings::DEFAULT;

/// The verifier refuses a program in which this is reachable.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

/// One field of the settings. The verifier knows its value, and removes the branches that it rules out.
#[inline(always)]
pub fn setting<T: Copy>(field: impl FnOnce(&Settings) -> &T) -> T {
    // SAFETY: it is a reference. The read is volatile because the loader replaces the value.
    unsafe { core::ptr::read_volatile(field(&SETTINGS)) }
}

#[inline(always)]
pub fn is_set(flag: u32) -> bool {
    setting(|all| &all.flags) & flag != 0
}

/// On the monotonic clock, to within a timer tick. The coarse clock costs a tenth of the exact one.
#[inline(always)]
pub fn nanoseconds() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_ktime_get_coarse_ns() }
}

/// Seconds on the monotonic clock, which is read once in a timer tick.
#[inline(always)]
pub fn now() -> u32 {
    /// A tick in the low half, and its second in the high.
    static CLOCK: AtomicU64 = AtomicU64::new(0);
    #[inline(never)]
    fn read_clock() -> u64 {
        let tick = ticks() as u32;
        let clock = (nanoseconds() / 1_000_000_000) << 32 | u64::from(tick);
        // SAFETY: as below.
        unsafe { CLOCK.as_ptr().write_volatile(clock) };
        clock
    }
    // SAFETY: it is one aligned word of a static. Older kernels have no atomic load or store.
    let clock = unsafe { CLOCK.as_ptr().read_volatile() };
    (if clock as u32 == ticks() as u32 { clock } else { read_clock() } >> 32) as u32
}

/// Timer ticks since boot. The verifier turns the call into one load.
#[inline(always)]
pub fn ticks() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_jiffies64() }
}

/// A constant that is loaded only on this branch. As a plain result, it would be loaded before every branch that may
/// lead to it.
#[inline(always)]
pub fn rarely<const VALUE: i32>() -> i32 {
    let value: i64;
    // SAFETY: it only sets a register.
    unsafe { core::arch::asm!("{0} = {1}", out(reg) value, const VALUE, options(nostack, nomem)) };
    value as i32
}

/// Keeps later reads after earlier ones, which x86 does by itself. BPF has no barrier before Linux 6.15, but an
/// exchange is a full one, and on the stack it takes no cache line from another CPU.
#[inline(always)]
pub fn order_reads() {
    if cfg!(not(bpf_target_arch = "x86_64")) {
        let mut word = 0_u64;
        // SAFETY: it writes only `word`.
        unsafe {
            core::arch::asm!("{0} = xchg_64({1} + 0, {0})", inout(reg) 0_u64 => _, in(reg) &raw mut word, options(nostack));
        }
    }
}

/// Reads a word that says whether other reads count, after those before it and before those after it.
#[inline(always)]
pub fn in_order<T>(read: impl FnOnce() -> T) -> T {
    order_reads();
    let word = read();
    order_reads();
    word
}

/// Reads the word that says whose an entry is, while another CPU may replace the entry.
#[inline(always)]
pub fn read_link(link: &u64) -> u64 {
    // SAFETY: it is a reference.
    in_order(|| unsafe { core::ptr::read_volatile(core::hint::black_box(link)) })
}

/// No other access moves across it.
#[inline(always)]
pub fn write_link(link: &mut u64, new: u64) {
    // SAFETY: it is a reference.
    core::hint::black_box(unsafe { atomic_xchg::<u64, { AtomicOrdering::SeqCst }>(link, new) });
}

/// The same, if it is still `old`.
#[inline(always)]
pub fn replace_link(link: &mut u64, old: u64, new: u64) -> bool {
    // SAFETY: it is a reference.
    unsafe { atomic_cxchg::<u64, { AtomicOrdering::SeqCst }, { AtomicOrdering::SeqCst }>(link, old, new).1 }
}

/// A random number in `0..bound`.
#[inline(always)]
pub fn random_below(bound: u32) -> u32 {
    // SAFETY: the helper takes no arguments.
    ((u64::from(unsafe { helpers::bpf_get_prandom_u32() }) * u64::from(bound)) >> 32) as u32
}

/// Calls `body` with `0..times` until it breaks. The verifier walks the body once, and not for each turn.
#[inline(always)]
pub fn repeat<F: FnMut(u32) -> ControlFlow<()>>(times: u32, mut body: F) {
    extern "C" fn turn<F: FnMut(u32) -> ControlFlow<()>>(index: u32, body: *mut F) -> u64 {
        // SAFETY: `body` is the pointer that `repeat` handed to the helper.
        if unsafe { (*body)(index) }.is_break() { 1 } else { 0 }
    }
    // SAFETY: `turn` has the callback's signature, and `body` outlives the call.
    unsafe { helpers::bpf_loop(times, turn::<F> as *mut c_void, (&raw mut body).cast(), 0) };
}

/// Defines a function that the verifier checks once, by itself, and not on every path that calls it. It knows nothing
/// of the arguments but their types, so a reference may be missing. On Linux 6.1, none can be a map's key.
macro_rules! global {
    ($(#[$doc:meta])* pub fn $name:ident($($argument:ident: $type:ty),+) -> $result:ty $body:block) => {
        $(#[$doc])*
        #[allow(unsafe_code)]
        // SAFETY: nothing else has the name.
        #[unsafe(no_mangle)]
        #[inline(never)]
        pub extern "C" fn $name($($argument: $type),+) -> $result $body
    };
}
pub(crate) use global;

/// An argument of a [`global`] function.
#[inline(always)]
pub fn argument<'a, T>(pointer: *const T) -> Option<&'a T> {
    // SAFETY: the verifier has checked that the caller passed that much memory, or null.
    unsafe { pointer.as_ref() }
}

#[inline(always)]
pub fn argument_mut<'a, T>(pointer: *mut T) -> Option<&'a mut T> {
    // SAFETY: as in `argument`, and the caller made it from a `&mut`.
    unsafe { pointer.as_mut() }
}

/// The reason's label, padded: the verifier accepts only a copy of constant length.
#[inline(always)]
pub fn padded_label(reason: DropReason) -> &'static str {
    const WIDTH: usize = 20;
    const SLOTS: usize = DropReason::ALL.len().next_power_of_two();
    static LABELS: [[u8; WIDTH]; SLOTS] = {
        let mut labels = [[b' '; WIDTH]; SLOTS];
        let mut index = 0;
        while index < DropReason::ALL.len() {
            let label = DropReason::ALL[index].label().as_bytes();
            labels[index].split_at_mut(label.len()).0.copy_from_slice(label);
            index += 1;
        }
        labels
    };
    // SAFETY: each row is a whole `str` followed by spaces.
    unsafe { str::from_utf8_unchecked(&LABELS[core::hint::black_box(reason as usize) % SLOTS]) }
}
