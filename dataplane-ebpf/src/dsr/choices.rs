//! The balancing node's memory of backends. A connection that finds no room there still works: its backend then follows
//! from its client alone, and so changes only with the set.

use aya_ebpf::bindings::{__sk_buff, xdp_md};
use bytemuck::Zeroable;
use tidegate_common::dsr::{Bucket, Choice, Event, phase};
use tidegate_common::table::{Life, Table as _, hash};
use tidegate_common::{Address, DropReason, Flow, Frontend, protocol};

use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::maps::{count_slot, write_turn};
use crate::kernel::table::CURRENT;
use crate::kernel::{argument, argument_mut, dsr, global, loads, read_link, replace_link, write_link};
use crate::packet::{Kind, Packet, Part};
use crate::scheduler::{self, Method};
use crate::service;
use crate::wire::Tcp;

const WAYS: usize = size_of::<Bucket>() / size_of::<Choice>();
/// Values of [`Choice::hash`].
const UNUSED: u64 = 0;
const CLAIMED: u64 = 1;
/// In place of a place.
const NOT_DIRECT: usize = WAYS + 1;
const CHANGING: usize = WAYS + 2;

/// What a place is worth. A SYN takes only one below `IDLE`, so a flood of them evicts no open connection.
const VOID: u32 = 0;
const STALLED: u32 = 1;
/// Its client may still wait for an answer.
const CLOSED: u32 = 2;
const IDLE: u32 = 3;
const OPENING: u32 = 4;
const OPEN: u32 = 5;

/// The record of a packet's backend, if there was room for one.
pub struct Chosen(Option<&'static mut Choice>);

#[inline(always)]
fn hash_of(packet: &Packet) -> u64 {
    hash(&packet.key, CURRENT.seed()) | (CLAIMED + 1)
}

/// Points `flow` at the backend that the packet's connection has.
#[inline(always)]
pub fn recall(packet: &Packet, flow: &mut Flow) -> Option<Chosen> {
    let hash = hash_of(packet);
    let bucket = dsr::bucket(hash)?;
    let place = find_choice(bucket, hash) as usize;
    (place < WAYS).then_some(())?;
    let choice = at(bucket, place);
    follow(choice, hash, packet, flow).then_some(Chosen(Some(choice)))
}

/// Points `flow` at the packet's backend, and changes nothing the second time. `None` if it gets no direct return.
#[inline(always)]
pub fn choose<F: Frame>(frame: F, packet: &Packet, flow: &mut Flow) -> Result<Option<Chosen>, DropReason> {
    let hash = hash_of(packet);
    let Some(bucket) = dsr::bucket(hash) else { return Ok(None) };
    let known = find_choice(bucket, hash) as usize;
    if known < WAYS && follow(at(bucket, known), hash, packet, flow) {
        return Ok(Some(Chosen(Some(at(bucket, known)))));
    }
    let outcome = match F::IS_XDP {
        true => choose_in_xdp(frame.context().cast(), packet, flow, bucket, hash),
        false => choose_in_tc(frame.context().cast(), packet, flow, bucket, hash),
    };
    match outcome as usize {
        NOT_DIRECT => Ok(None),
        CHANGING => Err(DropReason::BackendsChanging),
        place => Ok(Some(Chosen((place < WAYS).then(|| at(bucket, place))))),
    }
}

global! {
    pub fn choose_in_xdp(context: *mut xdp_md, packet: *const Packet, flow: *mut Flow, bucket: *mut Bucket, hash: u64) -> u32 {
        choose_anew(Xdp::at(context), packet, flow, bucket, hash).unwrap_or(NOT_DIRECT) as u32
    }
}

global! {
    pub fn choose_in_tc(context: *mut __sk_buff, packet: *const Packet, flow: *mut Flow, bucket: *mut Bucket, hash: u64) -> u32 {
        choose_anew(Skb::at(context), packet, flow, bucket, hash).unwrap_or(NOT_DIRECT) as u32
    }
}

/// Returns the place of the choice, one past the end if it has none, or [`CHANGING`].
#[inline(always)]
fn choose_anew(
    frame: impl Frame,
    packet: *const Packet,
    flow: *mut Flow,
    bucket: *mut Bucket,
    hash: u64,
) -> Option<usize> {
    let (packet, flow, bucket) = (argument(packet)?, argument_mut(flow)?, argument_mut(bucket)?);
    let mut frontend = Frontend::zeroed();
    let is_direct = packet.tcp_flags & (Tcp::SYN | Tcp::ACK) != Tcp::SYN | Tcp::ACK
        && !dsr::own_address(packet.is_ipv6())?.is(&Address::NONE)
        && service::find_for_dsr(frame, packet, &mut frontend);
    is_direct.then_some(())?;
    let place = match find_choice(bucket, hash) as usize {
        _ if !packet.is_trackable() => WAYS,
        WAYS => {
            find_room(bucket, packet.now, if packet.can_start_connection() { IDLE } else { OPEN }) as usize
        }
        own => own,
    };
    flow.set = frontend.external_set;
    let method = Method::repeatable(packet, &frontend, place < WAYS && packet.can_start_connection());
    match scheduler::choose(packet, &frontend, method, flow) {
        Ok(()) if place < WAYS && record(at(bucket, place), hash, packet, flow) => Some(place),
        Ok(()) => Some(WAYS),
        Err(DropReason::BackendsChanging) => Some(CHANGING),
        // The handler refuses the client.
        Err(_) => None,
    }
}

/// Linux 6.1 forgets the bounds of a place that waits on the stack.
#[inline(always)]
fn at(bucket: &mut Bucket, place: usize) -> &mut Choice {
    &mut bucket[core::hint::black_box(place) % WAYS]
}

global! {
    /// Its place in the bucket, or one past the end.
    pub fn find_choice(bucket: *const Bucket, hash: u64) -> u64 {
        argument(bucket).and_then(|it| it.iter().position(|it| it.hash == hash || it.hash == UNUSED).filter(|&place| it[place % WAYS].hash == hash)).unwrap_or(WAYS) as u64
    }
}

global! {
    /// The cheapest place that is worth less than `bound`, and of equals the longest silent. Else one past the end.
    pub fn find_room(bucket: *const Bucket, now: u32, bound: u32) -> u64 {
        let (Some(bucket), mut cheapest) = (argument(bucket), u64::from(bound) << 32) else { return WAYS as u64 };
        for (place, choice) in (0..).zip(bucket) {
            let worth = worth(choice, now);
            if worth == VOID {
                return place;
            }
            cheapest = cheapest.min(u64::from(worth) << 32 | u64::from(choice.seen) << 3 & 0xffff_ffff | place);
        }
        if cheapest >> 32 < bound.into() { cheapest % WAYS as u64 } else { WAYS as u64 }
    }
}

#[inline(always)]
fn worth(choice: &Choice, now: u32) -> u32 {
    let is_quiet = choice.idle(now) >= Life::QUIET;
    match choice.phase {
        phase::VOID => VOID,
        phase::CLOSED if is_quiet => CLOSED,
        phase::OPEN if choice.is_open(now) => OPEN,
        phase::OPEN if choice.protocol == protocol::TCP => IDLE,
        _ if is_quiet => STALLED,
        _ => OPENING,
    }
}

/// Returns whether the choice holds for this packet. If not, it is void.
#[inline(always)]
fn follow(choice: &mut Choice, hash: u64, packet: &Packet, flow: &mut Flow) -> bool {
    flow.set = choice.set;
    scheduler::send_to(&choice.backend, flow);
    if choice.phase == phase::VOID || read_link(&choice.hash) != hash {
        return false;
    }
    if !packet.can_start_connection() {
        return true;
    }
    let turn = write_turn() as u8;
    let is_unchanged = choice.turn == turn && choice.seen == packet.now;
    choice.turn = turn;
    let holds = choice.is_open(packet.now) && (is_unchanged || service::still_serves(flow));
    if !holds {
        end(choice, phase::VOID, packet.now);
    }
    holds
}

#[inline(always)]
fn record(choice: &mut Choice, hash: u64, packet: &Packet, flow: &Flow) -> bool {
    let old = choice.hash;
    if old == CLAIMED || !replace_link(&mut choice.hash, old, CLAIMED) {
        return false;
    }
    end(choice, phase::CHOSEN, packet.now);
    (choice.set, choice.backend.address, choice.backend.port) =
        (flow.set, flow.rewritten.destination, flow.rewritten.destination_port);
    (choice.seen, choice.protocol, choice.turn) = (packet.now, packet.key.protocol, 1);
    if flow.marks & Flow::COUNTED != 0 {
        choice.is_counted = 1;
        loads::open(choice.member());
    }
    write_link(&mut choice.hash, hash);
    true
}

#[inline(always)]
fn end(choice: &mut Choice, phase: u8, now: u32) {
    if choice.is_counted != 0 {
        uncount(choice, now);
    }
    choice.phase = phase;
}

/// The agent takes one that has timed out off the count.
#[inline(never)]
fn uncount(choice: &mut Choice, now: u32) {
    choice.is_counted = 0;
    if choice.is_open(now) {
        loads::close(choice.member());
    }
}

impl Chosen {
    /// Whether the backend's node may not know the connection.
    #[inline(always)]
    pub fn needs_wrapping(&self, packet: &Packet) -> bool {
        packet.is_trackable()
            && (packet.can_start_connection() || self.0.as_ref().is_none_or(|it| it.phase == phase::CHOSEN))
    }

    /// For a backend on this node, whose flow takes over the count.
    #[inline(always)]
    pub fn hand_over(self, packet: &Packet, flow: &mut Flow) {
        if let Some(choice) = self.0 {
            flow.marks |= if choice.is_counted != 0 { Flow::COUNTED } else { 0 };
            end(choice, phase::VOID, packet.now);
        }
    }

    #[inline(always)]
    pub fn note_sent(self, packet: &Packet) {
        match self.0 {
            None => count_slot(Event::Stateless as u8),
            Some(choice)
                if choice.phase == phase::OPEN && choice.seen == packet.now && !is_closing(packet) => {}
            Some(choice) => advance(choice, packet),
        }
    }
}

#[inline(always)]
fn is_closing(packet: &Packet) -> bool {
    packet.tcp_flags & (Tcp::FIN | Tcp::RST) != 0
}

#[inline(always)]
fn advance(choice: &mut Choice, packet: &Packet) {
    if packet.kind == Kind::Error || packet.part == Part::LaterFragment {
        return;
    }
    if is_closing(packet) {
        end(choice, phase::CLOSED, packet.now);
    } else if choice.is_counted != 0 && !choice.is_open(packet.now) {
        uncount(choice, packet.now);
    }
    choice.phase = match choice.phase {
        phase::CHOSEN => phase::OPENING,
        // Only a forged FIN or reset is followed by data.
        phase::CLOSED if is_closing(packet) || packet.sequence_span() == 0 => phase::CLOSED,
        phase::OPENING | phase::UNANSWERED if packet.kind == Kind::Opening => phase::UNANSWERED,
        phase::OPENING if packet.key.protocol == protocol::UDP && choice.seen == packet.now => phase::OPENING,
        _ => phase::OPEN,
    };
    choice.seen = packet.now;
}
