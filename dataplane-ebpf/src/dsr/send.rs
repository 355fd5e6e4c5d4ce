//! The balancing node: sends a client's packets on to their backend, and never sees a reply.

use core::mem::offset_of;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::bindings::xdp_md;
use bytemuck::Zeroable;
use tidegate_common::dsr::tag;
use tidegate_common::{DropReason, Event, Flow, Interface, InterfaceIndex};

use super::choices::{Chosen, choose, recall};
use super::wrapping;
use crate::kernel::dsr::own_address;
use crate::kernel::frame::{Frame, Head, Skb, Xdp};
use crate::kernel::maps::{count, count_drop};
use crate::kernel::stack::{Reach, Route};
use crate::kernel::{argument, global};
use crate::packet::{Packet, Part};
use crate::parse::head::restate;
use crate::wire::{Be16, Ipv4, Macs};
use crate::{conntrack, forward, nat, route};

/// The fwmark of a packet that has been queued behind its announcement.
const ANNOUNCED: u32 = u32::from_be_bytes(*b"tidd");
/// And behind a probe.
const PROBED: u32 = ANNOUNCED - 1;

/// Routes are looked up as for a wrapped packet, so that all of a backend's clients share one.
#[inline(always)]
fn start(packet: &Packet, flow: &mut Flow) {
    (flow.flags, flow.marks, flow.rewritten.source_port) = (0, 0, packet.key.tuple.source_port);
    if let Some(own) = own_address(packet.is_ipv6()) {
        flow.rewritten.source = *own;
    }
}

/// Returns the XDP action, or `None` if the packet gets no direct return. What XDP cannot do, tc does.
#[inline(always)]
pub fn in_xdp<const HEAD: u32>(head: Head<Xdp, HEAD>, packet: &mut Packet, flow: &mut Flow) -> Option<u32> {
    start(packet, flow);
    let Ok(chosen) = choose(head.frame(), packet, flow) else { return Some(XDP_PASS) };
    Some(send_frame::<HEAD, true>(head, packet, flow, chosen?).unwrap_or(XDP_PASS))
}

/// The same for the flow cache, if the backend and its route are known.
#[inline(always)]
pub fn known_in_xdp<const HEAD: u32>(
    head: Head<Xdp, HEAD>,
    packet: &mut Packet,
    flow: &mut Flow,
) -> Option<u32> {
    start(packet, flow);
    let chosen = recall(packet, flow)?;
    send_frame::<HEAD, false>(head, packet, flow, chosen)
}

/// `None` leaves the frame as it was.
#[inline(always)]
fn send_frame<const HEAD: u32, const MAY_LOOK_UP: bool>(
    head: Head<Xdp, HEAD>,
    packet: &mut Packet,
    flow: &mut Flow,
    chosen: Chosen,
) -> Option<u32> {
    restate::<HEAD>(packet);
    // A cached route stands for the frame's address too, which has been found to be this device's.
    let [first, second, third] = head.load::<[u16; 3]>(offset_of!(Macs, destination) as u32).ok()?;
    flow.epoch = u32::from(first ^ second) << 16 | u32::from(third);
    let overhead = if chosen.needs_wrapping(packet) { wrapping::overhead(packet) } else { 0 };
    (packet.ttl > 1).then_some(())?;
    packet.length += overhead;
    let exit = match forward::aim_by_cache(head, packet, flow) {
        Some(exit) => exit as u32,
        None => {
            MAY_LOOK_UP.then(|| aim_anew(head.context().cast(), packet, flow)).filter(|&it| it != XDP_PASS)?
        }
    };
    packet.length -= overhead;
    chosen.note_sent(packet);
    let outcome = match MAY_LOOK_UP {
        true => change_apart::<HEAD>(head.frame(), packet, flow, overhead != 0),
        false => change(head, packet, flow, overhead != 0),
    };
    if let Err(reason) = outcome {
        count_drop(reason);
        return Some(XDP_DROP);
    }
    count(Event::ForwardedXdp);
    Some(exit)
}

#[inline(always)]
fn change<const HEAD: u32>(
    head: Head<Xdp, HEAD>,
    packet: &mut Packet,
    flow: &mut Flow,
    wraps: bool,
) -> Result<(), DropReason> {
    restate::<HEAD>(packet);
    if wraps {
        return wrapping::wrap_frame(head.frame(), packet, &flow.rewritten);
    }
    flow.rewritten.source = packet.key.tuple.source;
    nat::translate(head, packet, &flow.rewritten, true)
}

/// In a frame of its own, since picking a backend needs the stack.
#[inline(never)]
fn change_apart<const HEAD: u32>(
    frame: Xdp,
    packet: &mut Packet,
    flow: &mut Flow,
    wraps: bool,
) -> Result<(), DropReason> {
    change(Head::<_, HEAD>::of(frame).ok_or(DropReason::Malformed)?, packet, flow, wraps)
}

global! {
    /// Returns an [`Exit`](crate::upper::leave::Exit), or `XDP_PASS`.
    pub fn aim_anew(context: *mut xdp_md, packet: *const Packet, flow: *const Flow) -> u32 {
        let frame = Xdp::at(context);
        let both = argument(packet).zip(argument(flow));
        let both = both.filter(|(packet, _)| route::has_own_mac(frame, packet.device, offset_of!(Macs, destination)));
        both.and_then(|(packet, flow)| forward::aim_by_route(frame, packet, flow)).map_or(XDP_PASS, |exit| exit as u32)
    }
}

/// How a packet goes on from tc.
#[derive(Clone, Copy, PartialEq)]
pub enum Sent {
    /// It gets no direct return.
    No,
    Redirected,
    /// Its backend is on this node. `flow` is ready to be opened.
    Here,
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Here,
    Fits,
    /// The packet fits, but not with the wrapping.
    Tight,
    /// ARP would ask from the wrapping's source, which a strict neighbour does not answer on another device.
    Unresolved,
    TooBig,
    Closed,
}

#[inline(always)]
pub fn in_tc(skb: Skb, packet: &mut Packet, flow: &mut Flow) -> Result<Sent, DropReason> {
    conntrack::begin(packet, flow);
    let flags = flow.flags;
    start(packet, flow);
    let Some(chosen) = choose(skb, packet, flow)? else { return Ok(Sent::No) };
    let is_announced = skb.fwmark() == ANNOUNCED;
    let must_tell = !is_announced && chosen.needs_wrapping(packet);
    let way = aim_skb(skb, packet, flow, if must_tell { wrapping::overhead(packet) } else { 0 });
    if matches!(skb.fwmark(), ANNOUNCED | PROBED) {
        skb.set_fwmark(0);
    }
    match way {
        Way::Here => {
            chosen.hand_over(packet, flow);
            (flow.flags, flow.epoch, flow.rewritten.source) =
                (flags, packet.device.id, packet.key.tuple.source);
            return Ok(Sent::Here);
        }
        _ if packet.ttl <= 1 => return Err(DropReason::TtlExceeded),
        Way::TooBig => return Err(DropReason::TooBig),
        Way::Closed => return Err(DropReason::NoRoute),
        Way::Fits | Way::Tight | Way::Unresolved => {}
    }
    if packet.has_leftover {
        conntrack::forget(packet);
    }
    if packet.part == Part::LaterFragment && !is_announced {
        // It must not overtake the first, which has the ports.
        skb.set_fwmark(ANNOUNCED);
        skb.arrive_on(skb.interface());
        return Ok(Sent::Redirected);
    }
    if way == Way::Unresolved {
        flow.rewritten.source = packet.key.tuple.source;
        send_ahead(skb, packet, flow, tag::PROBE, PROBED)?;
    } else if must_tell && (way == Way::Tight || packet.part != Part::Whole || skb.segment_size() != 0) {
        send_ahead(skb, packet, flow, tag::ANNOUNCEMENT, ANNOUNCED)?;
    } else {
        chosen.note_sent(packet);
        count(Event::ForwardedTc);
        if must_tell {
            wrapping::wrap_skb(skb, packet, &flow.rewritten, tag::PACKET)?;
        } else {
            flow.rewritten.source = packet.key.tuple.source;
            nat::rewrite(skb, packet, &flow.rewritten, true)?;
        }
    }
    forward::ensure_ethernet(skb, packet).map(|()| Sent::Redirected)
}

/// Wraps the packet's headers alone. A whole copy comes by again, with that fwmark.
#[inline(never)]
fn send_ahead(skb: Skb, packet: &mut Packet, flow: &Flow, tag: u16, fwmark: u32) -> Result<(), DropReason> {
    skb.set_fwmark(fwmark);
    skb.arrive_again()?;
    skb.set_fwmark(0);
    wrapping::cut_to_headers(skb, packet)?;
    wrapping::wrap_skb(skb, packet, &flow.rewritten, tag)
}

#[inline(never)]
fn aim_skb(skb: Skb, packet: &mut Packet, flow: &Flow, overhead: u32) -> Way {
    let (mut route, length) = (Route::zeroed(), forward::longest_segment(skb, packet));
    let mut reach =
        route::find(skb, packet, flow, (length + overhead).min(u16::MAX.into()) as u16, &mut route);
    let is_tight = reach == Reach::TooBig;
    if is_tight {
        packet.mtu = route.mtu();
        reach = route::find(skb, packet, flow, Route::ANY_LENGTH, &mut route);
    }
    if reach == Reach::Encapsulated {
        return Way::Closed;
    }
    if !reach.has_exit() || !route::leaves_node(route.interface, &flow.rewritten.destination) {
        return Way::Here;
    }
    if is_tight && length > packet.mtu.into() && !fits_in_pieces(skb, packet, route.interface) {
        return Way::TooBig;
    }
    forward::redirect(skb, &route, reach);
    let asks = reach == Reach::Unresolved
        && !packet.is_ipv6()
        && !route::has_flag(route.interface, Interface::NO_ETHERNET);
    if asks && overhead != 0 && skb.fwmark() != PROBED {
        return Way::Unresolved;
    }
    if is_tight { Way::Tight } else { Way::Fits }
}

/// A tunnel fragments its own packet, and the far end puts that together again.
#[inline(always)]
fn fits_in_pieces(skb: Skb, packet: &Packet, exit: InterfaceIndex) -> bool {
    let flags = skb.load::<Be16>(u32::from(packet.network) + offset_of!(Ipv4, fragment) as u32);
    !packet.is_ipv6()
        && flags.is_ok_and(|flags| flags.get() & Ipv4::DONT_FRAGMENT == 0)
        && route::has_flag(exit, Interface::TUNNEL)
}
