//! The fast path of each hook. It serves plain TCP and UDP packets from their cached flow, and passes on those that
//! are not ours.
//!
//! It takes the same steps as the hook's handler, on a packet that stays in registers, and is compiled once for each
//! family and protocol. Any other packet is a miss, and reaches the handler unchanged.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use bytemuck::Zeroable;
use tidegate_common::table::Life;
use tidegate_common::{
    DropReason, Event, Family, Flow, Interface, InterfaceIndex, RuleId, audit, protocol, side,
};

use crate::conntrack::{self, Lookup};
use crate::dsr::send;
use crate::kernel::frame::{Frame, Head, Skb, Xdp};
use crate::kernel::maps::{count, count_drop};
use crate::kernel::table::Shared;
use crate::kernel::{dsr, rarely};
use crate::packet::{Kind, Packet};
use crate::parse::head::{TCP4, TCP6, UDP4, UDP6, kind_of, parse_as};
use crate::wire::{Be16, ethernet};
use crate::{forward, host_routing, nat, observe, route, service};

/// In place of an action, and above all of them.
pub const MISS: i32 = i32::MAX;
/// A miss on an uplink's way in, of a packet for which no flow was found.
pub const NO_FLOW: i32 = MISS - 1;
/// From a pod's hook: the packet has passed it, and is host-routed.
pub const ROUTE: i32 = MISS - 2;

pub trait Hook {
    type Frame: Frame;
    const SIDE: u8;

    /// The program's return code, or `None` for a miss.
    fn run<const HEAD: u32>(head: Head<Self::Frame, HEAD>, packet: &mut Packet) -> Option<i32>;
}

#[inline(always)]
fn try_at<H: Hook>(head: Head<H::Frame, UDP4>, ether_type: Be16, device: InterfaceIndex) -> Option<i32> {
    match kind_of(head, ether_type)? {
        (Family::V4, protocol::TCP) => Some(try_as::<H, TCP4>(head.frame(), device)),
        (Family::V4, protocol::UDP) => Some(try_as::<H, UDP4>(head.frame(), device)),
        (Family::V6, protocol::TCP) => Some(try_as::<H, TCP6>(head.frame(), device)),
        (Family::V6, protocol::UDP) => Some(try_as::<H, UDP6>(head.frame(), device)),
        _ => None,
    }
}

#[inline(never)]
fn try_as<H: Hook, const HEAD: u32>(frame: H::Frame, device: InterfaceIndex) -> i32 {
    let mut packet = Packet::BLANK;
    (packet.key.side, packet.device) = (H::SIDE, device);
    if let Some(head) = parse_as::<_, HEAD>(frame, &mut packet)
        && let Some(action) = H::run(head, &mut packet)
    {
        return action;
    }
    rarely::<MISS>()
}

#[inline(always)]
pub fn in_xdp(frame: Xdp, device: InterfaceIndex) -> i32 {
    Head::of(frame)
        .and_then(|head| try_at::<InXdp>(head, head.load(ethernet::TYPE_OFFSET).ok()?, device))
        .unwrap_or(MISS)
}

struct InXdp;

impl Hook for InXdp {
    type Frame = Xdp;
    const SIDE: u8 = side::IN;

    #[inline(always)]
    fn run<const HEAD: u32>(head: Head<Xdp, HEAD>, packet: &mut Packet) -> Option<i32> {
        const PASS: i32 = XDP_PASS as i32;
        let mut flow = Flow::zeroed();
        // A SYN of a known flow is left to tc in any case.
        let lookup =
            if packet.kind == Kind::Opening { Lookup::Unknown } else { conntrack::lookup(packet, &mut flow) };
        let (record, life) = match lookup {
            Lookup::Known(record, life) if flow.has(Flow::DIRECT) => (record, life),
            Lookup::Unknown
                if (packet.can_start_connection() || dsr::is_on()) && service::may_be_frontend(packet) =>
            {
                let may_be_known = dsr::is_on() && packet.kind != Kind::Opening;
                let action = if may_be_known { send::known_in_xdp(head, packet, &mut flow) } else { None };
                return Some(action.map_or_else(rarely::<NO_FLOW>, |action| action as i32));
            }
            Lookup::Unclear => return None,
            _ => return Some(rarely::<PASS>()),
        };
        if packet.ttl <= 1 || !conntrack::holds(packet, &flow, life) {
            return None;
        }
        let exit = forward::aim_by_cache(head, packet, &flow)?;
        conntrack::keep_up(packet, &flow, record, life);
        if let Err(reason) = nat::translate(head, packet, &flow.rewritten, true) {
            count_drop(reason);
            return Some(XDP_DROP as i32);
        }
        count(Event::ForwardedXdp);
        Some(exit as i32)
    }
}

#[inline(always)]
fn may_open(packet: &Packet) -> bool {
    packet.can_start_connection() && service::may_be_frontend(packet)
}

#[inline(always)]
pub fn in_tc<const SIDE: u8, const AT_POD: bool>(skb: Skb) -> i32 {
    let is_odd = if AT_POD {
        // A dry run.
        skb.interface() == InterfaceIndex::LOOPBACK
    } else {
        SIDE == side::IN && (!skb.is_for_device() || route::has_ipsec())
            || route::has_flag(skb.interface(), Interface::NO_ETHERNET | Interface::BRIDGE_PORT)
    };
    if is_odd || skb.has_vlan_tag() {
        return MISS;
    }
    try_skb::<InTc<SIDE, AT_POD>>(skb)
}

#[inline(always)]
pub fn try_skb<H: Hook<Frame = Skb>>(skb: Skb) -> i32 {
    Head::of(skb)
        .and_then(|head| try_at::<H>(head, Be16::new(skb.ether_type()), skb.interface()))
        .unwrap_or(MISS)
}

struct InTc<const SIDE: u8, const AT_POD: bool>;

impl<const SIDE: u8, const AT_POD: bool> Hook for InTc<SIDE, AT_POD> {
    type Frame = Skb;
    const SIDE: u8 = SIDE;

    #[inline(always)]
    fn run<const HEAD: u32>(head: Head<Skb, HEAD>, packet: &mut Packet) -> Option<i32> {
        let mut flow = Flow::zeroed();
        if AT_POD {
            packet.pod = packet.device;
            if packet.kind == Kind::Opening {
                return None;
            }
        }
        let (record, life) = match conntrack::lookup(packet, &mut flow) {
            Lookup::Unknown if !AT_POD => {
                if SIDE == side::IN && (dsr::is_on() || may_open(packet)) {
                    return Some(rarely::<NO_FLOW>());
                }
                let is_ours =
                    SIDE == side::OUT && (packet.can_start_connection() || service::may_be_frontend(packet));
                return (!is_ours).then(rarely::<TC_ACT_UNSPEC>);
            }
            Lookup::Known(record, life) => (record, life),
            _ => return None,
        };
        follow::<SIDE, AT_POD, HEAD>(head, packet, &flow, record, life)
    }
}

/// What a tc hook does with a packet of a known flow.
#[inline(always)]
pub fn follow<const SIDE: u8, const AT_POD: bool, const HEAD: u32>(
    head: Head<Skb, HEAD>,
    packet: &Packet,
    flow: &Flow,
    record: Shared,
    life: Life,
) -> Option<i32> {
    let (skb, is_leaving) = (head.frame(), !AT_POD && SIDE == side::OUT);
    let needs_handler = flow.has(Flow::DIRECT | Flow::HOST_DNAT | Flow::DNS)
        || flow.has(Flow::REPLY) && flow.has(Flow::REPLY_BY_LOOPBACK)
        || is_leaving
            && (packet.device == InterfaceIndex::LOOPBACK || route::is_off_return_path(flow, packet.device))
        || is_leaving && conntrack::has_moved(packet, flow) && !skb.is_from_node();
    if needs_handler || flow.audit != audit::NONE || !conntrack::holds(packet, flow, life) {
        return None;
    }
    conntrack::keep_up(packet, flow, record, life);
    if AT_POD {
        if flow.rule != RuleId::NONE {
            observe::count_for(flow.rule, packet.length);
        }
        observe::export_marks(skb, flow);
    }
    let is_from_pod = AT_POD && SIDE == side::IN;
    let passing = if is_from_pod && host_routing::applies(flow.marks) { ROUTE } else { TC_ACT_UNSPEC };
    Some(change(head, packet, flow, is_from_pod).map_err(count_drop).map_or(TC_ACT_SHOT, |()| passing))
}

#[inline(always)]
fn change<const HEAD: u32>(
    head: Head<Skb, HEAD>,
    packet: &Packet,
    flow: &Flow,
    is_from_pod: bool,
) -> Result<(), DropReason> {
    if flow.has(Flow::TRANSLATED) {
        nat::translate(head, packet, &flow.rewritten, false)?;
        if !host_routing::applies(flow.marks) {
            count(Event::Translated);
        }
    }
    if is_from_pod && forward::returns_by_node(flow.flags) {
        forward::address_to_node(head.frame())?;
    }
    Ok(())
}
