//! Connection tracking: finding a packet's flow, and keeping it up to date.

mod layout1;

mod open;
mod ports;
mod quota;
mod related;
mod state;
mod step;
mod store;
mod tcp;

pub use open::{begin, forget, open};
pub use quota::limit_rate;
pub use related::{
    Entered, could_clash, expects_reply, flags_at, has_moved, inherit, marks_of, only_holds_port,
    was_sent_direct,
};
use tidegate_common::progress::{FINISHED, REOPENING, SEEN};
use tidegate_common::table::{self, Life, Words};
use tidegate_common::{DropReason, Flow, InterfaceIndex, Tuple, protocol, side};

use self::step::Step;
use crate::kernel::table::{CURRENT, Shared};
use crate::packet::{Judged, Kind, Packet, Part};
use crate::wire::Tcp;
use crate::{parse, policy, service};

#[derive(Clone, Copy, PartialEq)]
pub enum Found {
    /// `flow` is filled in, and policy still allows it.
    Known,
    Nothing,
    /// A flow that no longer counts, and must go if a new one takes its key.
    Leftover,
    /// The flow is another veth's, and this hook needs none. At an uplink that is any local pod's flow.
    Foreign,
}

/// Looks the packet up. An ICMP error about no known flow becomes a loose packet.
#[inline(always)]
pub fn track(packet: &mut Packet, flow: &mut Flow) -> Result<Found, DropReason> {
    if packet.kind == Kind::Loose || packet.is_dry_run {
        return Ok(Found::Nothing);
    }
    let found = match read(packet, flow) {
        Some(record) => follow(packet, record, flow)?,
        None => Found::Nothing,
    };
    if found != Found::Known {
        (packet.judged, packet.has_leftover) = (Judged::No, found == Found::Leftover);
        if packet.kind == Kind::Error {
            packet.loosen();
        }
    }
    Ok(found)
}

/// For a connection that is about to get its flows.
#[inline(never)]
pub fn prefetch(tuple: &Tuple, protocol: u8) {
    table::prefetch(CURRENT, tuple, protocol);
}

#[inline(never)]
pub fn has_flow(packet: &Packet) -> bool {
    store::find(&packet.key, packet.now).is_some()
}

/// What [`track`] would find at an uplink, with no change to the flow.
#[inline(never)]
pub fn peek(packet: &mut Packet, flow: &mut Flow) -> Found {
    if read(packet, flow).is_none() {
        return Found::Nothing;
    }
    if flow.interface != InterfaceIndex::NONE && !flow.has(Flow::HOST_DNAT) {
        return Found::Foreign;
    }
    packet.has_leftover = is_superseded(packet, flow);
    if packet.has_leftover { Found::Leftover } else { Found::Known }
}

/// Whether a Service's flow at an uplink leads to a backend on this node, with no SNAT.
#[inline(always)]
pub fn keeps_client(flow: &Flow) -> bool {
    flow.is_balanced()
        && flow.interface == InterfaceIndex::NONE
        && !flow.has(Flow::DIRECT | Flow::SNAT_ON_EXIT | Flow::HOST_DNAT | Flow::REPLY)
}

/// Like [`track`], for a request that has had the DNAT of a flow that [keeps its client](keeps_client).
#[inline(never)]
pub fn track_translated(packet: &mut Packet, flow: &mut Flow) -> bool {
    let Some(found) = related::of_reverse(side::OUT, packet).filter(|found| found.is_reply) else {
        return false;
    };
    packet.life = found.life;
    let mut request = found;
    request.is_reply = false;
    if copy(request, flow).is_none() || !keeps_client(flow) {
        return false;
    }
    if packet.kind == Kind::Ordinary && packet.part != Part::LaterFragment {
        advance(packet, flow, found.record);
        layout1::write_back(found.record);
    }
    true
}

/// Fills in `flow`, and notes its life in the packet.
#[inline(never)]
fn read(packet: &mut Packet, flow: &mut Flow) -> Option<Shared> {
    let found = store::find(&packet.key, packet.now)?;
    packet.life = found.life;
    copy(found, flow)
}

#[inline(always)]
fn copy(found: store::Found, flow: &mut Flow) -> Option<Shared> {
    found.record.view(|record| record.read(found.life, found.is_reply, flow));
    found.is_still_there().then_some(found.record)
}

#[inline(always)]
fn follow(packet: &mut Packet, record: Shared, flow: &mut Flow) -> Result<Found, DropReason> {
    let at_pod = packet.pod != InterfaceIndex::NONE;
    let owner = if flow.has(Flow::HOST_DNAT) { InterfaceIndex::NONE } else { flow.interface };
    if owner != packet.pod {
        return Ok(if at_pod && !is_passing_through(packet, flow) {
            Found::Leftover
        } else {
            Found::Foreign
        });
    }
    if is_superseded(packet, flow) {
        return Ok(Found::Leftover);
    }
    if at_pod && has_turned_round(packet, flow) {
        packet.has_turned_round = true;
        return Ok(Found::Leftover);
    }
    packet.judged = Judged::AsBefore;
    if at_pod && (!policy::is_current(packet, flow) || is_late_syn(packet)) {
        match decide_again(packet, record, flow) {
            // Which end is the client was a guess, so the flow is decided again as a new one from this end.
            Err(_) if flow.has(Flow::PICKED_UP) => return Ok(Found::Leftover),
            // It was judged by the old connection's ends. A new one may have others.
            Err(_) if is_late_syn(packet) && !flow.has(Flow::REPLY) => return Ok(Found::Leftover),
            // A denied flow stays. Without it, the server's next packet would start one the other way.
            outcome => outcome?,
        }
    }
    if at_pod && policy::may_be_kept_lookup(packet, flow) {
        policy::flag_kept_lookup(packet, flow);
    }
    if !at_pod && has_new_arrival(packet, flow) {
        record.change(|record| record.epoch = packet.device.id);
    }
    if packet.kind != Kind::Error && packet.part != Part::LaterFragment {
        advance(packet, flow, record);
    }
    layout1::write_back(record);
    Ok(Found::Known)
}

#[inline(never)]
fn advance(packet: &Packet, flow: &Flow, record: Shared) {
    state::advance(&mut Step::of(packet, flow), record, packet.life);
}

/// Replies follow when a router moves a connection to another of the node's cards.
#[inline(always)]
fn has_new_arrival(packet: &Packet, flow: &Flow) -> bool {
    let is_request = packet.key.side == side::IN && !flow.has(Flow::REPLY) && packet.kind != Kind::Error;
    is_request && flow.arrival() != packet.device && flow.is_balanced()
}

/// A pod that routes for others sends a tuple past several veths. They would replace each other's flow at every
/// packet, so a veth that needs no flow leaves it alone.
#[inline(always)]
fn is_passing_through(packet: &Packet, flow: &Flow) -> bool {
    !flow.has(Flow::TRANSLATED | Flow::REPLY_BY_LOOPBACK | Flow::REPLY_BY_NODE)
        && flow.interface != InterfaceIndex::NONE
        && policy::is_unrestricted(packet)
        && !service::is_frontend(packet)
}

/// A SYN on an open connection. It may be forged, so the flow stays until the other end answers it.
#[inline(always)]
fn is_late_syn(packet: &Packet) -> bool {
    packet.kind == Kind::Opening && packet.key.protocol == protocol::TCP && packet.life.is_lasting()
}

/// Whether the client accepts a SYN from its server. Policy must then see the two the other way round.
#[inline(never)]
fn has_turned_round(packet: &Packet, flow: &Flow) -> bool {
    packet.tcp_flags & (Tcp::SYN | Tcp::ACK | Tcp::RST) == Tcp::SYN | Tcp::ACK
        && flow.received & REOPENING != 0
        && !flow.has(Flow::REPLY | Flow::TRANSLATED)
}

#[inline(always)]
fn decide_again(packet: &mut Packet, record: Shared, flow: &mut Flow) -> Result<(), DropReason> {
    // An open connection must not carry a new one past policy, in either direction.
    if is_late_syn(packet) {
        flow.flags &= !(Flow::REPLY | Flow::OLDER | Flow::PICKED_UP | Flow::EXEMPT);
    }
    let outcome = policy::decide(packet, flow);
    if is_late_syn(packet) {
        let is_reply = record.view(|record| record.request.side != packet.key.side);
        flow.flags |= if is_reply { Flow::REPLY } else { 0 };
    } else if outcome.is_ok() || !flow.has(Flow::PICKED_UP) {
        store_verdict(packet, record, flow);
    }
    outcome
}

/// A denied flow keeps its old epoch, so that no race with an older verdict can let it pass.
#[inline(never)]
fn store_verdict(packet: &mut Packet, record: Shared, flow: &Flow) {
    const DECIDED: u16 = Flow::DENIED | Flow::DNS;
    let differences = record.view(|old| {
        (old.rule.id ^ flow.rule.id)
            | (old.audited_rule.id ^ flow.audited_rule.id)
            | u32::from((old.marks ^ flow.marks) | (old.flags ^ flow.flags) & DECIDED)
            | u32::from(old.audit ^ flow.audit)
    });
    if record.life().generation != packet.life.generation {
        return;
    }
    if differences != 0 {
        record.change(|old| {
            (old.rule, old.audited_rule) = (flow.rule, flow.audited_rule);
            (old.marks, old.audit) = (flow.marks, flow.audit);
            old.flags = old.flags & !DECIDED | flow.flags & DECIDED;
        });
    }
    if !flow.has(Flow::DENIED) {
        record.change(|old| old.epoch = flow.epoch);
        packet.judged = if differences == 0 { Judged::AsBefore } else { Judged::Anew };
    }
    layout1::write_back(record);
}

/// Whether the packet starts a new connection although its tuple is known.
#[inline(never)]
fn is_superseded(packet: &Packet, flow: &Flow) -> bool {
    if packet.kind == Kind::Opening && (packet.life.is_closed() || flow.has(Flow::DENIED)) {
        return true;
    }
    if is_late_syn(packet) {
        // A backend that has gone cannot say that it has forgotten the connection.
        let is_unanswered = flow.sent & REOPENING != 0 && packet.life.idle(packet.now) > 0;
        let is_from_server = flow.has(Flow::REPLY) && !flow.has(Flow::PICKED_UP | Flow::OLDER);
        if !is_unanswered || is_from_server {
            return false;
        }
    }
    if packet.kind == Kind::Opening && flow.has(Flow::REPLY | Flow::PICKED_UP | Flow::OLDER) {
        return true;
    }
    if flow.has(Flow::REPLY) || !packet.can_start_connection() {
        return false;
    }
    if flow.is_balanced() {
        return !service::still_serves(flow);
    }
    // The Service may have come after the flow, or the socket that it yielded to may have gone.
    let has_just_yielded =
        flow.has(Flow::YIELDED) && flow.received & SEEN != 0 && packet.life.seen == packet.now;
    let is_entry = packet.key.side == side::IN
        || only_holds_port(packet, flow) && flow.rewritten.source.is(&packet.key.tuple.source);
    is_entry && !has_just_yielded && service::is_frontend(packet)
}

/// The result of the flow cache's one lookup.
pub enum Lookup {
    Unknown,
    /// `flow` is filled in.
    Known(Shared, Life),
    Unclear,
}

#[inline(always)]
pub fn lookup(packet: &Packet, flow: &mut Flow) -> Lookup {
    if store::is_in_two_places() {
        return Lookup::Unclear;
    }
    match table::candidate(CURRENT, &packet.key).and_then(|it| store::Found::at(it, &packet.key, packet.now))
    {
        Some(found) => copy(found, flow).map_or(Lookup::Unclear, |record| Lookup::Known(record, found.life)),
        None => Lookup::Unknown,
    }
}

/// Whether [`track`] would find the flow to hold as it is, so that [`keep_up`] does the rest.
#[inline(always)]
pub fn holds(packet: &Packet, flow: &Flow, life: Life) -> bool {
    if flow.interface != packet.pod || packet.kind == Kind::Opening {
        return false;
    }
    let is_judged = match packet.pod {
        InterfaceIndex::NONE => !has_new_arrival(packet, flow),
        _ => policy::is_current(packet, flow) && !policy::may_be_kept_lookup(packet, flow),
    };
    is_judged
        && match packet.key.protocol {
            // Only the handler reads the timestamp of a client that closes last.
            protocol::TCP if parse::may_have_timestamp(packet) => life.server & FINISHED == 0,
            protocol::TCP => packet.tcp_flags & Tcp::SYN == 0 || life.server & REOPENING == 0,
            _ if flow.has(Flow::REPLY) => true,
            _ if flow.is_balanced() => service::still_serves(flow),
            _ => !service::may_be_frontend(packet),
        }
}

#[inline(always)]
pub fn keep_up(packet: &Packet, flow: &Flow, record: Shared, life: Life) {
    let is_tcp = packet.key.protocol == protocol::TCP;
    let is_steady = match is_tcp {
        true => packet.tcp_flags & (Tcp::SYN | Tcp::FIN | Tcp::RST) == 0 && life.is_in_full_flow(),
        false => life.is_kept(),
    };
    if !is_steady {
        return state::advance(&mut Step::of(packet, flow), record, life);
    }
    if life.seen != packet.now {
        let mut new = life;
        new.seen = packet.now;
        // If it fails, another packet has just done the same.
        record.replace_life(life, new);
    }
    if is_tcp {
        tcp::follow_stream(&Step::of(packet, flow), record, true);
    }
}
