//! Services for clients that pass no hook on their way in: the node's own processes, and pods whose veth
//! is not hooked yet.
//!
//! Their packets are routed to the Service's address, and meet us at the exit: an uplink, or `lo` for the
//! node's own addresses. There the destination is translated and the packet is turned towards the backend.
//! The hook where it really leaves applies policy, as for any other. That hook sends
//! replies to `lo`, where a backend on the node itself sends them anyway. `lo` undoes the translation, and
//! makes the reply arrive where the request left, so netfilter and the reverse path filter see an ordinary flow.

use aya_ebpf::bindings::TC_ACT_REDIRECT;
use bytemuck::Zeroable;
use tidegate_common::{DropReason, Event, Flow, Interface, InterfaceIndex, side};

use crate::hook::Verdict;
use crate::kernel::frame::{Frame, Skb};
use crate::kernel::maps::{INTERFACES, Table, count};
use crate::kernel::stack::{Reach, Route};
use crate::packet::Packet;
use crate::{forward, nat};

/// Makes a balanced flow a detour.
#[inline(never)]
pub fn begin(skb: Skb, packet: &Packet, flow: &mut Flow) -> Result<(), DropReason> {
    flow.flags |= Flow::DETOUR;
    flow.partner_side = side::OUT;
    flow.interface = skb.interface();
    let mut route = Route::zeroed();
    if route.find(skb, packet, &flow.rewritten, Route::ANY_LENGTH) == Reach::NotForwarded {
        if !skb.is_from_node() {
            // Otherwise the reply would go straight to the pod, and not by `lo`.
            return nat::masquerade(packet, InterfaceIndex::NONE, flow);
        }
    } else if flow.has(Flow::MASQUERADE_ON_EXIT) && forward::has_flag(route.interface, Interface::UPLINK) {
        // Not left to the exit: ARP asks from the packet's source, which a strict neighbour might not answer.
        flow.flags &= !Flow::MASQUERADE_ON_EXIT;
        return nat::masquerade(packet, route.interface, flow);
    }
    Ok(())
}

#[inline(always)]
pub fn follow(skb: Skb, packet: &mut Packet, flow: &Flow) -> Result<Verdict, DropReason> {
    let arrives_on = if flow.has(Flow::REPLY) {
        Some(flow.interface)
    } else {
        match forward::aim_skb(skb, packet, flow) {
            Ok(()) => None,
            // The node's own routing decides whether the backend is local or out of reach.
            Err(DropReason::NoRoute) => Some(InterfaceIndex::LOOPBACK),
            Err(other) => return Err(other),
        }
    };
    nat::rewrite(skb, packet, &flow.rewritten)?;
    forward::ensure_ethernet(skb, packet)?;
    count(Event::Translated);
    if let Some(interface) = arrives_on {
        let mac = INTERFACES
            .entry(&interface)
            .map_or([0; 3], |entry| entry.read(|found| bytemuck::cast(found.mac)));
        skb.store::<[u16; 3]>(0, &mac)?;
        skb.arrive_on(interface);
    }
    Ok(Verdict::Sent(TC_ACT_REDIRECT))
}

/// Sends a reply that has just entered the node on to the hook on `lo`.
#[inline(always)]
pub fn send_home(skb: Skb, packet: &Packet) -> Result<Verdict, DropReason> {
    forward::ensure_ethernet(skb, packet)?;
    skb.leave_by(InterfaceIndex::LOOPBACK);
    Ok(Verdict::Sent(TC_ACT_REDIRECT))
}
