//! Host DNAT: Services for clients that pass no hook on their way in: the node's own processes, pods whose veth is
//! not hooked yet, and hosts behind IPsec.
//!
//! Their packets are routed to the Service's address, and meet us at the exit: `lo`, where the agent routes such
//! addresses, or an uplink. There the destination is translated and the packet is turned towards the backend.
//! The hook where it really leaves applies policy, as for any other. That hook sends
//! replies to `lo`, where a backend on the node itself sends them anyway. `lo` undoes the translation, and
//! makes the reply arrive where the node routes requests, so netfilter and the reverse path filter see an ordinary flow.

use aya_ebpf::bindings::TC_ACT_REDIRECT;
use bytemuck::Zeroable;
use tidegate_common::routing::hazard;
use tidegate_common::{DropReason, Event, Flow, Interface, InterfaceIndex, Port, Tuple, protocol, side};

use crate::action::Action;
use crate::forward::Way;
use crate::kernel::frame::{Frame, Skb};
use crate::kernel::maps::{INTERFACES, NODE_ADDRESSES, Table, count, hazards};
use crate::kernel::stack::Route;
use crate::packet::{Packet, is_loopback};
use crate::{conntrack, forward, nat, older, route, service};

const LEAST_IPV6_MTU: u16 = 1280;

/// Makes a balanced flow one of host DNAT.
#[inline(always)]
pub fn begin(skb: Skb, packet: &Packet, flow: &mut Flow) -> Result<(), DropReason> {
    flow.flags |= Flow::HOST_DNAT;
    flow.partner_side = side::OUT;
    flow.interface = skb.interface();
    match plan(skb, packet, flow) {
        LATER => Ok(()),
        exit => {
            flow.flags &= !Flow::SNAT_ON_EXIT;
            nat::snat(skb, packet, exit, flow)
        }
    }
}

/// In place of a device: the flow gets SNAT at its exit, or not at all.
const LATER: InterfaceIndex = InterfaceIndex { id: u32::MAX };

/// Notes how replies reach the client. Returns the device whose address the flow must take now.
#[inline(never)]
fn plan(skb: Skb, packet: &Packet, flow: &mut Flow) -> InterfaceIndex {
    let (mut route, from_localhost) = (Route::zeroed(), is_loopback(&packet.key.tuple.source));
    if packet.is_handed_over {
        flow.flags |= Flow::HANDED_OVER;
    } else if skb.is_from_node() {
        // A pod's hook cannot tell that of a packet which the stack has forwarded.
        flow.flags |= Flow::EXEMPT;
        let reach = route.find(skb, packet, &packet.key.tuple, Route::ANY_LENGTH);
        // IPv6 checks nothing that arrives on `lo`.
        let may_lack_route = route.is_for_one_port(reach) && !packet.is_ipv6();
        if from_localhost || is_loopback(&packet.key.tuple.destination) || may_lack_route {
            flow.flags |= Flow::REPLY_DELIVERED;
        } else if route.is_for_whole_address(reach) && skb.interface() != InterfaceIndex::LOOPBACK {
            flow.flags |= Flow::BOUND_TO_DEVICE;
        }
    }
    if !route::find(skb, packet, flow, Route::ANY_LENGTH, &mut route).has_exit() {
        // The backend is the node itself. Its reply would go straight to a pod, and not by `lo`.
        let must_hide = flow.has(Flow::SNAT_ON_EXIT) || from_localhost || !skb.is_from_node();
        return if must_hide { InterfaceIndex::NONE } else { LATER };
    }
    // Not left to the exit: ARP asks from the packet's source, which a strict neighbour might not answer.
    let is_due =
        flow.has(Flow::SNAT_ON_EXIT) && route::leaves_node(route.interface, &flow.rewritten.destination);
    if is_due || from_localhost { route.interface } else { LATER }
}

#[inline(always)]
pub fn follow(skb: Skb, packet: &mut Packet, flow: &Flow) -> Result<Action, DropReason> {
    let way = if flow.has(Flow::REPLY) {
        Some(Way::Aimed)
    } else {
        match forward::aim_skb(skb, packet, flow) {
            Ok(way) => Some(way),
            // The node's own routing decides whether the backend is local or out of reach.
            Err(DropReason::NoRoute) => None,
            Err(DropReason::TooBig) => {
                make_fit(skb, packet)?;
                Some(Way::ByStack)
            }
            Err(other) => return Err(other),
        }
    };
    nat::rewrite(skb, packet, &flow.rewritten, false)?;
    forward::ensure_ethernet(skb, packet)?;
    count(Event::Translated);
    match way {
        _ if flow.has(Flow::REPLY) => match reverse_path(skb, packet, flow) {
            InterfaceIndex::NONE => return_to_client(skb, flow.flags, flow.interface)?,
            expected => return_to_client(skb, 0, expected)?,
        },
        Some(Way::Aimed) => {}
        Some(Way::ByStack) => forward::hand_to_stack(skb)?,
        None => return_to_client(skb, 0, InterfaceIndex::LOOPBACK)?,
    }
    Ok(Action::Redirect(TC_ACT_REDIRECT))
}

/// Fails unless the stack may fragment a request that is too big for its way.
#[inline(never)]
fn make_fit(skb: Skb, packet: &mut Packet) -> Result<(), DropReason> {
    let destination = &packet.key.tuple.destination;
    // No route of ours has cut it to size, and an error lowers the MTU for all that the node sends to itself.
    let is_sized_for_loopback = skb.is_from_node()
        && packet.key.protocol == protocol::UDP
        && (is_loopback(destination) || NODE_ADDRESSES.contains(destination));
    if !packet.is_ipv6() {
        return forward::allow_fragments(skb, packet, is_sized_for_loopback);
    }
    if is_sized_for_loopback {
        // The kernel ignores an MTU that is not below that of the device with the address.
        packet.mtu = LEAST_IPV6_MTU;
    }
    Err(DropReason::TooBig)
}

/// The device on which the reverse path filter expects a reply, if that is one of ours. It changes under an open
/// connection when the agent's route comes or goes.
#[inline(never)]
fn reverse_path(skb: Skb, packet: &mut Packet, flow: &Flow) -> InterfaceIndex {
    let reply = &flow.rewritten;
    if flow.has(Flow::HANDED_OVER | Flow::BOUND_TO_DEVICE) || is_loopback(&reply.destination) {
        return InterfaceIndex::NONE;
    }
    let (mut route, mut request) = (Route::zeroed(), Tuple::zeroed());
    reply.reverse_into(&mut request);
    packet.device = InterfaceIndex::LOOPBACK;
    if packet.is_ipv6() || hazards() & hazard::FILTER_READS_PORTS == 0 {
        request.destination_port = Port::zeroed();
    }
    let reach = route.find(skb, packet, &request, Route::ANY_LENGTH);
    let is_ours = route.is_for_whole_address(reach)
        || route.is_for_one_port(reach)
        || reach.has_exit() && route::has_flag(route.interface, Interface::UPLINK);
    if is_ours { route.interface } else { InterfaceIndex::NONE }
}

/// Has the stack take in a frame for the client of a host DNAT flow with these flags, which began on `interface`.
#[inline(never)]
pub fn return_to_client(skb: Skb, flags: u16, interface: InterfaceIndex) -> Result<(), DropReason> {
    if flags & Flow::HANDED_OVER != 0 {
        return forward::hand_to_stack(skb);
    }
    let mac = INTERFACES.entry(&interface).map_or([0; 3], |entry| entry.read(|it| bytemuck::cast(it.mac)));
    skb.store::<[u16; 3]>(0, &mac)?;
    if flags & Flow::REPLY_DELIVERED == 0 {
        skb.arrive_on(interface);
    } else {
        // On a bridge port the frame was for another host.
        skb.accept_as_own();
        skb.route_by(InterfaceIndex::LOOPBACK);
    }
    Ok(())
}

/// Sends a packet that has just entered the node on to the hook on `lo`.
#[inline(always)]
pub fn send_to_loopback(skb: Skb, packet: &Packet) -> Result<Action, DropReason> {
    forward::ensure_ethernet(skb, packet)?;
    skb.leave_by(InterfaceIndex::LOOPBACK);
    Ok(Action::Redirect(TC_ACT_REDIRECT))
}

/// Whether an uplink must leave this packet to `lo`. What goes the other way is encrypted before it meets an
/// uplink's hook, so that could neither undo a translation nor see the host DNAT flow.
#[inline(always)]
pub fn is_handed_over(skb: Skb, packet: &mut Packet) -> bool {
    #[inline(never)]
    fn is_ours(skb: Skb, packet: &mut Packet) -> bool {
        // The stack drops a pod's packet that should have been encrypted.
        let is_behind_ipsec = skb.was_decrypted()
            || route::is_reply_encrypted(packet) && !service::is_in_pod_range(&packet.key.tuple.source);
        is_behind_ipsec
            && conntrack::flags_at(side::IN, packet) & Flow::REPLY == 0
            && (conntrack::flags_at(side::OUT, packet) & Flow::HOST_DNAT != 0
                || packet.can_start_connection() && service::is_frontend(packet))
    }
    route::has_ipsec() && is_ours(skb, packet)
}

/// Refuses or reroutes a packet that one of the agent's routes brought to `lo` and no Service takes. Returns whether
/// it was redirected.
#[inline(never)]
pub fn route_unserved(skb: Skb, packet: &mut Packet) -> Result<bool, DropReason> {
    let (mut route, tuple) = (Route::zeroed(), &packet.key.tuple);
    if is_loopback(&tuple.destination) {
        return Ok(false);
    }
    let reach = route.find(skb, packet, tuple, Route::ANY_LENGTH);
    if route.is_for_whole_address(reach) {
        packet.must_reset = older::is_orphan(packet, false);
        return Err(if packet.can_start_connection() { DropReason::NoBackend } else { DropReason::NoRoute });
    }
    if !route.is_for_one_port(reach) {
        return Ok(false);
    }
    // The connection is older than the Service, and goes where it went before.
    if !route.find_for_any_port(skb, packet, tuple, Route::ANY_LENGTH).has_exit() {
        return Err(DropReason::NoRoute);
    }
    skb.route_by(route.interface);
    Ok(true)
}

/// Notes whether an uplink has handed the packet to `lo`, and whose routing rules apply to it.
#[inline(always)]
pub fn note_origin(skb: Skb, packet: &mut Packet) {
    if !skb.is_from_node() {
        packet.device = skb.came_from();
        packet.is_handed_over =
            skb.interface() == InterfaceIndex::LOOPBACK && route::has_flag(packet.device, Interface::UPLINK);
    }
}
