//! A frame in the driver.

use core::arch::asm;
use core::ffi::c_void;
use core::mem::offset_of;

use aya_ebpf::bindings::xdp_action::XDP_TX;
use aya_ebpf::bindings::xdp_md;
use aya_ebpf::helpers;
use aya_ebpf::programs::XdpContext;
use bytemuck::Pod;
use tidegate_common::{DropReason, InterfaceIndex};

use super::{Frame, adjust_in_place, at, changed, context_field};
use crate::checksum::Sum;

#[derive(Clone, Copy)]
pub struct Xdp(*mut xdp_md);

impl Xdp {
    #[inline(always)]
    pub fn new(context: &XdpContext) -> Self {
        Self(context.ctx)
    }

    #[inline(always)]
    pub fn is_in_one_buffer(self) -> bool {
        self.length() == self.quick_length()
    }

    #[inline(always)]
    pub fn at(context: *mut xdp_md) -> Self {
        Self(context)
    }

    /// Puts bytes of no meaning before the frame.
    #[inline(always)]
    pub fn prepend(self, length: u32) -> Result<(), DropReason> {
        // SAFETY: the helper checks the length, and no pointer into the packet is held.
        changed(unsafe { helpers::bpf_xdp_adjust_head(self.0, -(length as i32)) })
    }

    /// The bytes stay where they are, so that [`Self::prepend`] brings them back.
    #[inline(always)]
    pub fn skip(self, length: u32) -> Result<(), DropReason> {
        // SAFETY: as in `prepend`.
        changed(unsafe { helpers::bpf_xdp_adjust_head(self.0, length as i32) })
    }

    #[inline(always)]
    pub fn remove_from_end(self, length: u32) -> Result<(), DropReason> {
        // SAFETY: as in `prepend`.
        changed(unsafe { helpers::bpf_xdp_adjust_tail(self.0, -(length as i32)) })
    }

    /// Returns the XDP action.
    #[inline(always)]
    pub fn send_by(self, exit: InterfaceIndex) -> u32 {
        if exit == self.interface() {
            return XDP_TX;
        }
        // SAFETY: the helper takes only numbers.
        unsafe { helpers::bpf_redirect(exit.id, 0) as u32 }
    }
}

impl Frame for Xdp {
    const IS_XDP: bool = true;

    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        let start = context_field::<{ offset_of!(xdp_md, data) }>(self.context());
        (start, context_field::<{ offset_of!(xdp_md, data_end) }>(self.context()))
    }

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn interface(self) -> InterfaceIndex {
        InterfaceIndex { id: XdpContext::new(self.0).ingress_ifindex() as u32 }
    }

    #[inline(always)]
    fn length(self) -> u32 {
        // SAFETY: the context is valid while the program runs.
        unsafe { helpers::bpf_xdp_get_buff_len(self.0) as u32 }
    }

    #[inline(always)]
    fn quick_length(self) -> u32 {
        let (start, end) = self.bounds();
        let mut length = end;
        // SAFETY: it only subtracts. The compiler would do that in 32 bits, which the verifier refuses for pointers.
        unsafe { asm!("{0} -= {1}", inout(reg) length, in(reg) start, options(nostack, nomem, pure)) };
        length as u32
    }

    #[inline(always)]
    fn segment_size(self) -> u32 {
        0
    }

    #[inline(always)]
    fn load<T: Pod>(self, offset: u32) -> Result<T, DropReason> {
        // SAFETY: in bounds, and any bytes are a valid `T`. The verifier checks alignment on machines
        // that need it; `read_unaligned` would load byte by byte on all.
        Ok(unsafe { at::<T>(self, offset)?.read() })
    }

    #[inline(always)]
    fn store<T: Pod>(self, offset: u32, value: &T) -> Result<(), DropReason> {
        // SAFETY: as in `load`.
        unsafe { at::<T>(self, offset)?.write(*value) };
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
        adjust_in_place(self, offset, pseudo + covered, optional)
    }

    #[inline(always)]
    fn adjust_device_checksum(self, _: Sum) {}
}
