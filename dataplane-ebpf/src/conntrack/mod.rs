//! The flow table: finding a packet's flow, and keeping it up to date.

mod open;
mod pair;
mod quota;
mod state;

pub use open::{Entered, begin, could_clash, inherit, open};
pub use pair::note_arrival;
pub use quota::pace;
use tidegate_common::{DropReason, Flow, InterfaceIndex, progress, protocol, side};

use crate::kernel::maps::{Entry, FLOWS, FLOWS_PENDING, Table};
use crate::packet::{Judged, Kind, Packet, Part, Precedent};
use crate::{policy, service};

#[derive(Clone, Copy, PartialEq)]
pub enum Found {
    /// `flow` is filled in, and policy still allows it.
    Known,
    Nothing,
    /// An entry that no longer counts, and must go if a new flow takes its key.
    Leftover,
    /// The entry is another veth's, and this hook needs none. At an uplink that is any local pod's flow.
    Foreign,
}

/// Looks the packet up. An ICMP error about no known flow becomes a loose packet.
#[inline(always)]
pub fn track(packet: &mut Packet, flow: &mut Flow) -> Result<Found, DropReason> {
    if packet.kind == Kind::Loose || packet.is_dry_run {
        return Ok(Found::Nothing);
    }
    let confirmed = FLOWS.entry(&packet.key);
    let found = match confirmed.or_else(|| FLOWS_PENDING.entry(&packet.key)) {
        Some(entry) => follow(packet, entry, confirmed.is_some(), flow)?,
        None if packet.pod == InterfaceIndex::NONE => {
            packet.precedent = Precedent::NotOurs;
            Found::Nothing
        }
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

#[inline(always)]
fn follow(
    packet: &mut Packet,
    entry: Entry<Flow>,
    confirmed: bool,
    flow: &mut Flow,
) -> Result<Found, DropReason> {
    entry.read(|found| *flow = *found);
    let at_pod = packet.pod != InterfaceIndex::NONE;
    if flow.deadline <= packet.now {
        return Ok(Found::Leftover);
    }
    let owner = if flow.has(Flow::DETOUR) { InterfaceIndex::NONE } else { flow.interface };
    if owner != packet.pod {
        return Ok(if at_pod && !is_passing_through(packet, flow) {
            Found::Leftover
        } else {
            Found::Foreign
        });
    }
    if is_superseded(packet, flow) || !(confirmed || pair::mend(&packet.key, flow)) {
        return Ok(Found::Leftover);
    }
    packet.judged = Judged::AsBefore;
    if at_pod && !policy::is_current(packet, flow) {
        match decide_again(packet, entry, flow) {
            // Which end is the client was a guess, so the other end gets its chance.
            Err(_) if flow.has(Flow::PICKED_UP) => return Ok(Found::Leftover),
            // A denied entry stays. Without it, the server's next packet would start a flow the other way.
            outcome => outcome?,
        }
    }
    if packet.kind != Kind::Error && state::advance(packet, flow, confirmed) {
        entry.change(|entry| (entry.sent, entry.deadline) = (flow.sent, flow.deadline));
        pair::settle(&packet.key, flow, confirmed);
    } else if confirmed && packet.part == Part::Whole {
        packet.precedent = Precedent::Settled;
    }
    Ok(Found::Known)
}

/// A pod that routes for others sends a tuple past several veths. They would take its entry from each other
/// at every packet, so one that has no use for it leaves it.
#[inline(always)]
fn is_passing_through(packet: &Packet, flow: &Flow) -> bool {
    !flow.has(Flow::TRANSLATED | Flow::REPLY_BY_LOOPBACK | Flow::REPLY_BY_NODE)
        && flow.interface != InterfaceIndex::NONE
        && policy::is_unrestricted(packet)
        && !service::is_frontend(packet)
}

/// The flags of the live entry that the packet has on `side`, or 0.
#[inline(never)]
pub fn flags_at(side: u8, packet: &mut Packet) -> u16 {
    let own_side = core::mem::replace(&mut packet.key.side, side);
    let entry = pair::find(&packet.key);
    packet.key.side = own_side;
    entry.map_or(0, |entry| entry.read(|flow| if flow.deadline > packet.now { flow.flags } else { 0 }))
}

/// A denied entry keeps its old epoch, so each of its packets comes here.
#[inline(always)]
fn decide_again(packet: &mut Packet, entry: Entry<Flow>, flow: &mut Flow) -> Result<(), DropReason> {
    let outcome = policy::decide(packet, flow);
    if outcome.is_err() && flow.has(Flow::PICKED_UP) {
        return outcome;
    }
    if !pair::share_verdict(&packet.key, entry, flow) && outcome.is_ok() {
        packet.judged = Judged::AsBefore;
    }
    if outcome.is_ok() {
        entry.change(|entry| entry.epoch = flow.epoch);
    }
    outcome
}

/// Whether the packet starts a new connection although its tuple is known.
#[inline(always)]
fn is_superseded(packet: &Packet, flow: &Flow) -> bool {
    if packet.kind == Kind::Opening {
        // An open connection's entry must not carry a new one in the other direction past policy.
        let ended = (flow.sent | flow.received) & (progress::FINISHED | progress::RESET) != 0;
        if ended || flow.has(Flow::REPLY | Flow::PICKED_UP) {
            return true;
        }
    }
    if flow.has(Flow::REPLY) || !packet.can_start_connection() {
        return false;
    }
    if service::is_balanced(flow) {
        return !service::still_serves(flow);
    }
    // The Service may have come after the flow. A UDP client on a fixed port would never notice.
    let worth_asking =
        flow.received == 0 || (packet.key.protocol == protocol::UDP && state::is_due(packet, flow));
    packet.key.side == side::IN && worth_asking && service::is_frontend(packet)
}
