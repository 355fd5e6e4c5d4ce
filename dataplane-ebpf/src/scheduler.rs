//! Picks a backend from a set: by a Maglev table, in turn, by its connections, or at random.

use bytemuck::Zeroable;
use tidegate_common::maglev::{self, CELLS_IN_ROW, RowKey, short};
use tidegate_common::{
    Affinity, AffinityKey, Backend, BackendSet, DropReason, Flow, Frontend, MemberKey, Port, SetId, SlotKey,
};

use crate::kernel::maps::{AFFINITY, BACKEND_MEMBERS, BACKEND_SETS, BACKEND_SLOTS, MAGLEV_ROWS, Table};
use crate::kernel::{global, loads, random_below};
use crate::packet::Packet;

/// Up to this many backends, all are compared. Of more, only a few at random, so that the cost stays flat.
const MOST_COMPARED: u32 = 16;
const SAMPLES: u32 = 4;

/// How to pick: the frontend's flags for that, and in the high half the client's Maglev cell.
#[derive(Clone, Copy)]
pub struct Method(u32);

impl Method {
    const SCHEDULERS: u32 = Frontend::ROUND_ROBIN | Frontend::LEAST_CONNECTION;
    /// The cell picks the slot, so that every packet of a connection gets the same while the set stays as it is.
    const BY_CELL: u32 = 1;
    const DRY_RUN: u32 = 2;

    #[inline(always)]
    pub fn of(packet: &Packet, frontend: &Frontend, is_outsider: bool) -> Self {
        let is_hashed = is_outsider && frontend.flags & Frontend::MAGLEV != 0;
        let hashed = if is_hashed { cell_of(packet, frontend) << 16 | Frontend::MAGLEV } else { 0 };
        Self(frontend.flags & Self::SCHEDULERS | hashed)
    }

    /// For an outside client whose later packets may find no record of the choice. With `has_record` they should.
    #[inline(always)]
    pub fn repeatable(packet: &Packet, frontend: &Frontend, has_record: bool) -> Self {
        let schedulers = if has_record { Self::SCHEDULERS } else { 0 };
        Self(
            frontend.flags & (Frontend::MAGLEV | schedulers)
                | Self::BY_CELL
                | cell_of(packet, frontend) << 16,
        )
    }

    #[inline(always)]
    fn has(self, flags: u32) -> bool {
        self.0 & flags != 0
    }

    #[inline(always)]
    fn cell(self) -> u32 {
        self.0 >> 16
    }
}

/// Under affinity all of a client's connections share a cell, and so a backend, on every node.
#[inline(never)]
fn cell_of(packet: &Packet, frontend: &Frontend) -> u32 {
    let tuple = &packet.key.tuple;
    maglev::cell(
        &tuple.source,
        if frontend.affinity_seconds == 0 { tuple.source_port } else { Port::zeroed() },
    )
}

/// Points `flow` at a backend of its set.
#[inline(always)]
pub fn choose(
    packet: &Packet,
    frontend: &Frontend,
    method: Method,
    flow: &mut Flow,
) -> Result<(), DropReason> {
    if frontend.affinity_seconds == 0 {
        pick(packet, method, flow)?;
    } else if !recall(packet, frontend.affinity_seconds, flow) {
        pick(packet, method, flow)?;
        remember(packet, flow);
    }
    if frontend.flags & Frontend::LEAST_CONNECTION != 0 {
        flow.marks |= Flow::COUNTED;
    }
    Ok(())
}

#[inline(always)]
pub fn send_to(backend: &Backend, flow: &mut Flow) {
    flow.rewritten.destination = backend.address;
    flow.rewritten.destination_port = backend.port;
}

/// Fails if the set has no table, or no room was found for this row of it.
#[inline(always)]
fn pick_by_table(cell: u32, flow: &mut Flow) -> bool {
    let (set, folded, mut slot) = (flow.set, cell % short::CELLS, 0);
    let [in_short, in_long] = [short::FIRST_ROW + folded / short::CELLS_IN_ROW, cell / CELLS_IN_ROW];
    (MAGLEV_ROWS.read_settled(&RowKey { set, row: in_short }, |row| slot = short::slot(row, folded))
        || MAGLEV_ROWS.read_settled(&RowKey { set, row: in_long }, |row| {
            slot = row.slots[(cell % CELLS_IN_ROW) as usize].into()
        }))
        && BACKEND_SLOTS.read_settled(&SlotKey { set, slot }, |backend| send_to(backend, flow))
}

#[inline(never)]
fn pick(packet: &Packet, method: Method, flow: &mut Flow) -> Result<(), DropReason> {
    if method.has(Frontend::MAGLEV) && pick_by_table(method.cell(), flow) {
        return Ok(());
    }
    let mut set = BackendSet::zeroed();
    if !BACKEND_SETS.read_settled(&{ flow.set }, |found| set = *found) {
        return Err(DropReason::BackendsChanging);
    }
    if set.count == 0 {
        return Err(if set.drop_when_empty == 0 {
            DropReason::NoBackend
        } else {
            DropReason::NoLocalBackend
        });
    }
    let slot = match method.has(Method::SCHEDULERS | Method::BY_CELL) {
        false => random_below(set.count),
        true => {
            schedule(flow.set.id, set.count, method.0 | if packet.is_dry_run { Method::DRY_RUN } else { 0 })
        }
    };
    let found =
        BACKEND_SLOTS.read_settled(&SlotKey { set: flow.set, slot }, |backend| send_to(backend, flow));
    if found { Ok(()) } else { Err(DropReason::BackendsChanging) }
}

global! {
    /// Returns a slot.
    pub fn schedule(set: u32, count: u32, method: u32) -> u32 {
        let (set, count, method) = (SetId { id: set }, count.max(1), Method(method));
        if method.has(Frontend::LEAST_CONNECTION) {
            return least_loaded(set, count);
        }
        if !method.has(Frontend::ROUND_ROBIN) {
            return method.cell() % count;
        }
        match loads::take_turn(set, (!method.has(Method::DRY_RUN)).into()) {
            Some(turn) => (turn % u64::from(count)) as u32,
            None => random_below(count),
        }
    }
}

/// The search starts at a random slot, so that nodes do not all favour the same one of equals.
#[inline(always)]
fn least_loaded(set: SetId, count: u32) -> u32 {
    let (first, is_exact, mut best) = (random_below(count), count <= MOST_COMPARED, u64::MAX);
    for turn in 0..MOST_COMPARED {
        if turn >= if is_exact { count } else { SAMPLES } {
            break;
        }
        let slot = if is_exact { (first + turn) % count } else { random_below(count) };
        best = best.min(load_of(set.id, slot) << 36 | u64::from(turn) << 32 | u64::from(slot));
    }
    best as u32
}

global! {
    /// A slot that has just gone has the most.
    pub fn load_of(set: u32, slot: u32) -> u64 {
        const MOST: u64 = (1 << 28) - 1;
        let mut key = MemberKey { set: SetId { id: set }, backend: Backend::zeroed() };
        let found = BACKEND_SLOTS.read_settled(&SlotKey { set: key.set, slot }, |backend| key.backend = *backend);
        if found { loads::connections(&key).min(MOST) } else { MOST }
    }
}

/// ClientIP affinity: the client's last backend, while that takes new connections.
#[inline(never)]
fn recall(packet: &Packet, seconds: u32, flow: &mut Flow) -> bool {
    let Some(entry) = AFFINITY.entry(&AffinityKey { set: flow.set, client: packet.key.tuple.source }) else {
        return false;
    };
    let member = MemberKey { set: flow.set, backend: entry.read(|last| last.backend) };
    let is_fresh = entry.read(|last| last.last_used) + seconds >= packet.now;
    let holds =
        is_fresh && BACKEND_MEMBERS.entry(&member).is_some_and(|found| found.read(|m| m.draining == 0));
    if holds {
        if !packet.is_dry_run {
            entry.change(|last| last.last_used = packet.now);
        }
        send_to(&member.backend, flow);
    }
    holds
}

#[inline(never)]
fn remember(packet: &Packet, flow: &Flow) {
    if !packet.is_dry_run {
        let key = AffinityKey { set: flow.set, client: packet.key.tuple.source };
        AFFINITY.put_recent(&key, &Affinity { backend: flow.member().backend, last_used: packet.now });
    }
}
