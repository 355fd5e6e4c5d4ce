//! A packet's bytes, in XDP and in tc.

mod skb;
mod xdp;

use core::arch::asm;
use core::ffi::{c_long, c_void};

use bytemuck::Pod;
use tidegate_common::{DropReason, InterfaceIndex};

pub use self::skb::Skb;
pub use self::xdp::Xdp;
use crate::checksum::Sum;

/// What the logic needs of a packet, so that it is written once for both kinds of hook.
pub trait Frame: Copy {
    /// Whether its bytes are written directly.
    const IS_XDP: bool;

    fn context(self) -> *mut c_void;
    fn interface(self) -> InterfaceIndex;
    fn length(self) -> u32;
    /// The same, unless the frame is in several buffers. It takes no call.
    #[inline(always)]
    fn quick_length(self) -> u32 {
        self.length()
    }
    /// The payload of each segment if this frame stands for several, else 0.
    fn segment_size(self) -> u32;
    fn load<T: Pod>(self, offset: u32) -> Result<T, DropReason>;
    /// The start and end of the bytes that can be read without a helper.
    fn bounds(self) -> (usize, usize);
    fn store<T: Pod>(self, offset: u32, value: &T) -> Result<(), DropReason>;
    /// Brings the transport checksum at `offset` in line with changes to the pseudo-header and to the
    /// bytes that it covers. With `optional`, as in UDP, a zero checksum means none.
    fn adjust_checksum(
        self,
        offset: u32,
        pseudo: Sum,
        covered: Sum,
        optional: bool,
    ) -> Result<(), DropReason>;
    /// Reports a change that no checksum in the packet offsets.
    fn adjust_device_checksum(self, change: Sum);
}

/// The verifier accepts one form of access: the context plus a constant. Left to itself, the compiler may keep the
/// sum in a register, or merge two checks of a packet's bounds.
#[inline(always)]
fn context_field<const OFFSET: usize>(context: *mut c_void) -> usize {
    let value;
    // SAFETY: the context is valid while the program runs, and the verifier checks the offset.
    unsafe {
        asm!("{0} = *(u32 *)({1} + {2})", lateout(reg) value, in(reg) context, const OFFSET, options(nostack, readonly))
    };
    value
}

#[inline(always)]
fn at<T>(frame: impl Frame, offset: u32) -> Result<*mut T, DropReason> {
    /// The verifier wants a bound on every offset. Headers end far below this one.
    const OFFSET_MASK: u32 = 0xfff;
    let (start, end) = frame.bounds();
    let first = start + (offset & OFFSET_MASK) as usize;
    // A check for one byte compiles to `first >= end`, from which the verifier learns nothing.
    if first + size_of::<T>().max(2) > end { Err(DropReason::Malformed) } else { Ok(first as *mut T) }
}

#[inline(always)]
fn adjust_in_place(frame: impl Frame, offset: u32, change: Sum, optional: bool) -> Result<(), DropReason> {
    let old: u16 = frame.load(offset)?;
    if optional && old == 0 {
        return Ok(());
    }
    let new = change.applied_to(old);
    frame.store(offset, &if optional && new == 0 { u16::MAX } else { new })
}

/// A frame whose first `LENGTH` bytes have passed the bounds check. It is for constant offsets, and lasts until a
/// helper changes the packet.
#[derive(Clone, Copy)]
pub struct Head<F, const LENGTH: u32>(F, usize);

impl<F: Frame, const LENGTH: u32> Head<F, LENGTH> {
    #[inline(always)]
    pub fn of(frame: F) -> Option<Self> {
        let (start, end) = frame.bounds();
        (start + LENGTH as usize <= end).then_some(Self(frame, start))
    }

    #[inline(always)]
    pub fn frame(self) -> F {
        self.0
    }

    #[inline(always)]
    fn at<T>(self, offset: u32) -> Result<*mut T, DropReason> {
        let is_at_hand = offset as usize + size_of::<T>() <= LENGTH as usize;
        if is_at_hand { Ok((self.1 + offset as usize) as *mut T) } else { at(self.0, offset) }
    }
}

impl<F: Frame, const LENGTH: u32> Frame for Head<F, LENGTH> {
    const IS_XDP: bool = F::IS_XDP;

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.context()
    }

    #[inline(always)]
    fn interface(self) -> InterfaceIndex {
        self.0.interface()
    }

    #[inline(always)]
    fn length(self) -> u32 {
        self.0.quick_length()
    }

    #[inline(always)]
    fn segment_size(self) -> u32 {
        self.0.segment_size()
    }

    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        self.0.bounds()
    }

    #[inline(always)]
    fn load<T: Pod>(self, offset: u32) -> Result<T, DropReason> {
        // SAFETY: as in `Xdp::load`.
        Ok(unsafe { self.at::<T>(offset)?.read() })
    }

    #[inline(always)]
    fn store<T: Pod>(self, offset: u32, value: &T) -> Result<(), DropReason> {
        if !F::IS_XDP {
            return self.0.store(offset, value);
        }
        // SAFETY: as in `Xdp::load`.
        unsafe { self.at::<T>(offset)?.write(*value) };
        Ok(())
    }

    #[inline(always)]
    fn adjust_checksum(
        self,
        offset: u32,
        pseudo: Sum,
        covered: Sum,
        optional: bool,
    ) -> Result<(), DropReason> {
        match F::IS_XDP {
            true => adjust_in_place(self, offset, pseudo + covered, optional),
            false => self.0.adjust_checksum(offset, pseudo, covered, optional),
        }
    }

    #[inline(always)]
    fn adjust_device_checksum(self, change: Sum) {
        self.0.adjust_device_checksum(change);
    }
}

#[inline(always)]
fn changed(status: c_long) -> Result<(), DropReason> {
    if status == 0 { Ok(()) } else { Err(DropReason::RewriteFailed) }
}
