//! An uplink or a tunnel, and the way out of `lo`. Only Service traffic gets a flow here; the rest passes untouched.

use core::mem::offset_of;

use aya_ebpf::bindings::TC_ACT_REDIRECT;
use tidegate_common::{DropReason, Flow, Interface, InterfaceIndex, side};

use super::verdict::pass;
use crate::action::Action;
use crate::conntrack::{self, Entered, Found};
use crate::dsr::wrapping;
use crate::kernel::dsr;
use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::maps::{BRIDGE_PORTS, Table};
use crate::packet::{Kind, Packet};
use crate::parse::parse;
use crate::route::{has_mac, has_own_mac};
use crate::wire::{Be16, Macs, ethernet};
use crate::{forward, host_dnat, host_routing, nat, older, route, service};

/// Forwards direct flows. Any other packet meets [`ingress`] next, which finds the backend chosen here.
#[inline(always)]
pub fn in_xdp(frame: Xdp, packet: &mut Packet, flow: &mut Flow) -> Result<Action, DropReason> {
    let Ok(ether_type) = frame.load::<Be16>(ethernet::TYPE_OFFSET) else { return Ok(Action::Pass) };
    if parse(frame, ether_type.get(), packet).is_err() {
        return Ok(Action::Pass);
    }
    match conntrack::track(packet, flow)? {
        // A repeated SYN may mean that the next hop's MAC address is stale. tc makes the kernel check it.
        Found::Known if packet.kind == Kind::Opening => return Ok(Action::Pass),
        Found::Known => {}
        Found::Foreign => return Ok(Action::Pass),
        _ if !has_own_mac(frame, packet.device, offset_of!(Macs, destination)) => return Ok(Action::Pass),
        _ if route::is_decapsulated(frame, packet) => return Ok(Action::Pass),
        // tc may hand it to `lo`.
        _ if route::is_reply_encrypted(packet) => return Ok(Action::Pass),
        _ => admit(frame, packet, flow)?,
    }
    if flow.has(Flow::DIRECT) { forward::in_xdp(frame, packet, flow) } else { Ok(Action::Pass) }
}

#[inline(always)]
pub fn ingress(skb: Skb, packet: &mut Packet, flow: &mut Flow) -> Result<Action, DropReason> {
    if skb.has_vlan_tag() || !is_for_node(skb, packet) || !parses(skb, packet) {
        return Ok(Action::Pass);
    }
    if host_dnat::is_handed_over(skb, packet) {
        return host_dnat::send_to_loopback(skb, packet);
    }
    match conntrack::track(packet, flow)? {
        Found::Known => {}
        Found::Foreign => return Ok(Action::Pass),
        _ => admit(skb, packet, flow)?,
    }
    if flow.has(Flow::DIRECT) { forward::in_tc(skb, packet, flow) } else { pass(skb, packet, flow) }
}

/// Reverses DNAT for local backends, applies SNAT, and applies host DNAT for the node's own processes.
#[inline(always)]
pub fn egress(skb: Skb, packet: &mut Packet, flow: &mut Flow) -> Result<Action, DropReason> {
    packet.device_flags = route::flags_of(skb.interface());
    if skb.has_vlan_tag() || !parses(skb, packet) {
        return Ok(Action::Pass);
    }
    // Whatever hid it from its pod's hook, the node may now have masqueraded it.
    if wrapping::is_wrapped(skb, packet)
        && dsr::is_on()
        && !route::has_flag(skb.came_from(), Interface::UPLINK)
    {
        return Err(DropReason::SpoofedSource);
    }
    // The node's own error about a direct flow, whose packet it was handed to encrypt.
    if is_on_loopback(skb)
        && packet.kind == Kind::Error
        && conntrack::flags_at(side::IN, packet) & Flow::DIRECT != 0
    {
        packet.key.side = side::IN;
    }
    if is_passing_direct(skb, packet) {
        return Ok(Action::Pass);
    }
    host_dnat::note_origin(skb, packet);
    let found = conntrack::track(packet, flow)?;
    let is_ours = match found {
        // The entry of an uplink's hook, for a connection whose route has since been turned to `lo`.
        Found::Known => !(is_on_loopback(skb) && conntrack::only_holds_port(packet, flow)),
        _ => found != Found::Foreign && packet.can_start_connection() && plan_exit(skb, packet, flow)?,
    };
    if !is_ours {
        if !is_on_loopback(skb) && is_orphaned_service_segment(skb, packet) {
            packet.must_reset = true;
            return Err(DropReason::NoRoute);
        }
        let is_sent = is_on_loopback(skb) && host_dnat::route_unserved(skb, packet)?;
        return Ok(if is_sent { Action::Redirect(TC_ACT_REDIRECT) } else { Action::Pass });
    }
    if found != Found::Known {
        conntrack::open(skb, packet, flow)?;
    }
    if flow.has(Flow::HOST_DNAT) {
        return host_dnat::follow(skb, packet, flow);
    }
    if flow.has(Flow::DIRECT) {
        return forward::in_tc(skb, packet, flow);
    }
    if route::is_off_return_path(flow, skb.interface())
        && !is_on_loopback(skb)
        && forward::return_by_arrival(skb, packet, flow)?
    {
        forward::ensure_ethernet(skb, packet)?;
        return Ok(Action::Redirect(TC_ACT_REDIRECT));
    }
    pass(skb, packet, flow)
}

/// Fills in `flow` for a new connection that is leaving. Returns whether it needs one at all.
#[inline(always)]
fn plan_exit(skb: Skb, packet: &Packet, flow: &mut Flow) -> Result<bool, DropReason> {
    conntrack::begin(packet, flow);
    if route::is_bridged_pod(packet.device_flags, &packet.key.tuple.destination) {
        return Ok(false);
    }
    match conntrack::inherit(packet, flow) {
        Entered::ToSnat => nat::snat(skb, packet, skb.interface(), flow).map(|()| true),
        Entered::AsReply => Ok(false),
        Entered::AsItIs => Ok(flow.has(Flow::REPLY_BY_LOOPBACK)),
        Entered::Unseen if !packet.is_handed_over && route::has_flag(skb.came_from(), Interface::UPLINK) => {
            Ok(false)
        }
        Entered::Unseen => {
            // A hook has translated it, and handed it to the stack.
            if skb.came_from() == InterfaceIndex::LOOPBACK {
                return Ok(false);
            }
            // The frames of a macvlan on this device leave here, and their replies never come in.
            if !is_on_loopback(skb)
                && packet.has_ethernet()
                && !has_own_mac(skb, skb.interface(), offset_of!(Macs, source))
            {
                return Ok(false);
            }
            service::balance(skb, packet, flow)?;
            if flow.is_balanced() {
                return host_dnat::begin(skb, packet, flow).map(|()| true);
            }
            if is_on_loopback(skb) {
                // The reply leaves by `lo` too.
                flow.partner_side = side::OUT;
            }
            Ok(conntrack::could_clash(skb, packet, flow) || host_routing::must_keep_out(skb, packet))
        }
    }
}

/// A socket of the node, host DNAT or the CNI's masquerade may pick a direct flow's port. The flow here is then
/// theirs, and only the device that a packet came in by tells the two apart.
#[inline(never)]
fn is_passing_direct(skb: Skb, packet: &Packet) -> bool {
    !skb.is_from_node()
        && !is_on_loopback(skb)
        && route::has_flag(skb.came_from(), Interface::UPLINK)
        && conntrack::was_sent_direct(packet)
}

/// Whether the node is forwarding a segment for a Service that another node served, and no longer does.
#[inline(never)]
fn is_orphaned_service_segment(skb: Skb, packet: &Packet) -> bool {
    older::is_orphan(packet, true)
        && service::is_frontend(packet)
        && route::has_flag(skb.came_from(), Interface::UPLINK)
        // A backend may have a frontend's address and port.
        && !conntrack::expects_reply(side::IN, packet)
        && !conntrack::expects_reply(side::OUT, packet)
        && !(dsr::is_on() && dsr::is_node(&packet.key.tuple.destination))
}

/// Not kept in a variable: the verifier would walk the rest of the program once for each value.
#[inline(always)]
fn is_on_loopback(skb: Skb) -> bool {
    skb.interface() == InterfaceIndex::LOOPBACK
}

/// Also notes the device's flags, and the bridge that it is a port of.
#[inline(always)]
pub fn is_for_node(skb: Skb, packet: &mut Packet) -> bool {
    packet.device_flags = route::flags_of(skb.interface());
    if packet.device_flags & Interface::BRIDGE_PORT == 0 && skb.is_for_device() {
        return true;
    }
    let Some(bridge) = BRIDGE_PORTS.entry(&skb.interface()) else { return skb.is_for_device() };
    packet.device = bridge.read(|bridge| bridge.interface);
    skb.is_for_device()
        || has_mac(skb, offset_of!(Macs, destination), bridge.read(|it| bytemuck::cast(it.mac)))
}

#[inline(always)]
pub fn parses(skb: Skb, packet: &mut Packet) -> bool {
    if packet.device_flags & Interface::NO_ETHERNET != 0 {
        packet.network = 0;
    }
    parse(skb, skb.ether_type(), packet).is_ok()
}

/// Opens a flow if the packet starts a connection to a Service. Otherwise `flow` changes nothing.
#[inline(always)]
fn admit(frame: impl Frame, packet: &Packet, flow: &mut Flow) -> Result<(), DropReason> {
    conntrack::begin(packet, flow);
    if packet.can_start_connection() {
        service::balance(frame, packet, flow)?;
    }
    if flow.is_balanced() {
        flow.epoch = packet.device.id;
        forward::choose_path(frame, packet, flow)?;
        conntrack::open(frame, packet, flow)?;
    }
    Ok(())
}
