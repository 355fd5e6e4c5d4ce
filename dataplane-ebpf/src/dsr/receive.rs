//! The backend's node. A wrapped packet gets the flow that it would get if its client had sent it to this node, and the
//! ordinary handlers translate the replies.

use aya_ebpf::bindings::TC_ACT_REDIRECT;
use bytemuck::Zeroable;
use tidegate_common::dsr::{Event, tag};
use tidegate_common::{Backend, DropReason, Flow, Interface, InterfaceIndex, Port, Tuple, protocol};

use super::wrapping;
use crate::action::Action;
use crate::conntrack::{self, Found};
use crate::kernel::dsr::is_node;
use crate::kernel::frame::{Frame, Skb};
use crate::kernel::maps::{INTERFACES, Table, count_slot};
use crate::kernel::stack::Route;
use crate::packet::{Kind, Packet, Part};
use crate::parse::parse;
use crate::wire::Gre;
use crate::{forward, route, scheduler, service};

#[derive(Clone, Copy, PartialEq)]
pub enum Unwrapped {
    /// It is another tunnel's, or for another node.
    No,
    Packet,
    Announcement,
    Probe,
}

/// Leaves `packet` as the one inside, and its backend in `backend`.
#[inline(always)]
pub fn unwrap(skb: Skb, packet: &mut Packet, backend: &mut Backend) -> Result<Unwrapped, DropReason> {
    let mut header = Gre::zeroed();
    if !wrapping::header(skb, packet, &mut header) {
        return Ok(Unwrapped::No);
    }
    if header.tag.get() == tag::PROBE {
        return Ok(Unwrapped::Probe);
    }
    let overhead = wrapping::overhead(packet);
    let is_plain = u32::from(packet.transport - packet.network) + size_of::<Gre>() as u32 == overhead;
    if !is_plain || packet.part != Part::Whole || !is_node(&packet.key.tuple.source) {
        return Err(DropReason::SpoofedSource);
    }
    if leaves_node(skb, packet) {
        return Ok(Unwrapped::No);
    }
    (backend.address, backend.port) = (packet.key.tuple.destination, Port::from(header.port.get()));
    skb.remove_outer_headers(overhead)?;
    parse(skb, skb.ether_type(), packet).map_err(|_| DropReason::Malformed)?;
    if !packet.is_tcp_or_udp() || !packet.is_trackable() {
        return Err(DropReason::Malformed);
    }
    count_slot(Event::Unwrapped as u8);
    Ok(if header.tag.get() == tag::PACKET { Unwrapped::Packet } else { Unwrapped::Announcement })
}

#[inline(never)]
fn leaves_node(skb: Skb, packet: &Packet) -> bool {
    let (mut route, tuple) = (Route::zeroed(), &packet.key.tuple);
    route.find(skb, packet, tuple, Route::ANY_LENGTH).has_exit()
        && route::leaves_node(route.interface, &tuple.destination)
}

/// Fills in the flow of an unwrapped packet. Returns whether that is still to be opened.
#[inline(never)]
pub fn admit(skb: Skb, packet: &mut Packet, backend: &Backend, flow: &mut Flow) -> Result<bool, DropReason> {
    match conntrack::peek(packet, flow) {
        Found::Known => {
            let tuple = &flow.rewritten;
            let is_same = tuple.destination.is(&backend.address) && tuple.destination_port == backend.port;
            // An open connection keeps its backend, whatever another node has chosen.
            let is_settled = packet.key.protocol == protocol::TCP && packet.life.is_lasting();
            match conntrack::keeps_client(flow) {
                true if is_same || is_settled => return Ok(false),
                false if is_settled => return Err(DropReason::FlowInsertFailed),
                _ => packet.has_leftover = true,
            }
        }
        Found::Foreign => return Err(DropReason::FlowInsertFailed),
        Found::Leftover | Found::Nothing => {}
    }
    conntrack::begin(packet, flow);
    scheduler::send_to(backend, flow);
    if !service::accepts_wrapped(packet, flow) {
        return Err(DropReason::NoLocalBackend);
    }
    (flow.epoch, flow.marks) = (way_to_client(skb, packet).id, Flow::UNWRAPPED);
    if flow.arrival() == InterfaceIndex::NONE { Err(DropReason::NoRoute) } else { Ok(true) }
}

#[inline(never)]
fn way_to_client(skb: Skb, packet: &Packet) -> InterfaceIndex {
    let (mut route, mut reply) = (Route::zeroed(), Tuple::zeroed());
    packet.key.tuple.reverse_into(&mut reply);
    let has_exit = route.find(skb, packet, &reply, Route::ANY_LENGTH).has_exit();
    if has_exit && route::has_flag(route.interface, Interface::UPLINK) {
        route.interface
    } else {
        InterfaceIndex::NONE
    }
}

/// For a packet that has had its DNAT. One that came by a tunnel must arrive where the reverse path filter expects its
/// client. `None` if it is of no Service's flow.
#[inline(always)]
pub fn deliver(skb: Skb, packet: &mut Packet, flow: &mut Flow) -> Result<Option<Action>, DropReason> {
    if packet.kind == Kind::Loose || !conntrack::track_translated(packet, flow) {
        return Ok(None);
    }
    let device = Some(flow.arrival()).filter(|&it| it != packet.device).and_then(|it| INTERFACES.entry(&it));
    let Some(device) = device else { return Ok(Some(Action::Pass)) };
    forward::ensure_ethernet(skb, packet)?;
    skb.store::<[u16; 3]>(0, &device.read(|it| bytemuck::cast(it.mac)))?;
    skb.arrive_on(flow.arrival());
    Ok(Some(Action::Redirect(TC_ACT_REDIRECT)))
}
