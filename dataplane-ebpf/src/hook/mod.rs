//! The entry points. Each tries the flow cache, then runs its handler, and turns the result into a return code and a
//! count.

mod pod;

mod uplink;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use aya_log_ebpf::debug;
use tidegate_common::{DropReason, Event, Flow, InterfaceIndex, Settings, side};

use crate::action::Action;
use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::maps::{count, count_drop, with_workspace};
use crate::kernel::{is_set, padded_label};
use crate::packet::{Judged, Packet};
use crate::{dns, flow_cache, host_dnat, nat, observe, reject};

/// The packet's fwmark on a refusal from `to_pod`, which enters the node as if the pod had sent it. No pod can
/// forge it: a packet loses its fwmark when it leaves a network namespace.
const REFUSAL: u32 = u32::from_be_bytes(*b"tide");

#[xdp]
pub fn uplink_xdp(context: XdpContext) -> u32 {
    in_driver(Xdp::new(&context))
}

/// For drivers that take a jumbo frame in several buffers. Such a frame is left to tc.
#[xdp(frags)]
pub fn uplink_xdp_mb(context: XdpContext) -> u32 {
    let frame = Xdp::new(&context);
    if frame.is_in_one_buffer() { in_driver(frame) } else { XDP_PASS }
}

/// Passes every frame. It stays attached where detaching would reset the card.
#[xdp(frags)]
pub fn uplink_xdp_idle(_: XdpContext) -> u32 {
    XDP_PASS
}

/// With two callers, its closures would become functions, for whose frames Linux 6.1 has no stack left.
#[inline(always)]
fn in_driver(frame: Xdp) -> u32 {
    if let Some(action) = flow_cache::in_xdp(frame) {
        return action;
    }
    let action = with_workspace(
        0,
        #[inline(always)]
        |packet, flow| {
            (packet.key.side, packet.device) = (side::IN, frame.interface());
            match uplink::in_xdp(frame, packet, flow) {
                // Only tc can turn the packet into a refusal.
                Ok(Action::Pass) | Err(DropReason::NoBackend) => XDP_PASS,
                Ok(Action::Redirect(action)) => action as u32,
                Err(reason) => {
                    packet.drop_reason = reason;
                    report(packet);
                    XDP_DROP
                }
            }
        },
    );
    action.unwrap_or(XDP_DROP)
}

#[classifier]
pub fn uplink_ingress(context: TcContext) -> i32 {
    at_uplink::<{ side::IN }>(Skb::new(&context), uplink::ingress)
}

#[classifier]
pub fn uplink_egress(context: TcContext) -> i32 {
    at_uplink::<{ side::OUT }>(Skb::new(&context), uplink::egress)
}

#[classifier]
pub fn from_pod(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    if is_set(Settings::REJECT_DENIED) && skb.fwmark() == REFUSAL {
        skb.set_fwmark(0);
        return TC_ACT_UNSPEC;
    }
    at_pod::<{ side::IN }>(skb, pod::from)
}

#[classifier]
pub fn to_pod(context: TcContext) -> i32 {
    at_pod::<{ side::OUT }>(Skb::new(&context), pod::to)
}

#[inline(always)]
fn at_uplink<const SIDE: u8>(
    skb: Skb,
    handler: impl FnOnce(Skb, &mut Packet, &mut Flow) -> Result<Action, DropReason>,
) -> i32 {
    if let Some(action) = flow_cache::in_tc::<SIDE, false>(skb) {
        return action;
    }
    let action = with_workspace(0, |packet, flow| {
        (packet.key.side, packet.device) = (SIDE, skb.interface());
        let action = return_code(handler(skb, packet, flow), packet);
        if packet.is_dropped { drop_packet(skb, packet) } else { action }
    });
    action.unwrap_or(TC_ACT_SHOT)
}

#[inline(always)]
fn at_pod<const SIDE: u8>(
    skb: Skb,
    handler: impl FnOnce(Skb, &mut Packet, &mut Flow) -> Result<Action, DropReason>,
) -> i32 {
    if let Some(action) = flow_cache::in_tc::<SIDE, true>(skb) {
        return action;
    }
    // A pod's programs are never attached to `lo`. There it is a test run, which names the veth itself.
    let action = with_workspace(skb.one_on_loopback(), |packet, flow| {
        (packet.key.side, packet.pod, packet.device) = (SIDE, skb.interface(), skb.interface());
        if packet.pod == InterfaceIndex::LOOPBACK {
            (packet.is_dry_run, packet.pod.id) = (true, skb.control_word());
        }
        let action = return_code(handler(skb, packet, flow), packet);
        if packet.is_dry_run {
            return observe::answer_dry_run(skb, packet, flow).map_or(TC_ACT_SHOT, |()| action);
        }
        observe::note(packet, flow);
        if packet.is_dropped {
            return drop_packet(skb, packet);
        }
        if flow.has(Flow::DNS) && packet.judged != Judged::No {
            dns::read_dns(skb.context().cast(), packet, flow);
        }
        action
    });
    action.unwrap_or(TC_ACT_SHOT)
}

#[inline(always)]
fn return_code(result: Result<Action, DropReason>, packet: &mut Packet) -> i32 {
    match result {
        Ok(Action::Pass) => TC_ACT_UNSPEC,
        Ok(Action::Redirect(action)) => action,
        Err(reason) => {
            (packet.drop_reason, packet.is_dropped) = (reason, true);
            TC_ACT_SHOT
        }
    }
}

/// Counts a drop, and tells the sender if its reason calls for that. Nothing follows it in its caller, so
/// the verifier walks it once.
#[inline(never)]
fn drop_packet(skb: Skb, packet: &Packet) -> i32 {
    report(packet);
    if !reject::answer(skb, packet) {
        return TC_ACT_SHOT;
    }
    match (packet.key.side, packet.pod) {
        (side::IN, InterfaceIndex::NONE) => skb.leave_by(skb.interface()),
        (side::IN, _) => skb.return_to_pod(),
        (_, InterfaceIndex::NONE) if skb.interface() != InterfaceIndex::LOOPBACK => {
            skb.arrive_on(skb.interface())
        }
        (_, InterfaceIndex::NONE) => {
            let flags = match skb.is_from_node() {
                true => Flow::REPLY_DELIVERED,
                false if packet.is_handed_over => Flow::HANDED_OVER,
                false => 0,
            };
            if host_dnat::return_to_client(skb, flags, InterfaceIndex::LOOPBACK).is_err() {
                return TC_ACT_SHOT;
            }
        }
        _ => {
            skb.set_fwmark(REFUSAL);
            skb.arrive_on(skb.interface());
        }
    }
    TC_ACT_REDIRECT
}

/// Rewrites the packet if its flow says so, and lets it go on.
#[inline(always)]
fn pass(skb: Skb, packet: &Packet, flow: &Flow) -> Result<Action, DropReason> {
    if flow.has(Flow::TRANSLATED) {
        nat::rewrite(skb, packet, &flow.rewritten, false)?;
        count(Event::Translated);
    }
    if flow.has(Flow::REPLY) && flow.has(Flow::REPLY_BY_LOOPBACK) {
        return host_dnat::send_to_loopback(skb, packet);
    }
    Ok(Action::Pass)
}

/// Unless debug events were asked for at load time, the verifier removes the logging.
#[inline(never)]
fn report(packet: &Packet) {
    count_drop(packet.drop_reason);
    let tuple = &packet.key.tuple;
    debug!(
        (),
        "drop {} protocol {} [{:i}]:{} -> [{:i}]:{}",
        padded_label(packet.drop_reason),
        packet.key.protocol,
        tuple.source.octets,
        tuple.source_port.number,
        tuple.destination.octets,
        tuple.destination_port.number,
    );
}
