//! An uplink or a tunnel, and the way out of `lo`. Only Service traffic gets a flow here; the rest passes untouched.

use tidegate_common::{DropReason, Flow, Interface, InterfaceIndex};

use super::{Outcome, Verdict, pass};
use crate::conntrack::{self, Entered, Found};
use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::maps::{INTERFACES, Table};
use crate::packet::{Kind, Packet};
use crate::parse::parse;
use crate::wire::{Be16, ethernet};
use crate::{detour, forward, nat, service};

/// Forwards direct flows. Any other packet meets [`ingress`] next, which finds the backend chosen here.
#[inline(always)]
pub fn fast_path(frame: Xdp, packet: &mut Packet, flow: &mut Flow) -> Outcome {
    let Ok(ether_type) = frame.load::<Be16>(ethernet::TYPE_OFFSET) else { return Ok(Verdict::Pass) };
    if parse(frame, ether_type.get(), packet).is_err() {
        return Ok(Verdict::Pass);
    }
    match conntrack::track(packet, flow)? {
        // A repeated SYN may mean that the next hop's MAC address is stale. tc makes the kernel check it.
        Found::Known if packet.kind == Kind::Opening => return Ok(Verdict::Pass),
        Found::Known => {}
        Found::Foreign => return Ok(Verdict::Pass),
        _ if !is_for_device(frame) => return Ok(Verdict::Pass),
        found => admit(frame, packet, flow, found)?,
    }
    if flow.has(Flow::DIRECT) { forward::in_xdp(frame, packet, flow) } else { Ok(Verdict::Pass) }
}

#[inline(always)]
pub fn ingress(skb: Skb, packet: &mut Packet, flow: &mut Flow) -> Outcome {
    if !skb.is_for_device() || !parses(skb, packet) {
        return Ok(Verdict::Pass);
    }
    match conntrack::track(packet, flow)? {
        Found::Known => {}
        Found::Foreign => return Ok(Verdict::Pass),
        found => admit(skb, packet, flow, found)?,
    }
    if flow.has(Flow::DIRECT) { forward::in_tc(skb, packet, flow) } else { pass(skb, packet, flow) }
}

/// Undoes the translation for local backends, masquerades, and serves the node's own processes.
#[inline(always)]
pub fn egress(skb: Skb, packet: &mut Packet, flow: &mut Flow) -> Outcome {
    if skb.has_vlan_tag() || !parses(skb, packet) {
        return Ok(Verdict::Pass);
    }
    let found = conntrack::track(packet, flow)?;
    if found != Found::Known {
        if found == Found::Foreign || !packet.can_start_connection() || !plan_exit(skb, packet, flow)? {
            return Ok(Verdict::Pass);
        }
        conntrack::open(skb, packet, flow, found)?;
    }
    if flow.has(Flow::DETOUR) { detour::follow(skb, packet, flow) } else { pass(skb, packet, flow) }
}

/// Fills in `flow` for a new connection that is leaving. Returns whether it needs one at all.
#[inline(always)]
fn plan_exit(skb: Skb, packet: &Packet, flow: &mut Flow) -> Result<bool, DropReason> {
    conntrack::begin(packet, flow);
    match conntrack::inherit(packet, flow) {
        Entered::ToMasquerade => nat::masquerade(packet, skb.interface(), flow).map(|()| true),
        Entered::AsItIs => Ok(flow.has(Flow::REPLY_BY_LOOPBACK)),
        Entered::Unseen if forward::has_flag(skb.came_from(), Interface::UPLINK) => Ok(false),
        Entered::Unseen => {
            service::balance(skb, packet, flow)?;
            if service::is_balanced(flow) {
                return detour::begin(skb, packet, flow).map(|()| true);
            }
            Ok(skb.interface() != InterfaceIndex::LOOPBACK && conntrack::could_clash(packet))
        }
    }
}

#[inline(always)]
fn parses(skb: Skb, packet: &mut Packet) -> bool {
    if forward::has_flag(skb.interface(), Interface::NO_ETHERNET) {
        packet.network = 0;
    }
    parse(skb, skb.ether_type(), packet).is_ok()
}

/// Opens a flow if the packet starts a connection to a Service. Otherwise `flow` changes nothing.
#[inline(always)]
fn admit(frame: impl Frame, packet: &Packet, flow: &mut Flow, found: Found) -> Result<(), DropReason> {
    conntrack::begin(packet, flow);
    if packet.can_start_connection() {
        service::balance(frame, packet, flow)?;
    }
    if service::is_balanced(flow) {
        forward::choose_path(frame, packet, flow)?;
        conntrack::open(frame, packet, flow, found)?;
    }
    Ok(())
}

/// XDP also sees frames that are flooded, or meant for a macvlan on this device.
#[inline(never)]
fn is_for_device(frame: Xdp) -> bool {
    let (Some(interface), Ok(to)) = (INTERFACES.entry(&frame.interface()), frame.load::<[u16; 3]>(0)) else {
        return false;
    };
    let own: [u16; 3] = interface.read(|interface| bytemuck::cast(interface.mac));
    (own[0] ^ to[0]) | (own[1] ^ to[1]) | (own[2] ^ to[2]) == 0
}
