//! Direct flows: from one uplink to another, past the node's stack.

use core::mem::offset_of;

use aya_ebpf::bindings::TC_ACT_REDIRECT;
use aya_ebpf::bindings::xdp_action::{XDP_PASS, XDP_TX};
use bytemuck::Zeroable;
use tidegate_common::{DropReason, Event, Flow, Interface, InterfaceIndex, Tuple, protocol, side};

use crate::checksum::Sum;
use crate::hook::Verdict;
use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::maps::{INTERFACES, Table, count};
use crate::kernel::stack::{Reach, Route};
use crate::nat;
use crate::packet::{Packet, reverse};
use crate::wire::{Be16, Ipv4, Ipv6, ethernet};

/// The segment size of an SCTP batch, whose segments each have their own.
const UNEVEN_SEGMENTS: u32 = 0xffff;

/// Makes a new flow direct if it is masqueraded and its backend lies behind an uplink.
#[inline(never)]
pub fn choose_path(frame: impl Frame, packet: &Packet, flow: &mut Flow) -> Result<(), DropReason> {
    if !flow.has(Flow::MASQUERADE_ON_EXIT) {
        return Ok(());
    }
    let mut route = Route::zeroed();
    let reach = route.find(frame, packet, &flow.rewritten, Route::ANY_LENGTH);
    if reach == Reach::NotForwarded || !has_flag(route.interface, Interface::UPLINK) {
        return Ok(());
    }
    let exit = route.interface;
    // Only the stack can fragment. Routers may do that to IPv4 alone, and TCP asks them not to.
    let may_need_fragments =
        !packet.is_ipv6() && packet.key.protocol != protocol::TCP && exit != frame.interface();
    if may_need_fragments && !has_even_mtu(frame, packet, flow, &mut route) {
        return Ok(());
    }
    flow.flags = flow.flags & !Flow::MASQUERADE_ON_EXIT | Flow::DIRECT;
    flow.partner_side = side::IN;
    nat::masquerade(packet, exit, flow)
}

/// Whether the ways to the backend and back to the client take packets of the same size.
#[inline(never)]
fn has_even_mtu(frame: impl Frame, packet: &Packet, flow: &Flow, route: &mut Route) -> bool {
    let mut back = Tuple::zeroed();
    reverse(&packet.key.tuple, &mut back);
    let mut mtu = |tuple| {
        *route = Route::zeroed();
        route.find(frame, packet, tuple, u16::MAX);
        route.mtu()
    };
    mtu(&flow.rewritten) == mtu(&back)
}

/// Whether packets of a flow with these flags need [`address_to_node`].
#[inline(always)]
pub fn returns_by_node(flags: u16) -> bool {
    !flags & (Flow::REPLY | Flow::REPLY_BY_NODE) == 0
}

/// Makes a bridge hand the frame to the node, which routed the request. If netfilter saw only one
/// direction, it would call the connection invalid.
#[inline(never)]
pub fn address_to_node(skb: Skb) -> Result<(), DropReason> {
    if skb.is_for_device() {
        return Ok(());
    }
    let Some(veth) = INTERFACES.entry(&skb.interface()) else { return Ok(()) };
    skb.accept_as_own();
    skb.store::<[u16; 3]>(0, &veth.read(|veth| bytemuck::cast(veth.mac)))
}

#[inline(always)]
pub fn has_flag(interface: InterfaceIndex, flag: u16) -> bool {
    INTERFACES.entry(&interface).is_some_and(|entry| entry.read(|found| found.flags & flag != 0))
}

/// Forwards the packet, or leaves it untouched for tc, which can do what XDP cannot.
#[inline(always)]
pub fn in_xdp(frame: Xdp, packet: &mut Packet, flow: &Flow) -> Result<Verdict, DropReason> {
    let action = aim_frame(frame, packet, flow);
    if action == XDP_PASS {
        return Ok(Verdict::Pass);
    }
    nat::rewrite(frame, packet, &flow.rewritten)?;
    decrement_ttl(frame, packet.is_ipv6(), packet.network.into(), packet.ttl)?;
    count(Event::ForwardedXdp);
    Ok(Verdict::Sent(action as i32))
}

#[inline(always)]
pub fn in_tc(skb: Skb, packet: &mut Packet, flow: &Flow) -> Result<Verdict, DropReason> {
    if packet.ttl <= 1 {
        return Err(DropReason::TtlExceeded);
    }
    aim_skb(skb, packet, flow)?;
    nat::rewrite(skb, packet, &flow.rewritten)?;
    decrement_ttl(skb, packet.is_ipv6(), packet.network.into(), packet.ttl)?;
    ensure_ethernet(skb, packet)?;
    count(Event::ForwardedTc);
    Ok(Verdict::Sent(TC_ACT_REDIRECT))
}

/// Addresses the frame to its next hop, and returns the action that sends it there.
#[inline(never)]
fn aim_frame(frame: Xdp, packet: &mut Packet, flow: &Flow) -> u32 {
    let mut route = Route::zeroed();
    if packet.ttl <= 1 || route.find(frame, packet, &flow.rewritten, packet.length as u16) != Reach::Resolved
    {
        return XDP_PASS;
    }
    let same_device = route.interface == frame.interface();
    if !(same_device || has_flag(route.interface, Interface::XDP_TRANSMIT))
        || frame.store(0, &route.macs()).is_err()
    {
        return XDP_PASS;
    }
    (packet.exit, packet.macs) = (route.interface, route.macs());
    if same_device { XDP_TX } else { frame.redirect(route.interface) }
}

/// Tells the kernel where the packet goes once the program has returned.
#[inline(never)]
pub fn aim_skb(skb: Skb, packet: &mut Packet, flow: &Flow) -> Result<(), DropReason> {
    let length = match skb.segment_size() {
        0 => packet.length,
        UNEVEN_SEGMENTS => Route::ANY_LENGTH.into(),
        segment => u32::from(packet.payload - packet.network) + segment,
    };
    let mut route = Route::zeroed();
    match route.find(skb, packet, &flow.rewritten, length as u16) {
        Reach::Resolved => route.redirect(skb),
        Reach::Unresolved => {
            skb.forget_route();
            route.redirect(skb);
        }
        Reach::NotForwarded => return Err(DropReason::NoRoute),
        Reach::TooBig => {
            packet.mtu = route.mtu();
            return Err(DropReason::TooBig);
        }
    }
    Ok(())
}

/// A redirect needs an Ethernet header, whatever the device. Afterwards the packet's offsets are void.
#[inline(never)]
pub fn ensure_ethernet(skb: Skb, packet: &Packet) -> Result<(), DropReason> {
    if packet.has_ethernet() {
        return Ok(());
    }
    skb.prepend(ethernet::LENGTH)?;
    skb.store(ethernet::TYPE_OFFSET, &Be16::new(skb.ether_type()))
}

#[inline(always)]
pub fn decrement_ttl(frame: impl Frame, is_ipv6: bool, header: u32, ttl: u8) -> Result<(), DropReason> {
    if is_ipv6 {
        frame.adjust_device_checksum(Sum::word(u16::from_ne_bytes([0, 1]).into()).negated());
        return frame.store(header + offset_of!(Ipv6, hop_limit) as u32, &(ttl - 1));
    }
    let checksum = header + offset_of!(Ipv4, checksum) as u32;
    let change = Sum::word(u16::from_ne_bytes([1, 0]).into()).negated();
    frame.store(checksum, &change.applied_to(frame.load(checksum)?))?;
    frame.store(header + offset_of!(Ipv4, ttl) as u32, &(ttl - 1))
}
