//! What becomes of a packet once a handler has decided: its rewriting, or its drop and the answer to its sender.

use aya_ebpf::bindings::{__sk_buff, TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_log_ebpf::debug;
use tidegate_common::{DropReason, Event, Flow, InterfaceIndex, side};

use crate::action::Action;
use crate::kernel::frame::{Frame, Skb};
use crate::kernel::maps::{count, count_drop};
use crate::kernel::{argument, global, padded_label};
use crate::packet::Packet;
use crate::{host_dnat, host_routing, nat, reject};

/// The packet's fwmark on a refusal from `to_pod`, which enters the node as if the pod had sent it. No pod can
/// forge it: a packet loses its fwmark when it leaves a network namespace.
pub const REFUSAL: u32 = u32::from_be_bytes(*b"tide");
/// The same, of a host-routed packet. netfilter would call it invalid.
pub const ROUTED_REFUSAL: u32 = REFUSAL + 1;

#[inline(always)]
pub fn return_code(result: Result<Action, DropReason>, packet: &mut Packet) -> i32 {
    match result {
        Ok(Action::Pass) => TC_ACT_UNSPEC,
        Ok(Action::Redirect(action)) => action,
        Err(reason) => {
            (packet.drop_reason, packet.is_dropped) = (reason, true);
            TC_ACT_SHOT
        }
    }
}

/// Counts a drop, and tells the sender if its reason calls for that.
#[inline(always)]
pub fn drop_packet(skb: Skb, packet: &Packet) -> i32 {
    drop_in_tc(skb.context().cast(), packet)
}

global! {
    pub fn drop_in_tc(context: *mut __sk_buff, packet: *const Packet) -> i32 {
        argument(packet).map_or(TC_ACT_SHOT, |packet| drop_and_answer(Skb::at(context), packet))
    }
}

#[inline(always)]
fn drop_and_answer(skb: Skb, packet: &Packet) -> i32 {
    report(packet);
    if !reject::answer(skb, packet) {
        return TC_ACT_SHOT;
    }
    match (packet.key.side, packet.pod) {
        (side::IN, InterfaceIndex::NONE) => skb.leave_by(skb.interface()),
        (side::IN, _) => skb.enter_pod(skb.interface()),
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
            skb.set_fwmark(if host_routing::has_brought(skb) { ROUTED_REFUSAL } else { REFUSAL });
            skb.arrive_on(skb.interface());
        }
    }
    TC_ACT_REDIRECT
}

/// Rewrites the packet if its flow says so, and lets it go on.
#[inline(always)]
pub fn pass(skb: Skb, packet: &Packet, flow: &Flow) -> Result<Action, DropReason> {
    if flow.has(Flow::TRANSLATED) {
        nat::rewrite(skb, packet, &flow.rewritten, false)?;
        if !host_routing::applies(flow.marks) {
            count(Event::Translated);
        }
    }
    if flow.has(Flow::REPLY) && flow.has(Flow::REPLY_BY_LOOPBACK) {
        return host_dnat::send_to_loopback(skb, packet);
    }
    Ok(Action::Pass)
}

/// Unless debug events were asked for at load time, the verifier removes the logging.
#[inline(never)]
pub fn report(packet: &Packet) {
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
