//! The entry points. Each tries the flow cache, then runs its handler, and turns the result into a return code and a
//! count.

mod direct_return;
mod host_routed;
mod pod;
mod uplink;
mod verdict;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use tidegate_common::{DropReason, Flow, InterfaceIndex, Settings, side};

use self::direct_return::{dsr_in_tc, dsr_in_xdp};
use self::verdict::{REFUSAL, ROUTED_REFUSAL, drop_packet, report, return_code};
use crate::action::Action;
use crate::flow_cache::{self, MISS, NO_FLOW, ROUTE};
use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::maps::with_workspace;
use crate::kernel::{dsr, is_set};
use crate::packet::{Judged, Packet};
use crate::upper::arrive;
use crate::upper::leave::{self, Exit};
use crate::{dns, observe};

#[xdp]
pub fn uplink_xdp(context: XdpContext) -> u32 {
    in_driver(Xdp::new(&context))
}

/// For drivers that take a jumbo frame in several buffers.
#[xdp(frags)]
pub fn uplink_xdp_mb(context: XdpContext) -> u32 {
    in_driver(Xdp::new(&context))
}

/// Passes every frame. It stays attached where detaching would reset the card.
#[xdp(frags)]
pub fn uplink_xdp_idle(_: XdpContext) -> u32 {
    XDP_PASS
}

#[inline(always)]
fn in_driver(frame: Xdp) -> u32 {
    let device = arrive::open(frame);
    if device == InterfaceIndex::NONE {
        return XDP_PASS;
    }
    match as_on(device, frame) {
        XDP_PASS if device != frame.interface() => arrive::pass(frame),
        action if action == Exit::Noted as u32 => leave::finish(frame),
        action => action,
    }
}

/// With two callers, its closures would become functions, for whose frames Linux 6.1 has no stack left.
#[inline(always)]
fn as_on(device: InterfaceIndex, frame: Xdp) -> u32 {
    let mut action = flow_cache::in_xdp(frame, device);
    if action >= NO_FLOW && dsr::is_on() {
        action = dsr_in_xdp(frame.context().cast(), device.id, (action == NO_FLOW).into());
    }
    if action < NO_FLOW {
        return action as u32;
    }
    let action = with_workspace(
        0,
        #[inline(always)]
        |packet, flow| {
            (packet.key.side, packet.device) = (side::IN, device);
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
    let skb = Skb::new(&context);
    match if is_set(Settings::HOST_ROUTING) { host_routed::from_uplink(skb) } else { MISS } {
        MISS => at_uplink::<{ side::IN }>(skb, uplink::ingress),
        action => action,
    }
}

#[classifier]
pub fn uplink_egress(context: TcContext) -> i32 {
    at_uplink::<{ side::OUT }>(Skb::new(&context), uplink::egress)
}

#[classifier]
pub fn from_pod(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    let action = match if is_set(Settings::REJECT_DENIED) { skb.fwmark() } else { 0 } {
        refusal @ (REFUSAL | ROUTED_REFUSAL) => {
            skb.set_fwmark(0);
            if refusal == REFUSAL { TC_ACT_UNSPEC } else { ROUTE }
        }
        _ => at_pod::<{ side::IN }>(skb, pod::from),
    };
    if is_set(Settings::HOST_ROUTING) && action == ROUTE { host_routed::from_pod(skb) } else { action }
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
    let mut action = flow_cache::in_tc::<SIDE, false>(skb);
    if SIDE == side::IN && action >= NO_FLOW && dsr::is_on() {
        action = dsr_in_tc(skb.context().cast(), (action == NO_FLOW).into());
    }
    if action < NO_FLOW {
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
    let action = flow_cache::in_tc::<SIDE, true>(skb);
    if action != MISS {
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
