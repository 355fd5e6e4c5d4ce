//! The host side of a pod's veth.

use aya_ebpf::bindings::TC_ACT_REDIRECT;
use tidegate_common::{Address, DropReason, Flow, Interface, side};

use super::verdict::pass;
use crate::action::Action;
use crate::conntrack::{self, Entered, Found};
use crate::dsr::wrapping;
use crate::flow_cache::ROUTE;
use crate::kernel::dsr;
use crate::kernel::frame::{Frame, Skb};
use crate::kernel::maps::{FIRST_VETHS, POLICY_PODS, Table};
use crate::packet::Packet;
use crate::parse::parse;
use crate::{forward, host_routing, nat, observe, older, policy, route, service};

/// Source check, Service DNAT, egress policy.
#[inline(always)]
pub fn from(skb: Skb, packet: &mut Packet, flow: &mut Flow) -> Result<Action, DropReason> {
    if let Err(why) = parse(skb, skb.ether_type(), packet) {
        return policy::decide_unparsed(packet.pod, true, why).map(|()| Action::Pass);
    }
    // Masqueraded, it would pass for the node's.
    if wrapping::is_wrapped(skb, packet) && dsr::is_on() {
        return Err(DropReason::SpoofedSource);
    }
    let found = conntrack::track(packet, flow)?;
    if found != Found::Known {
        conntrack::begin(packet, flow);
        match choose_lane(skb, packet) {
            Lane::ByFirstVeth => return Ok(Action::Redirect(TC_ACT_REDIRECT)),
            Lane::PodNetwork if found != Found::Foreign => {}
            _ => return Ok(Action::Pass),
        }
        if packet.can_start_connection() {
            service::balance(skb, packet, flow)?;
            conntrack::prefetch(&flow.rewritten, packet.key.protocol);
        }
        older::flag_candidate(packet, flow);
        policy::decide(packet, flow)?;
        if packet.is_trackable() {
            conntrack::limit_rate(packet)?;
            host_routing::consider(skb, packet, flow);
            conntrack::open(skb, packet, flow)?;
        }
    }
    if forward::returns_by_node(flow.flags) {
        forward::address_to_node(skb)?;
    }
    let action = let_through(skb, packet, flow)?;
    Ok(if host_routing::applies(flow.marks) { Action::Redirect(ROUTE) } else { action })
}

/// Ingress policy, SNAT, reverse DNAT.
#[inline(always)]
pub fn to(skb: Skb, packet: &mut Packet, flow: &mut Flow) -> Result<Action, DropReason> {
    if let Err(why) = parse(skb, skb.ether_type(), packet) {
        return policy::decide_unparsed(packet.pod, false, why).map(|()| Action::Pass);
    }
    let found = conntrack::track(packet, flow)?;
    if found != Found::Known {
        conntrack::begin(packet, flow);
        if found == Found::Foreign || is_only_bridged(packet, &packet.key.tuple.destination) {
            return Ok(Action::Pass);
        }
        if skb.is_from_node() && !flow.has(Flow::REPLY) {
            flow.flags |= Flow::EXEMPT;
        }
        if host_routing::has_brought(skb) {
            flow.marks |= Flow::HOST_ROUTED;
        }
        let entered = conntrack::inherit(packet, flow);
        older::flag_candidate(packet, flow);
        policy::decide(packet, flow)?;
        if packet.is_trackable() {
            // A connection that began before the veth had hooks must keep the source that it has.
            if entered == Entered::ToSnat && packet.can_start_connection() {
                nat::snat(skb, packet, packet.pod, flow)?;
            }
            conntrack::open(skb, packet, flow)?;
        }
    }
    let_through(skb, packet, flow)
}

/// Where a packet from a pod belongs.
#[derive(Clone, Copy)]
enum Lane {
    PodNetwork,
    OnlyBridged,
    /// It has been redirected to the pod's first veth.
    ByFirstVeth,
}

/// A pod answers a Service's client by its second veth if they share that network. The reply must pass the node,
/// to be translated.
#[inline(never)]
fn choose_lane(skb: Skb, packet: &mut Packet) -> Lane {
    if !route::has_flag(packet.pod, Interface::ONLY_BRIDGED) {
        return Lane::PodNetwork;
    }
    if let Some(first) = FIRST_VETHS.entry(&packet.pod)
        && !conntrack::flags_at(side::OUT, packet) & (Flow::REPLY | Flow::TRANSLATED) == 0
        && skb.store::<[u16; 3]>(0, &first.read(|veth| bytemuck::cast(veth.mac))).is_ok()
    {
        skb.arrive_on(first.read(|veth| veth.interface));
        return Lane::ByFirstVeth;
    }
    if is_only_bridged(packet, &packet.key.tuple.source) { Lane::OnlyBridged } else { Lane::PodNetwork }
}

/// Whether the veth is outside the pod network, as a pod's second one is. `own` is the address behind it.
#[inline(never)]
fn is_only_bridged(packet: &Packet, own: &Address) -> bool {
    route::has_flag(packet.pod, Interface::ONLY_BRIDGED)
        && !POLICY_PODS.contains(&packet.pod)
        && !service::is_in_pod_range(own)
}

#[inline(always)]
fn let_through(skb: Skb, packet: &Packet, flow: &Flow) -> Result<Action, DropReason> {
    if packet.is_dry_run {
        return Ok(Action::Pass);
    }
    observe::export_marks(skb, flow);
    pass(skb, packet, flow)
}
