//! A packet at a tc hook.

use core::ffi::c_void;
use core::mem::{MaybeUninit, offset_of};

use aya_ebpf::bindings::bpf_adj_room_mode::{BPF_ADJ_ROOM_MAC, BPF_ADJ_ROOM_NET};
use aya_ebpf::bindings::{
    __sk_buff, BPF_F_ADJ_ROOM_FIXED_GSO, BPF_F_INGRESS, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR,
    bpf_xfrm_state,
};
use aya_ebpf::programs::TcContext;
use aya_ebpf::{EbpfContext, helpers};
use bytemuck::Pod;
use tidegate_common::{DropReason, InterfaceIndex};

use super::{Frame, changed, context_field};
use crate::checksum::Sum;

/// Goes through helpers: they reach bytes outside the skb's linear part, and a program that writes
/// directly makes the kernel copy the head of every cloned skb, also of those that it leaves alone.
#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

macro_rules! field {
    ($skb:expr, $name:ident) => {
        context_field::<{ offset_of!(__sk_buff, $name) }>($skb.0.cast()) as u32
    };
}

impl Skb {
    const PACKET_HOST: u32 = 0;

    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        Self(context.as_ptr().cast())
    }

    /// For the argument of a [global](super::global) function, which the verifier knows by its type.
    #[inline(always)]
    pub fn at(context: *mut __sk_buff) -> Self {
        Self(context)
    }

    #[inline(always)]
    pub fn ether_type(self) -> u16 {
        u16::from_be(field!(self, protocol) as u16)
    }

    /// Where a forwarded packet came in.
    #[inline(always)]
    pub fn came_from(self) -> InterfaceIndex {
        InterfaceIndex { id: field!(self, ingress_ifindex) }
    }

    /// Whether the node's own stack made the packet, whatever source address it has.
    #[inline(always)]
    pub fn is_from_node(self) -> bool {
        self.came_from() == InterfaceIndex::NONE
    }

    /// Whether the frame is addressed to this device, and not to a VLAN or another host behind it.
    #[inline(always)]
    pub fn is_for_device(self) -> bool {
        field!(self, pkt_type) == Self::PACKET_HOST && !self.has_vlan_tag()
    }

    #[inline(always)]
    pub fn has_vlan_tag(self) -> bool {
        field!(self, vlan_present) != 0
    }

    /// 1 on `lo` and 0 elsewhere. With a branch, the verifier would walk what follows once for each.
    #[inline(always)]
    pub fn one_on_loopback(self) -> u32 {
        let past_loopback =
            u64::from(self.interface().id).wrapping_sub(u64::from(InterfaceIndex::LOOPBACK.id) + 1);
        (core::hint::black_box(past_loopback) >> 63) as u32
    }

    /// The first word of the control block, which a test run can set.
    #[inline(always)]
    pub fn control_word(self) -> u32 {
        field!(self, cb)
    }

    #[inline(always)]
    pub fn fwmark(self) -> u32 {
        field!(self, mark)
    }

    #[inline(always)]
    pub fn set_fwmark(self, mark: u32) {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw mut (*self.0).mark).write_volatile(mark) };
    }

    #[inline(always)]
    pub fn truncate(self, length: u32) -> Result<(), DropReason> {
        // SAFETY: the helper checks the length, and no pointer into the packet is held.
        changed(unsafe { helpers::bpf_skb_change_tail(self.0, length, 0) })
    }

    #[inline(always)]
    pub fn insert_before_ip_header(self, length: u32) -> Result<(), DropReason> {
        changed(TcContext::new(self.0).adjust_room(length as i32, BPF_ADJ_ROOM_MAC, 0).err().unwrap_or(0))
    }

    /// Removes the first bytes of the IP packet, so that the one inside it remains.
    #[inline(always)]
    pub fn remove_outer_headers(self, length: u32) -> Result<(), DropReason> {
        let flags = BPF_F_ADJ_ROOM_FIXED_GSO.into();
        changed(
            TcContext::new(self.0).adjust_room(-(length as i32), BPF_ADJ_ROOM_MAC, flags).err().unwrap_or(0),
        )
    }

    /// Queues a copy of the frame, which arrives on this device again once the program has returned.
    #[inline(always)]
    pub fn arrive_again(self) -> Result<(), DropReason> {
        changed(
            TcContext::new(self.0)
                .clone_redirect(self.interface().id, BPF_F_INGRESS.into())
                .err()
                .unwrap_or(0),
        )
    }

    /// Removes bytes that follow the fixed part of the IP header.
    #[inline(always)]
    pub fn remove_ip_options(self, length: u32) -> Result<(), DropReason> {
        changed(TcContext::new(self.0).adjust_room(-(length as i32), BPF_ADJ_ROOM_NET, 0).err().unwrap_or(0))
    }

    /// Puts zeroes before the frame.
    #[inline(always)]
    pub fn prepend(self, length: u32) -> Result<(), DropReason> {
        // SAFETY: the helper checks the length, and no pointer into the packet is held.
        changed(unsafe { helpers::bpf_skb_change_head(self.0, length, 0) })
    }

    /// Like the next two, it takes effect if the program returns `TC_ACT_REDIRECT`.
    #[inline(always)]
    pub fn leave_by(self, interface: InterfaceIndex) {
        // SAFETY: the helper takes only numbers.
        unsafe { helpers::bpf_redirect(interface.id, 0) };
    }

    /// The stack gets the frame as a new one, with no route and no netfilter state.
    #[inline(always)]
    pub fn arrive_on(self, interface: InterfaceIndex) {
        // SAFETY: the helper takes only numbers.
        unsafe { helpers::bpf_redirect(interface.id, BPF_F_INGRESS.into()) };
    }

    /// The kernel looks up a route by this device, for the packet as it then is, and sends it along that. On `lo`
    /// the route leads to the node's sockets, past the checks that an arriving packet's addresses get.
    #[inline(always)]
    pub fn route_by(self, interface: InterfaceIndex) {
        // SAFETY: with a length of zero, the helper reads no next hop.
        unsafe { helpers::bpf_redirect_neigh(interface.id, core::ptr::null_mut(), 0, 0) };
    }

    /// `None` if the node has no device with that index.
    #[inline(always)]
    pub fn mtu_of(self, device: InterfaceIndex) -> Option<u32> {
        let mut mtu = 0;
        // SAFETY: the helper writes only `mtu`.
        (unsafe { helpers::bpf_check_mtu(self.0.cast(), device.id, &raw mut mtu, 0, 0) } >= 0).then_some(mtu)
    }

    #[inline(always)]
    pub fn was_decrypted(self) -> bool {
        let mut state = MaybeUninit::<bpf_xfrm_state>::uninit();
        let length = size_of::<bpf_xfrm_state>() as u32;
        // SAFETY: the helper writes as many bytes as it is told, and they are never read.
        unsafe { helpers::bpf_skb_get_xfrm_state(self.0, 0, state.as_mut_ptr(), length, 0) == 0 }
    }

    /// Hands the frame to the pod behind a veth, past `to_pod`.
    #[inline(always)]
    pub fn enter_pod(self, veth: InterfaceIndex) {
        // On a bridge port the frame was for another host, and the pod would discard it as such.
        if !self.is_for_device() {
            self.accept_as_own();
        }
        // SAFETY: the helper takes only numbers.
        unsafe { helpers::bpf_redirect_peer(veth.id, 0) };
    }

    #[inline(always)]
    pub fn accept_as_own(self) {
        // SAFETY: the helper takes only the context and a number.
        unsafe { helpers::bpf_skb_change_type(self.0, Self::PACKET_HOST) };
    }

    /// A packet that has waited for a neighbour goes to the next hop of the route that it carries, whichever
    /// it was redirected to. An empty tunnel key takes that route's place, and no other helper removes it.
    #[inline(always)]
    pub fn forget_route(self) {
        // The shortest form of `struct bpf_tunnel_key`: an id and an IPv4 address.
        let mut key = [0_u32; 2];
        // SAFETY: the helper reads as many bytes as it is told.
        unsafe {
            helpers::bpf_skb_set_tunnel_key(self.0, key.as_mut_ptr().cast(), size_of_val(&key) as u32, 0)
        };
    }
}

impl Frame for Skb {
    const IS_XDP: bool = false;

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn interface(self) -> InterfaceIndex {
        InterfaceIndex { id: field!(self, ifindex) }
    }

    #[inline(always)]
    fn length(self) -> u32 {
        field!(self, len)
    }

    #[inline(always)]
    fn segment_size(self) -> u32 {
        field!(self, gso_size)
    }

    #[inline(always)]
    fn load<T: Pod>(self, offset: u32) -> Result<T, DropReason> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper fills all of `value` or fails, and any bytes are a valid `T`.
        unsafe {
            let (to, length) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
            match helpers::bpf_skb_load_bytes(self.0.cast(), offset, to, length) {
                0 => Ok(value.assume_init()),
                _ => Err(DropReason::Malformed),
            }
        }
    }

    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        let start = context_field::<{ offset_of!(__sk_buff, data) }>(self.context());
        (start, context_field::<{ offset_of!(__sk_buff, data_end) }>(self.context()))
    }

    #[inline(always)]
    fn store<T: Pod>(self, offset: u32, value: &T) -> Result<(), DropReason> {
        changed(TcContext::new(self.0).store(offset as usize, value, 0).err().unwrap_or(0))
    }

    #[inline(always)]
    fn adjust_checksum(
        self,
        offset: u32,
        pseudo: Sum,
        covered: Sum,
        optional: bool,
    ) -> Result<(), DropReason> {
        // Two calls, because a checksum left for the device to finish holds only the pseudo-header.
        let flags = if optional { BPF_F_MARK_MANGLED_0 } else { 0 };
        let adjust = |change: Sum, flags: u32| {
            let status = TcContext::new(self.0).l4_csum_replace(
                offset as usize,
                0,
                change.fold().into(),
                flags.into(),
            );
            changed(status.err().unwrap_or(0))
        };
        adjust(pseudo, flags | BPF_F_PSEUDO_HDR)?;
        if matches!(covered.fold(), 0 | u16::MAX) { Ok(()) } else { adjust(covered, flags) }
    }

    #[inline(always)]
    fn adjust_device_checksum(self, change: Sum) {
        // SAFETY: the helper takes only the context and a number. It does nothing if the device left no sum.
        unsafe { helpers::bpf_csum_update(self.0, change.fold().into()) };
    }
}
