//! The entry points. Each runs one handler, and turns its result into a verdict and a count.

mod pod;
mod uplink;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use aya_log_ebpf::debug;
use tidegate_common::{DropReason, Event, Flow, InterfaceIndex, side};

use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::maps::{count, count_drop};
use crate::kernel::padded_label;
use crate::packet::Packet;
use crate::wire::ethernet;
use crate::{nat, reject};

pub enum Verdict {
    /// On to the hook's other programs, and then the stack or the device.
    Pass,
    /// Redirected, with the number that the program must return.
    Sent(i32),
}

type Outcome = Result<Verdict, DropReason>;

#[xdp]
pub fn uplink_xdp(context: XdpContext) -> u32 {
    let mut packet = Packet::new(side::IN, InterfaceIndex::NONE, ethernet::LENGTH);
    match uplink::fast_path(Xdp::new(&context), &mut packet) {
        // Only tc can turn the packet into a refusal.
        Ok(Verdict::Pass) | Err(DropReason::NoBackend) => XDP_PASS,
        Ok(Verdict::Sent(action)) => action as u32,
        Err(reason) => {
            report(&packet, reason);
            XDP_DROP
        }
    }
}

#[classifier]
pub fn uplink_ingress(context: TcContext) -> i32 {
    let (skb, mut packet) =
        (Skb::new(&context), Packet::new(side::IN, InterfaceIndex::NONE, ethernet::LENGTH));
    let outcome = uplink::ingress(skb, &mut packet);
    finish(&packet, outcome, |reason| reject::answer(skb, &packet, reason).then(|| skb.send_back()))
}

#[classifier]
pub fn uplink_egress(context: TcContext) -> i32 {
    let (skb, mut packet) =
        (Skb::new(&context), Packet::new(side::OUT, InterfaceIndex::NONE, ethernet::LENGTH));
    let outcome = uplink::egress(skb, &mut packet);
    finish(&packet, outcome, |_| None)
}

#[classifier]
pub fn from_pod(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    let mut packet = Packet::new(side::IN, skb.interface(), ethernet::LENGTH);
    let outcome = pod::from(skb, &mut packet);
    finish(&packet, outcome, |reason| reject::answer(skb, &packet, reason).then(|| skb.send_back_to_pod()))
}

#[classifier]
pub fn to_pod(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    let mut packet = Packet::new(side::OUT, skb.interface(), ethernet::LENGTH);
    let outcome = pod::to(skb, &mut packet);
    finish(&packet, outcome, |_| None)
}

/// The verdict of a tc program. `answer` may send something back in place of a dropped packet.
#[inline(always)]
fn finish(packet: &Packet, outcome: Outcome, answer: impl FnOnce(DropReason) -> Option<i32>) -> i32 {
    match outcome {
        Ok(Verdict::Pass) => TC_ACT_UNSPEC,
        Ok(Verdict::Sent(action)) => action,
        Err(reason) => {
            report(packet, reason);
            answer(reason).unwrap_or(TC_ACT_SHOT)
        }
    }
}

/// Rewrites the packet if its flow says so, and lets it go on.
#[inline(always)]
fn pass(skb: Skb, packet: &Packet, flow: &Flow) -> Outcome {
    if flow.has(Flow::TRANSLATED) {
        nat::rewrite(skb, packet, &flow.rewritten)?;
        count(Event::Translated);
    }
    Ok(Verdict::Pass)
}

/// Unless debug events were asked for at load time, the verifier removes the logging.
#[inline(never)]
fn report(packet: &Packet, reason: DropReason) {
    count_drop(reason);
    let tuple = &packet.key.tuple;
    debug!(
        (),
        "drop {} protocol {} [{:i}]:{} -> [{:i}]:{}",
        padded_label(reason),
        packet.key.protocol,
        tuple.source.octets,
        tuple.source_port.number,
        tuple.destination.octets,
        tuple.destination_port.number,
    );
}
