//! The entry points. Each runs one handler, and turns its result into a verdict and a count.

mod pod;
mod uplink;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use aya_log_ebpf::debug;
use tidegate_common::{DropReason, Event, Flow, InterfaceIndex, side};

use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::maps::{count, count_drop, with_workspace};
use crate::kernel::padded_label;
use crate::packet::Packet;
use crate::{detour, nat, reject};

pub enum Verdict {
    /// On to the hook's other programs, and then the stack or the device.
    Pass,
    /// Redirected, with the number that the program must return.
    Sent(i32),
}

type Outcome = Result<Verdict, DropReason>;

#[xdp]
pub fn uplink_xdp(context: XdpContext) -> u32 {
    let action = with_workspace(|packet, flow| {
        packet.key.side = side::IN;
        match uplink::fast_path(Xdp::new(&context), packet, flow) {
            // Only tc can turn the packet into a refusal.
            Ok(Verdict::Pass) | Err(DropReason::NoBackend) => XDP_PASS,
            Ok(Verdict::Sent(action)) => action as u32,
            Err(reason) => {
                packet.fate = reason;
                report(packet);
                XDP_DROP
            }
        }
    });
    action.unwrap_or(XDP_DROP)
}

#[classifier]
pub fn uplink_ingress(context: TcContext) -> i32 {
    run(Skb::new(&context), side::IN, InterfaceIndex::NONE, uplink::ingress)
}

#[classifier]
pub fn uplink_egress(context: TcContext) -> i32 {
    run(Skb::new(&context), side::OUT, InterfaceIndex::NONE, uplink::egress)
}

#[classifier]
pub fn from_pod(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    run(skb, side::IN, skb.interface(), pod::from)
}

#[classifier]
pub fn to_pod(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    run(skb, side::OUT, skb.interface(), pod::to)
}

#[inline(always)]
fn run(
    skb: Skb,
    side: u8,
    pod: InterfaceIndex,
    handler: impl FnOnce(Skb, &mut Packet, &mut Flow) -> Outcome,
) -> i32 {
    let action = with_workspace(|packet, flow| {
        (packet.key.side, packet.pod) = (side, pod);
        match handler(skb, packet, flow) {
            Ok(Verdict::Pass) => TC_ACT_UNSPEC,
            Ok(Verdict::Sent(action)) => action,
            Err(reason) => {
                packet.fate = reason;
                report(packet);
                // At `to_pod` no reason calls for an answer.
                if (side == side::OUT && pod != InterfaceIndex::NONE) || !reject::answer(skb, packet) {
                    return TC_ACT_SHOT;
                }
                match (side, pod) {
                    (side::OUT, _) => skb.arrive_on(skb.interface()),
                    (_, InterfaceIndex::NONE) => skb.leave_by(skb.interface()),
                    _ => skb.return_to_pod(),
                }
                TC_ACT_REDIRECT
            }
        }
    });
    action.unwrap_or(TC_ACT_SHOT)
}

/// Rewrites the packet if its flow says so, and lets it go on.
#[inline(always)]
fn pass(skb: Skb, packet: &Packet, flow: &Flow) -> Outcome {
    if flow.has(Flow::TRANSLATED) {
        nat::rewrite(skb, packet, &flow.rewritten)?;
        count(Event::Translated);
    }
    if flow.has(Flow::REPLY) && flow.has(Flow::REPLY_BY_LOOPBACK) {
        return detour::send_home(skb, packet);
    }
    Ok(Verdict::Pass)
}

/// Unless debug events were asked for at load time, the verifier removes the logging.
#[inline(never)]
fn report(packet: &Packet) {
    count_drop(packet.fate);
    let tuple = &packet.key.tuple;
    debug!(
        (),
        "drop {} protocol {} [{:i}]:{} -> [{:i}]:{}",
        padded_label(packet.fate),
        packet.key.protocol,
        tuple.source.octets,
        tuple.source_port.number,
        tuple.destination.octets,
        tuple.destination_port.number,
    );
}
