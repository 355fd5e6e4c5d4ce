//! Direct flows: from one uplink to another, past the node's stack.

use core::mem::offset_of;

use aya_ebpf::bindings::TC_ACT_REDIRECT;
use bytemuck::Zeroable;
use tidegate_common::routing::{UNTRACKED_MAC, hazard};
use tidegate_common::{DropReason, Event, Family, Flow, Interface, InterfaceIndex, Tuple, protocol, side};

use crate::action::Action;
use crate::checksum::Sum;
use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::maps::{INTERFACES, Table, count, hazards};
use crate::kernel::stack::{Reach, Route};
use crate::packet::{Packet, Part};
use crate::route_cache::Hop;
use crate::upper::leave::{self, Exit};
use crate::wire::{Be16, Ipv4, Macs, ethernet};
use crate::{nat, route, route_cache};

/// The segment size of an SCTP batch, whose segments each have their own.
const UNEVEN_SEGMENTS: u32 = 0xffff;

/// Makes a new flow direct if it gets SNAT and its backend lies behind an uplink.
#[inline(always)]
pub fn choose_path(frame: impl Frame, packet: &Packet, flow: &mut Flow) -> Result<(), DropReason> {
    if flow.has(Flow::SNAT_ON_EXIT) { try_direct(frame, packet, flow) } else { Ok(()) }
}

#[inline(never)]
fn try_direct(frame: impl Frame, packet: &Packet, flow: &mut Flow) -> Result<(), DropReason> {
    let exit = route_cache::direct_exit(packet, flow, |flow| match direct_exit(frame, packet, flow) {
        InterfaceIndex::NONE => Ok(InterfaceIndex::NONE),
        exit => nat::snat(frame, packet, exit, flow).map(|()| exit),
    })?;
    if exit != InterfaceIndex::NONE {
        flow.flags = flow.flags & !Flow::SNAT_ON_EXIT | Flow::DIRECT;
        flow.partner_side = side::IN;
    }
    Ok(())
}

#[inline(never)]
fn direct_exit(frame: impl Frame, packet: &Packet, flow: &mut Flow) -> InterfaceIndex {
    let (mut route, backend) = (Route::zeroed(), &flow.rewritten.destination);
    let reach = route.find(frame, packet, &flow.rewritten, Route::ANY_LENGTH);
    let exit = route.interface;
    if !reach.has_exit() || !route::leaves_node(exit, backend) {
        return InterfaceIndex::NONE;
    }
    // The exit's hook would see it encrypted, too late for SNAT.
    if route::is_encrypted(packet, flow) {
        return exit;
    }
    // Only netfilter knows the fwmark that the packet would be routed by.
    let may_be_marked = hazards() & hazard::fwmark(packet.family) != 0;
    // Only the stack can fragment. Routers may do that to IPv4 alone, and TCP asks them not to.
    let may_need_fragments =
        !packet.is_ipv6() && packet.key.protocol != protocol::TCP && exit != packet.device;
    if may_be_marked || may_need_fragments && !replies_fit(frame, packet, flow, &mut route) {
        return InterfaceIndex::NONE;
    }
    exit
}

/// Whether the way back to the client takes any packet that the way to the backend does. Marks the flow if it takes
/// more. A reply could not be handed to the stack, whose reverse path filter would not expect it on `lo`.
#[inline(never)]
fn replies_fit(frame: impl Frame, packet: &Packet, flow: &mut Flow, route: &mut Route) -> bool {
    let mut back = Tuple::zeroed();
    packet.key.tuple.reverse_into(&mut back);
    let mut mtu = |tuple| {
        route.find(frame, packet, tuple, u16::MAX);
        route.mtu()
    };
    let (onward, back) = (mtu(&flow.rewritten), mtu(&back));
    if onward < back {
        flow.marks |= Flow::NARROWS;
    }
    onward <= back
}

#[inline(always)]
fn may_need_cutting(flow: &Flow) -> bool {
    flow.marks & Flow::NARROWS != 0 && !flow.has(Flow::REPLY)
}

/// The stack gets all of a datagram's fragments or none, since netfilter waits for them all.
#[inline(always)]
fn is_cut_by_stack(packet: &Packet, flow: &Flow) -> bool {
    may_need_cutting(flow) && packet.part != Part::Whole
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

/// Forwards the packet, or leaves it untouched for tc, which can do what XDP cannot.
#[inline(always)]
pub fn in_xdp(frame: Xdp, packet: &mut Packet, flow: &Flow) -> Result<Action, DropReason> {
    let Some(exit) = aim_frame(frame, packet, flow) else { return Ok(Action::Pass) };
    nat::rewrite(frame, packet, &flow.rewritten, true)?;
    count(Event::ForwardedXdp);
    Ok(Action::Redirect(exit as i32))
}

#[inline(always)]
pub fn in_tc(skb: Skb, packet: &mut Packet, flow: &Flow) -> Result<Action, DropReason> {
    if packet.ttl <= 1 {
        return Err(DropReason::TtlExceeded);
    }
    let way = match if is_cut_by_stack(packet, flow) { Ok(Way::ByStack) } else { aim_skb(skb, packet, flow) }
    {
        Err(DropReason::TooBig) if may_need_cutting(flow) => {
            allow_fragments(skb, packet, false).map(|()| Way::ByStack)
        }
        way => way,
    }?;
    nat::rewrite(skb, packet, &flow.rewritten, way == Way::Aimed)?;
    ensure_ethernet(skb, packet)?;
    if way == Way::ByStack {
        hand_to_stack(skb)?;
        count(Event::Translated);
    } else {
        count(Event::ForwardedTc);
    }
    Ok(Action::Redirect(TC_ACT_REDIRECT))
}

/// Addresses the frame to its next hop, unless XDP cannot send it there.
#[inline(never)]
fn aim_frame(frame: Xdp, packet: &Packet, flow: &Flow) -> Option<Exit> {
    (packet.ttl > 1 && !is_cut_by_stack(packet, flow)).then_some(())?;
    aim_by_cache(frame, packet, flow).or_else(|| aim_by_route(frame, packet, flow))
}

#[inline(always)]
pub fn aim_by_cache(frame: impl Frame, packet: &Packet, flow: &Flow) -> Option<Exit> {
    let hop = route_cache::hop(packet, flow)?;
    let exit = leave::known(Xdp::at(frame.context().cast()), &hop, packet.length)?;
    frame.store(0, &hop.macs).ok().map(|()| exit)
}

#[inline(never)]
pub fn aim_by_route(frame: Xdp, packet: &Packet, flow: &Flow) -> Option<Exit> {
    let mut hop = Hop { exit: InterfaceIndex::NONE, macs: [0; 3] };
    find_hop(frame, packet, flow, &mut hop)?;
    let exit = leave::find(frame, &hop, packet.length)?;
    route_cache::learn(packet, flow, &hop);
    frame.store(0, &hop.macs).ok().map(|()| exit)
}

#[inline(never)]
fn find_hop(frame: Xdp, packet: &Packet, flow: &Flow, hop: &mut Hop) -> Option<()> {
    (!route::is_encrypted(packet, flow)).then_some(())?;
    let mut route = Route::zeroed();
    let reach = route::find_onward(frame, packet, flow, packet.length as u16, &mut route);
    hop.exit = route.interface;
    if reach.has_exit() && route::has_flag(hop.exit, Interface::NO_ETHERNET) {
        let next_hop = route.next_hop();
        hop.macs[0] = next_hop.words()[3];
        return (next_hop.family() == Family::V4).then_some(());
    }
    hop.macs = bytemuck::cast(route.macs());
    (reach == Reach::Resolved && !route::is_neighbours_turn(packet.now, &route)).then_some(())
}

/// How a packet leaves a tc hook.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    /// The kernel has been told where it goes once the program has returned.
    Aimed,
    /// It needs [`hand_to_stack`], once it is rewritten.
    ByStack,
}

#[inline(always)]
pub fn aim_skb(skb: Skb, packet: &mut Packet, flow: &Flow) -> Result<Way, DropReason> {
    if needs_stack(skb, packet, flow) {
        return Ok(Way::ByStack);
    }
    match aim(skb, packet, flow) {
        Reach::Resolved | Reach::Unresolved => Ok(Way::Aimed),
        Reach::Encapsulated => Ok(Way::ByStack),
        Reach::NotForwarded => Err(DropReason::NoRoute),
        Reach::TooBig => Err(DropReason::TooBig),
    }
}

/// Whether the stack would do more with the packet than a route lookup shows. A backend on the node itself
/// needs none of that.
#[inline(never)]
fn needs_stack(skb: Skb, packet: &Packet, flow: &Flow) -> bool {
    let by_fwmark = if skb.fwmark() == 0 { 0 } else { hazard::fwmark(packet.family) };
    if hazards() & by_fwmark == 0 && !route::is_encrypted(packet, flow) {
        return false;
    }
    let mut route = Route::zeroed();
    route::find(skb, packet, flow, Route::ANY_LENGTH, &mut route).has_exit()
        && route::leaves_node(route.interface, &flow.rewritten.destination)
}

#[inline(never)]
fn aim(skb: Skb, packet: &mut Packet, flow: &Flow) -> Reach {
    let mut route = Route::zeroed();
    let reach = find(skb, packet, flow, &mut route);
    if reach.has_exit() {
        redirect(skb, &route, reach);
    }
    reach
}

#[inline(always)]
pub fn longest_segment(skb: impl Frame, packet: &Packet) -> u32 {
    match skb.segment_size() {
        0 => packet.length,
        UNEVEN_SEGMENTS => Route::ANY_LENGTH.into(),
        segment => u32::from(packet.payload - packet.network) + segment,
    }
}

/// Notes the MTU if the packet, or each of its segments, is too big.
#[inline(always)]
fn find(skb: Skb, packet: &mut Packet, flow: &Flow, route: &mut Route) -> Reach {
    let reach = route::find_onward(skb, packet, flow, longest_segment(skb, packet) as u16, route);
    if reach == Reach::TooBig {
        packet.mtu = route.mtu();
    }
    reach
}

#[inline(always)]
pub fn redirect(skb: Skb, route: &Route, reach: Reach) {
    // IPIP and its like take the far end from the packet's route, which a named next hop would not give it.
    if route::has_flag(route.interface, Interface::NO_ETHERNET) {
        return skb.route_by(route.interface);
    }
    if reach == Reach::Unresolved {
        skb.forget_route();
    }
    route.redirect(skb);
}

/// Sends a reply that is leaving by another device to the one that its request came in by, if that has a route
/// to the client. The reply stays as it is, for that device's hook to translate.
#[inline(never)]
pub fn return_by_arrival(skb: Skb, packet: &mut Packet, flow: &Flow) -> Result<bool, DropReason> {
    let mut route = Route::zeroed();
    let reach = find(skb, packet, flow, &mut route);
    let turns = reach.has_exit() && route.interface == flow.arrival();
    if turns {
        redirect(skb, &route, reach);
    }
    if reach == Reach::TooBig { Err(DropReason::TooBig) } else { Ok(turns) }
}

/// Lets the stack fragment an IPv4 packet, if its sender allows that or is `overruled`.
#[inline(always)]
pub fn allow_fragments(skb: Skb, packet: &Packet, overruled: bool) -> Result<(), DropReason> {
    let [field, checksum] = [offset_of!(Ipv4, fragment), offset_of!(Ipv4, checksum)]
        .map(|it| u32::from(packet.network) + it as u32);
    let flags: u16 = skb.load(field)?;
    let forbidding = flags & Ipv4::DONT_FRAGMENT.to_be();
    if forbidding != 0 && !overruled {
        return Err(DropReason::TooBig);
    }
    skb.store(checksum, &Sum::word(forbidding.into()).negated().applied_to(skb.load(checksum)?))?;
    skb.store(field, &(flags ^ forbidding))
}

/// Has the stack forward the frame as one that came in on `lo`.
#[inline(never)]
pub fn hand_to_stack(skb: Skb) -> Result<(), DropReason> {
    skb.store(0, &Macs { destination: [0; 3], source: bytemuck::cast(UNTRACKED_MAC) })?;
    skb.arrive_on(InterfaceIndex::LOOPBACK);
    Ok(())
}

/// A redirect needs an Ethernet header, whatever the device. Afterwards the packet's offsets are invalid.
#[inline(never)]
pub fn ensure_ethernet(skb: Skb, packet: &Packet) -> Result<(), DropReason> {
    if packet.has_ethernet() {
        return Ok(());
    }
    skb.prepend(ethernet::LENGTH)?;
    skb.store(ethernet::TYPE_OFFSET, &Be16::new(skb.ether_type()))
}
