//! Where a translated packet goes. A hook sends it there itself only if the stack would do no more than that.

use bytemuck::Zeroable;
use tidegate_common::routing::{NextHop, hazard};
use tidegate_common::{Address, Flow, Interface, InterfaceIndex, Network, Port, Settings, Tuple};

use crate::kernel::frame::Frame;
use crate::kernel::is_set;
use crate::kernel::maps::{
    BRIDGED_PODS, ENCRYPTED, INTERFACES, NEXT_HOPS, SOURCE_ADDRESSES, Table, hazards, longest_match,
};
use crate::kernel::stack::{Reach, Route};
use crate::packet::Packet;
use crate::service;

/// The kernel waits five seconds for a sign of life before it probes a neighbour.
const NEIGHBOUR_SECONDS: u32 = 2;

#[inline(always)]
pub fn flags_of(interface: InterfaceIndex) -> u16 {
    INTERFACES.entry(&interface).map_or(0, |entry| entry.read(|found| found.flags))
}

#[inline(always)]
pub fn has_flag(interface: InterfaceIndex, flag: u16) -> bool {
    flags_of(interface) & flag != 0
}

/// The route of the flow's rewritten packet, if that is `length` bytes long.
#[inline(always)]
pub fn find(frame: impl Frame, packet: &Packet, flow: &Flow, length: u16, route: &mut Route) -> Reach {
    let reach = route.find(frame, packet, &flow.rewritten, length);
    // A backend may have the address and port of a frontend, as a hostNetwork pod on an external IP has.
    if route.is_for_one_port(reach) {
        return route.find_for_any_port(frame, packet, &flow.rewritten, length);
    }
    reach
}

/// The same, by the way that its request came if the packet is a reply.
#[inline(always)]
pub fn find_onward(frame: impl Frame, packet: &Packet, flow: &Flow, length: u16, route: &mut Route) -> Reach {
    let reach = find(frame, packet, flow, length, route);
    if !is_off_return_path(flow, route.interface)
        || reach == Reach::Encapsulated
        || !may_return_by_arrival(flow, route, reach)
    {
        return reach;
    }
    match route.find_by(frame, packet, &flow.rewritten, length, flow.arrival()) {
        Reach::NotForwarded => find(frame, packet, flow, length, route),
        by_arrival => by_arrival,
    }
}

/// Whether this is a Service's reply, and `exit` not the device that its request came in by.
#[inline(always)]
pub fn is_off_return_path(flow: &Flow, exit: InterfaceIndex) -> bool {
    flow.has(Flow::REPLY) && flow.arrival() != InterfaceIndex::NONE && flow.arrival() != exit
}

/// Another node may send its pods' packets bare, though the way back to them is a tunnel that only nodes know.
#[inline(always)]
fn may_return_by_arrival(flow: &Flow, route: &Route, reach: Reach) -> bool {
    let is_by_tunnel = reach.has_exit() && has_flag(route.interface, Interface::TUNNEL);
    !is_by_tunnel && !service::is_in_pod_range(&flow.rewritten.destination)
}

/// Whether a packet that leaves by `exit` meets no pod's hook after it.
#[inline(always)]
pub fn leaves_node(exit: InterfaceIndex, destination: &Address) -> bool {
    let flags = flags_of(exit);
    flags & Interface::UPLINK != 0 && !is_bridged_pod(flags, destination)
}

#[inline(always)]
pub fn is_bridged_pod(exit_flags: u16, destination: &Address) -> bool {
    exit_flags & Interface::BRIDGE != 0 && BRIDGED_PODS.contains(destination)
}

/// Whether an IPsec policy may cover the flow's rewritten packet.
#[inline(always)]
pub fn is_encrypted(packet: &Packet, flow: &Flow) -> bool {
    let tuple = &flow.rewritten;
    has_ipsec() && is_covered(packet, &tuple.source, &tuple.destination, tuple.destination_port)
}

/// Whether one may cover a reply to the packet.
#[inline(always)]
pub fn is_reply_encrypted(packet: &Packet) -> bool {
    let tuple = &packet.key.tuple;
    has_ipsec() && is_covered(packet, &tuple.destination, &tuple.source, tuple.source_port)
}

#[inline(always)]
pub fn has_ipsec() -> bool {
    !is_set(Settings::WITHOUT_IPSEC) && hazards() & hazard::IPSEC != 0
}

#[inline(never)]
fn is_covered(packet: &Packet, source: &Address, destination: &Address, port: Port) -> bool {
    longest_match(&ENCRYPTED, Network::of(destination))
        .is_some_and(|covered| covered.has(packet.key.protocol, port.number, source))
}

/// The address that netfilter's masquerade would pick, on a device in several subnets: in IPv4 by the next
/// hop, and in IPv6 by the destination.
#[inline(never)]
pub fn choose_source(frame: impl Frame, packet: &Packet, exit: InterfaceIndex, tuple: &mut Tuple) {
    let mut route = Route::zeroed();
    let has_next_hop =
        !packet.is_ipv6() && route.find_by(frame, packet, tuple, Route::ANY_LENGTH, exit).has_exit();
    let next_hop = if has_next_hop { route.next_hop() } else { tuple.destination };
    if let Some(source) = longest_match(&SOURCE_ADDRESSES, NextHop::new(exit, next_hop))
        && source.family() == packet.family
    {
        tuple.source = *source;
    }
}

/// The kernel checks a neighbour only when it sends to it, so XDP leaves it a packet now and then.
#[inline(never)]
pub fn is_neighbours_turn(now: u32, route: &Route) -> bool {
    let key = NextHop::new(route.interface, route.next_hop());
    match NEXT_HOPS.entry(&key) {
        Some(last) if last.read(|&second| second + NEIGHBOUR_SECONDS > now) => return false,
        Some(last) => last.change(|second| *second = now),
        None => drop(NEXT_HOPS.put_recent(&key, &now)),
    }
    !is_set(Settings::FIXED_NEIGHBOURS)
}

/// Whether the device's MAC address stands at `offset`. A hook also sees frames that are flooded or bridged, and
/// those of a macvlan on its device.
#[inline(never)]
pub fn has_own_mac(frame: impl Frame, device: InterfaceIndex, offset: usize) -> bool {
    let interface = INTERFACES.entry(&device);
    interface.is_some_and(|entry| has_mac(frame, offset, entry.read(|it| bytemuck::cast(it.mac))))
}

#[inline(always)]
pub fn has_mac(frame: impl Frame, offset: usize, mac: [u16; 3]) -> bool {
    frame.load(offset as u32).is_ok_and(|found| is_same_mac(found, mac))
}

#[inline(always)]
pub fn is_same_mac(one: [u16; 3], other: [u16; 3]) -> bool {
    (one[0] ^ other[0]) | (one[1] ^ other[1]) | (one[2] ^ other[2]) == 0
}

/// Whether XDP has taken the packet out of a tunnel. It must not start a connection there: the host firewall, which
/// may limit a tunnel's peers, has not seen it.
#[inline(always)]
pub fn is_decapsulated(frame: impl Frame, packet: &Packet) -> bool {
    packet.device != frame.interface() && has_flag(packet.device, Interface::TUNNEL)
}
