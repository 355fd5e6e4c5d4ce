//! The first try at each hook, for the packets that most traffic is made of: those in the middle of a known flow,
//! and those that are not ours.
//!
//! It takes the same steps as the hook's handler, on a packet that stays in registers, and is compiled once for each
//! family. What needs more than that goes the long way, unchanged.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use bytemuck::Zeroable;
use tidegate_common::{DropReason, Event, Family, Flow, Interface, InterfaceIndex, RuleId, audit, side};

use crate::conntrack::{self, Glance};
use crate::kernel::frame::{Frame, Head, Skb, Xdp};
use crate::kernel::maps::{count, count_drop};
use crate::packet::Packet;
use crate::wire::{Be16, Ipv4, Ipv6, Udp, ethernet};
use crate::{forward, nat, observe, parse, route, route_cache, service};

/// What a function that is not inlined returns in place of `None`. No action has this number.
const LONG_WAY: i32 = i32::MAX;

/// The bytes of the shortest plain packet, which stand for its family.
const V4: u32 = ethernet::LENGTH + (size_of::<Ipv4>() + size_of::<Udp>()) as u32;
const V6: u32 = ethernet::LENGTH + (size_of::<Ipv6>() + size_of::<Udp>()) as u32;

#[inline(always)]
fn read<F: Frame, const HEAD: u32>(head: Head<F, HEAD>, side: u8, packet: &mut Packet) -> Option<()> {
    packet.family = if HEAD == V4 { Family::V4 } else { Family::V6 };
    (packet.key.side, packet.device) = (side, head.interface());
    parse::plain(head, packet)
}

/// The program's verdict, unless the packet must go the long way.
#[inline(always)]
pub fn in_xdp(frame: Xdp) -> Option<u32> {
    #[inline(never)]
    fn try_as<const HEAD: u32>(frame: Xdp) -> i32 {
        Head::of(frame).and_then(try_in_xdp::<HEAD>).map_or(LONG_WAY, |action| action as i32)
    }
    let action = match frame.load::<Be16>(ethernet::TYPE_OFFSET).ok()? {
        found if found == Be16::new(ethernet::IPV4) => try_as::<V4>(frame),
        found if found == Be16::new(ethernet::IPV6) => try_as::<V6>(frame),
        _ => return None,
    };
    (action != LONG_WAY).then_some(action as u32)
}

#[inline(always)]
fn try_in_xdp<const HEAD: u32>(head: Head<Xdp, HEAD>) -> Option<u32> {
    let (mut packet, mut flow) = (Packet::BLANK, Flow::zeroed());
    read(head, side::IN, &mut packet)?;
    let (record, life) = match conntrack::glance(&packet, &mut flow) {
        Glance::Unknown => return (!may_open(&packet)).then_some(XDP_PASS),
        Glance::Known(..) if !flow.has(Flow::DIRECT) => return Some(XDP_PASS),
        Glance::Known(record, life) => (record, life),
        Glance::Unclear => return None,
    };
    if packet.ttl <= 1 || !conntrack::keep_up(&packet, &flow, record, life) {
        return None;
    }
    let exit = route_cache::aim(head, &packet, &flow)?;
    if let Err(reason) = nat::translate(head, &packet, &flow.rewritten, true) {
        count_drop(reason);
        return Some(XDP_DROP);
    }
    count(Event::ForwardedXdp);
    Some(head.frame().send_by(exit))
}

#[inline(always)]
fn may_open(packet: &Packet) -> bool {
    packet.can_start_connection() && service::may_be_frontend(packet)
}

#[inline(always)]
pub fn in_tc<const SIDE: u8, const AT_POD: bool>(skb: Skb) -> Option<i32> {
    #[inline(never)]
    fn try_as<const HEAD: u32, const SIDE: u8, const AT_POD: bool>(skb: Skb) -> i32 {
        Head::of(skb).and_then(try_in_tc::<HEAD, SIDE, AT_POD>).unwrap_or(LONG_WAY)
    }
    let is_odd = if AT_POD {
        // A dry run.
        skb.interface() == InterfaceIndex::LOOPBACK
    } else {
        SIDE == side::IN && (!skb.is_for_device() || route::has_ipsec())
            || route::has_flag(skb.interface(), Interface::NO_ETHERNET | Interface::BRIDGE_PORT)
    };
    let action = match skb.ether_type() {
        _ if is_odd || skb.has_vlan_tag() => return None,
        ethernet::IPV4 => try_as::<V4, SIDE, AT_POD>(skb),
        ethernet::IPV6 => try_as::<V6, SIDE, AT_POD>(skb),
        _ => return None,
    };
    (action != LONG_WAY).then_some(action)
}

#[inline(always)]
fn try_in_tc<const HEAD: u32, const SIDE: u8, const AT_POD: bool>(head: Head<Skb, HEAD>) -> Option<i32> {
    let (skb, mut packet, mut flow) = (head.frame(), Packet::BLANK, Flow::zeroed());
    read(head, SIDE, &mut packet)?;
    if AT_POD {
        packet.pod = packet.device;
    }
    let (record, life) = match conntrack::glance(&packet, &mut flow) {
        Glance::Unknown if !AT_POD => {
            let is_ours = match SIDE {
                side::IN => may_open(&packet),
                _ => packet.can_start_connection() || service::may_be_frontend(&packet),
            };
            return (!is_ours).then_some(TC_ACT_UNSPEC);
        }
        Glance::Known(record, life) => (record, life),
        _ => return None,
    };
    let is_leaving = !AT_POD && SIDE == side::OUT;
    let is_redirected = flow.has(Flow::DIRECT | Flow::DETOUR)
        || flow.has(Flow::REPLY) && flow.has(Flow::REPLY_BY_LOOPBACK)
        || is_leaving && (packet.device == InterfaceIndex::LOOPBACK || route::strays(&flow, packet.device));
    if is_redirected || flow.audit != audit::NONE || !conntrack::keep_up(&packet, &flow, record, life) {
        return None;
    }
    if AT_POD {
        if flow.rule != RuleId::NONE {
            observe::count_for(flow.rule, packet.length);
        }
        observe::copy_marks(skb, &flow);
    }
    let is_from_pod = AT_POD && SIDE == side::IN;
    Some(change(skb, &packet, &flow, is_from_pod).map_err(count_drop).map_or(TC_ACT_SHOT, |()| TC_ACT_UNSPEC))
}

#[inline(always)]
fn change(skb: Skb, packet: &Packet, flow: &Flow, is_from_pod: bool) -> Result<(), DropReason> {
    if flow.has(Flow::TRANSLATED) {
        nat::translate(skb, packet, &flow.rewritten, false)?;
        count(Event::Translated);
    }
    if is_from_pod && forward::returns_by_node(flow.flags) {
        forward::address_to_node(skb)?;
    }
    Ok(())
}
