//! The stage of direct server return, which comes before the handler of an uplink's way in.

use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::bindings::{__sk_buff, TC_ACT_REDIRECT, TC_ACT_SHOT, xdp_md};
use bytemuck::Zeroable;
use tidegate_common::{Backend, DropReason, Family, Flow, InterfaceIndex, protocol, side};

use super::uplink::{is_for_node, parses};
use super::verdict::{drop_packet, pass, return_code};
use crate::action::Action;
use crate::conntrack::{self, Found};
use crate::dsr::receive::{self, Unwrapped};
use crate::dsr::send::{self, Sent};
use crate::flow_cache::MISS;
use crate::kernel::frame::{Frame, Head, Skb, Xdp};
use crate::kernel::global;
use crate::kernel::maps::with_workspace;
use crate::packet::{Kind, Packet};
use crate::parse::head::{TCP4, TCP6, UDP4, UDP6, kind_of, parse_as};
use crate::wire::ethernet;
use crate::{route, service};

global! {
    /// Returns the action, or [`MISS`] for the handler. With `has_no_flow`, the flow cache has looked for one.
    pub fn dsr_in_xdp(context: *mut xdp_md, device: u32, has_no_flow: u32) -> i32 {
        let (frame, device, has_no_flow) = (Xdp::at(context), InterfaceIndex { id: device }, has_no_flow != 0);
        let Some((family, protocol)) = Head::of(frame).and_then(|head| kind_of(head, head.load(ethernet::TYPE_OFFSET).ok()?)) else {
            return MISS;
        };
        match (family, protocol) {
            (Family::V4, protocol::TCP) => in_xdp::<TCP4>(frame, device, has_no_flow),
            (Family::V4, protocol::UDP) => in_xdp::<UDP4>(frame, device, has_no_flow),
            (Family::V6, protocol::TCP) => in_xdp::<TCP6>(frame, device, has_no_flow),
            (Family::V6, protocol::UDP) => in_xdp::<UDP6>(frame, device, has_no_flow),
            (_, protocol::SCTP) => MISS,
            _ => XDP_PASS as i32,
        }
    }
}

/// Like the flow cache, it takes only plain packets. tc has the rest.
#[inline(never)]
fn in_xdp<const HEAD: u32>(frame: Xdp, device: InterfaceIndex, has_no_flow: bool) -> i32 {
    let action = with_workspace(0, |packet, flow| {
        (packet.key.side, packet.device) = (side::IN, device);
        let Some(head) = parse_as::<_, HEAD>(frame, packet) else { return Some(XDP_PASS) };
        // The flow cache does not look for a SYN's flow.
        if (!has_no_flow || packet.kind == Kind::Opening) && conntrack::has_flow(packet) {
            return (packet.kind == Kind::Opening).then_some(XDP_PASS);
        }
        // A backend may have a frontend's address and port.
        if packet.kind != Kind::Opening && conntrack::expects_reply(side::OUT, packet) {
            return Some(XDP_PASS);
        }
        if route::is_decapsulated(frame, packet) {
            return Some(XDP_PASS);
        }
        send::in_xdp(head, packet, flow)
    });
    action.flatten().map_or(MISS, |action| action as i32)
}

global! {
    pub fn dsr_in_tc(context: *mut __sk_buff, has_no_flow: u32) -> i32 {
        let skb = Skb::at(context);
        let action = with_workspace(0, |packet, flow| {
            (packet.key.side, packet.device) = (side::IN, skb.interface());
            let outcome = in_tc(skb, packet, flow, has_no_flow != 0).transpose()?;
            let action = return_code(outcome, packet);
            Some(if packet.is_dropped { drop_packet(skb, packet) } else { action })
        });
        action.flatten().unwrap_or(MISS)
    }
}

#[inline(always)]
fn in_tc(
    skb: Skb,
    packet: &mut Packet,
    flow: &mut Flow,
    has_no_flow: bool,
) -> Result<Option<Action>, DropReason> {
    if skb.has_vlan_tag() || !is_for_node(skb, packet) || !parses(skb, packet) {
        return Ok(None);
    }
    let mut unwrapped = Unwrapped::No;
    let must_open = if packet.key.protocol == protocol::GRE {
        let mut backend = Backend::zeroed();
        unwrapped = receive::unwrap(skb, packet, &mut backend)?;
        match unwrapped {
            Unwrapped::No => return Ok(None),
            Unwrapped::Probe => return Ok(Some(Action::Redirect(TC_ACT_SHOT))),
            _ => receive::admit(skb, packet, &backend, flow)?,
        }
    } else {
        let found = if has_no_flow { Found::Nothing } else { conntrack::peek(packet, flow) };
        if !packet.is_tcp_or_udp() || matches!(found, Found::Known | Found::Foreign) {
            return Ok(None);
        }
        // A backend may have a frontend's address and port, so this comes first for all but a SYN.
        let may_be_frontend = service::may_be_frontend(packet);
        if !(may_be_frontend && packet.kind == Kind::Opening)
            && let Some(action) = receive::deliver(skb, packet, flow)?
        {
            return Ok(Some(action));
        }
        if !may_be_frontend {
            return Ok(has_no_flow.then_some(Action::Pass));
        }
        match send::in_tc(skb, packet, flow)? {
            Sent::Redirected => return Ok(Some(Action::Redirect(TC_ACT_REDIRECT))),
            Sent::Here => packet.is_trackable(),
            Sent::No => return Ok(None),
        }
    };
    if must_open {
        conntrack::open(skb, packet, flow)?;
    }
    // Unwrapped packets could not be told from those of the flow that has the client's port.
    if unwrapped != Unwrapped::No && flow.rewritten.source_port != packet.key.tuple.source_port {
        conntrack::forget(packet);
        return Err(DropReason::NoSourcePort);
    }
    if unwrapped == Unwrapped::Announcement {
        return Ok(Some(Action::Redirect(TC_ACT_SHOT)));
    }
    flow.flags |= Flow::TRANSLATED;
    pass(skb, packet, flow)?;
    packet.key.tuple = flow.rewritten;
    Ok(receive::deliver(skb, packet, flow)?.or(Some(Action::Pass)))
}
