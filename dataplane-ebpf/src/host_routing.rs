//! Host routing: connections between pods that the hooks forward themselves, past the node's stack.
//!
//! The first packet decides, and the flow at each pod's veth keeps the answer. netfilter would call one direction of a
//! connection invalid, or its second half.

use core::mem::offset_of;

use aya_ebpf::bindings::__sk_buff;
use bytemuck::{Zeroable, cast};
use tidegate_common::host_routing::{PACKETS, RoutedPod};
use tidegate_common::routing::hazard;
use tidegate_common::{Address, DropReason, Flow, Interface, InterfaceIndex, Settings, protocol, side};

use crate::checksum::Sum;
use crate::kernel::frame::{Frame, Skb};
use crate::kernel::maps::{ROUTED_PODS, Table, count_slot, hazards};
use crate::kernel::stack::{Reach, Route};
use crate::kernel::{argument_mut, global, is_set};
use crate::packet::{Kind, Packet, Part};
use crate::route_cache::{self, Hop};
use crate::wire::{Ipv4, Ipv6, Macs};
use crate::{conntrack, forward, older, route, service};

/// The fwmark by which `to_pod` knows a host-routed packet. No pod can forge it.
pub const BROUGHT: u32 = u32::from_be_bytes(*b"tidr");

/// If not, the verifier removes all of this.
#[inline(always)]
pub fn is_loaded() -> bool {
    is_set(Settings::HOST_ROUTING)
}

/// To a flow with these marks.
#[inline(always)]
pub fn applies(marks: u16) -> bool {
    is_loaded() && marks & Flow::HOST_ROUTED != 0
}

#[inline(always)]
pub fn has_brought(skb: Skb) -> bool {
    is_loaded() && skb.fwmark() == BROUGHT
}

#[inline(always)]
pub fn count() {
    count_slot(PACKETS);
}

/// The kernel hands a freed element to another key at once, so the copy counts only if the key still leads to it.
#[inline(never)]
pub fn find_pod(skb: Skb, address: &Address, pod: &mut RoutedPod) -> bool {
    let address = *address;
    let Some(entry) = ROUTED_PODS.entry(&address) else { return false };
    entry.read(|found| *pod = *found);
    ROUTED_PODS.entry(&address).is_some_and(|again| again.read(|it| it.veth == pod.veth))
        // While no agent runs, the address may have gone to a new pod.
        && skb.mtu_of(pod.veth).is_some()
}

/// Marks a pod's new flow if it may skip the stack.
#[inline(always)]
pub fn consider(skb: Skb, packet: &mut Packet, flow: &mut Flow) {
    if is_loaded() {
        consider_flow(skb.context().cast(), packet, flow);
    }
}

global! {
    pub fn consider_flow(context: *mut __sk_buff, packet: *mut Packet, flow: *mut Flow) -> i32 {
        if let (true, Some(packet), Some(flow)) = (is_loaded(), argument_mut(packet), argument_mut(flow))
            && takes_from_pod(Skb::at(context), packet, flow)
        {
            flow.marks |= Flow::HOST_ROUTED;
        }
        0
    }
}

#[inline(always)]
fn takes_from_pod(skb: Skb, packet: &mut Packet, flow: &Flow) -> bool {
    let (mut client, mut server) = (RoutedPod::zeroed(), RoutedPod::zeroed());
    if flow.has(Flow::SNAT_ON_EXIT | Flow::OLDER)
        || skb.has_vlan_tag()
        || !find_pod(skb, &flow.rewritten.source, &mut client)
        || client.is_open == 0
        || client.veth != packet.pod
        || !starts_between_pods(packet, flow)
    {
        return false;
    }
    // On a bridge, the frame may be for a pod that routes for others.
    let is_for = |mac| route::has_mac(skb, offset_of!(Macs, destination), mac);
    if find_pod(skb, &flow.rewritten.destination, &mut server) {
        let is_bridged = || server.gateway == client.gateway && is_for(server.mac());
        return server.is_open != 0
            && (is_for(client.gateway_mac()) || is_bridged())
            && is_routed_to(skb, packet, flow, &server);
    }
    is_for(client.gateway_mac()) && way_out(skb, packet, flow) != InterfaceIndex::NONE
}

/// Outside the pod range the CNI masquerades, and Docker's containers have firewalls of their own.
#[inline(never)]
fn starts_between_pods(packet: &Packet, flow: &Flow) -> bool {
    packet.is_tcp_or_udp()
        && packet.can_start_connection()
        && hazards() & hazard::fwmark(packet.family) == 0
        && service::is_in_pod_range(&flow.rewritten.source)
        && service::is_in_pod_range(&flow.rewritten.destination)
}

/// Whether a packet for a local pod belongs to a host-routed flow, or may start one. `flow` is scratch space.
#[inline(always)]
pub fn takes_from_uplink(
    skb: Skb,
    packet: &mut Packet,
    flow: &mut Flow,
    pod: &RoutedPod,
    is_for_node: bool,
) -> bool {
    if packet.kind == Kind::Opening {
        conntrack::prefetch(&packet.key.tuple, packet.key.protocol);
    }
    // Only the stack checks that a packet was encrypted if it had to be.
    if packet.kind == Kind::Loose
        || route::is_reply_encrypted(packet)
        || conntrack::has_flow(packet)
        || is_from_here(packet)
    {
        return false;
    }
    packet.key.side = side::OUT;
    if let Some(marks) = conntrack::marks_of(packet) {
        return applies(marks);
    }
    flow.rewritten = packet.key.tuple;
    let is_netfilters = |packet: &Packet| older::may_be_datagram(packet) && older::is_listed(packet);
    let may_start = is_for_node
        && pod.is_open != 0
        && starts_between_pods(packet, flow)
        && !is_netfilters(packet)
        && !service::is_frontend(packet)
        && is_routed_to(skb, packet, flow, pod);
    // As a strict reverse path filter would ask.
    packet.key.tuple.reverse_into(&mut flow.rewritten);
    may_start && way_out(skb, packet, flow) == packet.device
}

/// Whether it has a local pod's source. At an uplink, that is for the reverse path filter to judge.
#[inline(always)]
pub fn is_from_here(packet: &Packet) -> bool {
    ROUTED_PODS.contains(&{ packet.key.tuple.source })
}

/// Whether the node's routes and neighbours agree that `flow.rewritten` goes to this pod.
#[inline(never)]
fn is_routed_to(skb: Skb, packet: &mut Packet, flow: &Flow, pod: &RoutedPod) -> bool {
    if route_cache::host_routed_hop(packet, &flow.rewritten, pod.veth, 0).is_some() {
        return true;
    }
    let mut route = Route::zeroed();
    let agrees = match look_up(skb, packet, flow, Route::ANY_LENGTH.into(), &mut route) {
        Reach::Resolved => route::is_same_mac(route.macs().destination, pod.mac()),
        other => other == Reach::Unresolved,
    };
    if agrees && route.interface == pod.gateway {
        route_cache::learn_host_routed(
            packet,
            &flow.rewritten,
            pod.veth,
            &Hop { exit: pod.veth, macs: pod.macs },
            0,
        );
    }
    agrees && route.interface == pod.gateway
}

#[inline(never)]
fn look_up(skb: Skb, packet: &mut Packet, flow: &Flow, length: u32, route: &mut Route) -> Reach {
    let device = packet.device;
    // Routing rules see a bridge, and not its port.
    packet.device =
        ROUTED_PODS.entry(&{ flow.rewritten.source }).map_or(device, |pod| pod.read(|it| it.gateway));
    let reach = route.find(skb, packet, &flow.rewritten, length.min(u16::MAX.into()) as u16);
    packet.device = device;
    reach
}

/// Whether a datagram that leaves an uplink needs a flow there. netfilter has translated it, since no pod's hook saw it
/// so, and its reply must not pass for a new connection.
#[inline(always)]
pub fn must_keep_out(skb: Skb, packet: &Packet) -> bool {
    #[inline(never)]
    fn is_between_pods(packet: &Packet) -> bool {
        let tuple = &packet.key.tuple;
        ROUTED_PODS.contains(&tuple.source) && service::is_in_pod_range(&tuple.destination)
    }
    is_loaded() && packet.key.protocol == protocol::UDP && !skb.is_from_node() && is_between_pods(packet)
}

/// The uplink or tunnel by which a local pod's `flow.rewritten` leaves, if a hook can send it there.
#[inline(never)]
fn way_out(skb: Skb, packet: &mut Packet, flow: &Flow) -> InterfaceIndex {
    if let Some(hop) = route_cache::host_routed_hop(packet, &flow.rewritten, InterfaceIndex::NONE, 0) {
        return hop.exit;
    }
    let mut route = Route::zeroed();
    let reach = find_route(skb, packet, flow, Route::ANY_LENGTH.into(), &mut route);
    if reach.has_exit() { route.interface } else { InterfaceIndex::NONE }
}

/// Only a route that the stack would do no more than follow. It is cached if the fast path can use it.
#[inline(never)]
fn find_route(skb: Skb, packet: &mut Packet, flow: &Flow, length: u32, route: &mut Route) -> Reach {
    let (tuple, reach) = (&flow.rewritten, look_up(skb, packet, flow, length, route));
    if !reach.has_exit()
        || route::is_encrypted(packet, flow)
        || !route::leaves_node(route.interface, &{ tuple.destination })
    {
        return Reach::NotForwarded;
    }
    if reach == Reach::Resolved && !route::has_flag(route.interface, Interface::NO_ETHERNET) {
        let hop = Hop { exit: route.interface, macs: cast(route.macs()) };
        route_cache::learn_host_routed(packet, tuple, InterfaceIndex::NONE, &hop, length);
    }
    reach
}

/// Sends a pod's packet to another node by way of the kernel's neighbours, which are thus checked whenever a cached
/// route has run out. `None` leaves it as it was. `flow` is scratch space.
#[inline(always)]
pub fn send_out(skb: Skb, packet: &mut Packet, flow: &mut Flow) -> Option<Result<(), DropReason>> {
    let (mut route, length) = (Route::zeroed(), room_for(skb, packet));
    flow.rewritten = packet.key.tuple;
    let reach = find_route(skb, packet, flow, length, &mut route);
    (reach.has_exit() && packet.ttl > 1).then(|| {
        forward::redirect(skb, &route, reach);
        count_hop(skb, packet)
    })
}

/// How the node would take a packet to a local pod.
#[derive(Clone, Copy, PartialEq)]
pub enum Passage {
    Bridged,
    Routed,
}

/// The MTU that the packet needs. netfilter waits for all of a datagram's fragments, so each counts as the largest that
/// could have come.
#[inline(always)]
pub fn room_for(frame: impl Frame, packet: &Packet) -> u32 {
    match packet.part {
        Part::Whole => forward::longest_segment(frame, packet),
        _ => Skb::at(frame.context().cast()).mtu_of(frame.interface()).unwrap_or(u32::MAX),
    }
}

/// `None` if the stack must have it.
#[inline(always)]
pub fn passage(frame: impl Frame, packet: &Packet, pod: &RoutedPod) -> Option<Passage> {
    (room_for(frame, packet) <= pod.mtu).then_some(())?;
    if pod.gateway != pod.veth
        && packet.has_ethernet()
        && route::has_mac(frame, offset_of!(Macs, destination), pod.mac())
    {
        return Some(Passage::Bridged);
    }
    (packet.ttl > 1).then_some(Passage::Routed)
}

#[inline(always)]
pub fn address_to(
    frame: impl Frame,
    packet: &Packet,
    pod: &RoutedPod,
    passage: Passage,
) -> Result<(), DropReason> {
    if passage == Passage::Bridged { Ok(()) } else { readdress(frame, packet, &pod.macs) }
}

/// What a router does to a frame.
#[inline(always)]
pub fn readdress(frame: impl Frame, packet: &Packet, macs: &[u32; 3]) -> Result<(), DropReason> {
    count_hop(frame, packet)?;
    frame.store(0, macs)
}

/// Takes one from the TTL.
#[inline(always)]
fn count_hop(frame: impl Frame, packet: &Packet) -> Result<(), DropReason> {
    let less_one = |bytes| Sum::word((!u16::from_ne_bytes(bytes)).into());
    if packet.is_ipv6() {
        frame.adjust_device_checksum(less_one([0, 1]));
        return frame
            .store(u32::from(packet.network) + offset_of!(Ipv6, hop_limit) as u32, &(packet.ttl - 1));
    }
    let offset = u32::from(packet.network) + offset_of!(Ipv4, ttl) as u32;
    let [ttl_and_protocol, checksum]: [u16; 2] = frame.load(offset)?;
    let lowered = ttl_and_protocol.wrapping_sub(u16::from_ne_bytes([1, 0]));
    frame.store(offset, &[lowered, less_one([1, 0]).applied_to(checksum)])
}
