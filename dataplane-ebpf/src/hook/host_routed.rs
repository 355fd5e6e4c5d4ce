//! The stage of host routing. It comes after a pod's hook, and before that of an uplink's way in.

use aya_ebpf::bindings::{__sk_buff, TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC};
use bytemuck::Zeroable;
use tidegate_common::host_routing::RoutedPod;
use tidegate_common::{DropReason, Flow, Interface, InterfaceIndex, side};

use super::uplink::{is_for_node, parses};
use crate::conntrack::{self, Lookup};
use crate::flow_cache::{self, Hook, MISS, NO_FLOW};
use crate::host_routing::{self, Passage};
use crate::kernel::frame::{Frame, Head, Skb};
use crate::kernel::maps::{ROUTED_PODS, Table, count_drop, with_workspace};
use crate::kernel::{global, rarely};
use crate::packet::{Kind, Packet};
use crate::{forward, route, route_cache};

/// For a packet that has passed its pod's hook, in a host-routed flow. What cannot be sent on, the stack gets: it
/// fragments, or tells the sender why not.
#[inline(always)]
pub fn from_pod(skb: Skb) -> i32 {
    // The tag would go along to the wire.
    if skb.has_vlan_tag() {
        return TC_ACT_UNSPEC;
    }
    match flow_cache::try_skb::<Known<true>>(skb) {
        MISS => route_from_pod(skb.context().cast()),
        action => action,
    }
}

/// Returns [`MISS`] unless the packet is host-routed.
#[inline(always)]
pub fn from_uplink(skb: Skb) -> i32 {
    let is_odd = !skb.is_for_device()
        || route::has_ipsec()
        || route::has_flag(skb.interface(), Interface::NO_ETHERNET);
    match if is_odd { MISS } else { flow_cache::try_skb::<Known<false>>(skb) } {
        MISS => route_from_uplink(skb.context().cast()),
        NO_FLOW => MISS,
        action => action,
    }
}

/// The fast path. It does the work of `to_pod` too, so that the packet need not pass the veth.
struct Known<const FROM_POD: bool>;

impl<const FROM_POD: bool> Hook for Known<FROM_POD> {
    type Frame = Skb;
    const SIDE: u8 = side::OUT;

    #[inline(always)]
    fn run<const HEAD: u32>(head: Head<Skb, HEAD>, packet: &mut Packet) -> Option<i32> {
        let (skb, length) = (head.frame(), forward::longest_segment(head, packet));
        let Some(pod) = ROUTED_PODS.entry(&{ packet.key.tuple.destination }) else {
            if !FROM_POD {
                return Some(rarely::<NO_FLOW>());
            }
            let hop = route_cache::host_routed_hop(packet, &packet.key.tuple, InterfaceIndex::NONE, length)?;
            (packet.ttl > 1).then_some(())?;
            skb.leave_by(hop.exit);
            return Some(sent(host_routing::readdress(head, packet, &hop.macs)));
        };
        if packet.kind == Kind::Opening {
            let (destination, mut pod) = (packet.key.tuple.destination, RoutedPod::zeroed());
            (FROM_POD && host_routing::find_pod(skb, &destination, &mut pod)).then_some(())?;
            return Some(deliver(head, packet, &pod, host_routing::passage(head, packet, &pod)?));
        }
        let mut flow = Flow::zeroed();
        let Lookup::Known(record, life) = conntrack::lookup(packet, &mut flow) else { return None };
        if !host_routing::applies(flow.marks) || !FROM_POD && host_routing::is_from_here(packet) {
            return (!FROM_POD).then(rarely::<NO_FLOW>);
        }
        let passage =
            pod.read(|pod| host_routing::passage(head, packet, pod).filter(|_| pod.is_open != 0))?;
        // If the entry has gone to another pod meanwhile, the flow does not hold for this veth.
        packet.pod = pod.read(|pod| pod.veth);
        if flow_cache::follow::<{ side::OUT }, true, HEAD>(head, packet, &flow, record, life)? == TC_ACT_SHOT
        {
            return Some(TC_ACT_SHOT);
        }
        // A veth would have cleared it.
        skb.set_fwmark(0);
        skb.enter_pod(packet.pod);
        // The first head is lost if the packet was translated.
        let head = Head::<_, HEAD>::of(skb).ok_or(DropReason::Malformed);
        Some(sent(head.and_then(|head| pod.read(|pod| host_routing::address_to(head, packet, pod, passage)))))
    }
}

#[inline(always)]
fn sent(outcome: Result<(), DropReason>) -> i32 {
    outcome.map_err(count_drop).map_or(TC_ACT_SHOT, |()| {
        host_routing::count();
        TC_ACT_REDIRECT
    })
}

global! {
    pub fn route_from_pod(context: *mut __sk_buff) -> i32 {
        let skb = Skb::at(context);
        let action = with_workspace(0, |packet, flow| {
            (packet.key.side, packet.device) = (side::OUT, skb.interface());
            (host_routing::is_loaded() && parses(skb, packet)).then_some(())?;
            let mut pod = RoutedPod::zeroed();
            match host_routing::find_pod(skb, &packet.key.tuple.destination, &mut pod) {
                true => host_routing::passage(skb, packet, &pod).map(|passage| deliver_any(skb, packet, &pod, passage)),
                false => host_routing::send_out(skb, packet, flow).map(sent),
            }
        });
        action.flatten().unwrap_or(TC_ACT_UNSPEC)
    }
}

global! {
    pub fn route_from_uplink(context: *mut __sk_buff) -> i32 {
        let skb = Skb::at(context);
        let action = with_workspace(0, |packet, flow| {
            (packet.key.side, packet.device) = (side::IN, skb.interface());
            (host_routing::is_loaded() && !skb.has_vlan_tag()).then_some(())?;
            let (is_for_node, mut pod) = (is_for_node(skb, packet), RoutedPod::zeroed());
            (parses(skb, packet) && host_routing::find_pod(skb, &packet.key.tuple.destination, &mut pod)).then_some(())?;
            let passage = host_routing::passage(skb, packet, &pod)?;
            let is_routed = (is_for_node || passage == Passage::Bridged)
                && host_routing::takes_from_uplink(skb, packet, flow, &pod, is_for_node);
            is_routed.then(|| deliver_any(skb, packet, &pod, passage))
        });
        action.flatten().unwrap_or(MISS)
    }
}

/// By way of the veth, and so of `to_pod`.
#[inline(always)]
fn deliver(frame: impl Frame, packet: &Packet, pod: &RoutedPod, passage: Passage) -> i32 {
    let skb = Skb::at(frame.context().cast());
    skb.set_fwmark(host_routing::BROUGHT);
    skb.leave_by(pod.veth);
    sent(host_routing::address_to(frame, packet, pod, passage))
}

/// The same for a packet that may have no Ethernet header.
#[inline(never)]
fn deliver_any(skb: Skb, packet: &mut Packet, pod: &RoutedPod, passage: Passage) -> i32 {
    if let Err(reason) = forward::ensure_ethernet(skb, packet) {
        return sent(Err(reason));
    }
    packet.network = Packet::BLANK.network;
    deliver(skb, packet, pod, passage)
}
