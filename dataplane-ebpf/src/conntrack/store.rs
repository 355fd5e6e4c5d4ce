//! Where flows are kept. While the agent moves them, from a table of another size or between layouts, there are two
//! places. A flow is entered in the second before it leaves the first, so the first is asked first.

use tidegate_common::table::{self, FlowRecord, Inserted, Life, State, Table, Words};
use tidegate_common::{FlowKey, Settings};

use super::{layout1, quota};
use crate::kernel::table::{CURRENT, Draft, OUTGOING, Shared, state};
use crate::kernel::{is_set, loads, order_reads};

pub type Found = table::Found<Shared>;

#[inline(always)]
fn has_flows(place: u32) -> bool {
    // In the order opposite to the agent's writes.
    state(|state| &state.active) == place || state(|state| &state.draining) == place
}

#[inline(always)]
fn uses_layout_1() -> bool {
    is_set(Settings::OUTGOING_FLOWS_PENDING) && has_flows(State::LAYOUT_1)
}

#[inline(always)]
fn uses_outgoing() -> bool {
    is_set(Settings::OUTGOING_FLOW_TABLE) && has_flows(OUTGOING.groups())
}

#[inline(always)]
pub fn is_in_two_places() -> bool {
    is_set(Settings::OUTGOING_FLOWS_PENDING | Settings::OUTGOING_FLOW_TABLE)
        && (uses_layout_1() || uses_outgoing())
}

#[inline(always)]
pub fn find(key: &FlowKey, now: u32) -> Option<Found> {
    Found::at(candidate(key, now)?, key, now)
}

#[inline(never)]
fn candidate(key: &FlowKey, now: u32) -> Option<Shared> {
    if uses_layout_1()
        && let Some(copy) = layout1::find(key, now)
    {
        return Some(copy);
    }
    if uses_outgoing()
        && let Some(record) = table::candidate(OUTGOING, key)
        && record.life().is_live(now)
    {
        return Some(record);
    }
    if is_set(Settings::OUTGOING_FLOWS_PENDING | Settings::OUTGOING_FLOW_TABLE) {
        order_reads();
    }
    table::candidate(CURRENT, key)
}

#[inline(always)]
pub fn insert(draft: &mut Draft, now: u32) -> Inserted {
    let is_active = |place| state(|state| &state.active) == place;
    if is_set(Settings::OUTGOING_FLOWS_PENDING) && is_active(State::LAYOUT_1) {
        layout1::insert(&draft.record, now)
    } else if is_set(Settings::OUTGOING_FLOW_TABLE) && is_active(OUTGOING.groups()) {
        table::insert(OUTGOING, &draft.record, now, &mut draft.search)
    } else {
        table::insert(CURRENT, &draft.record, now, &mut draft.search)
    }
}

/// Fails if a packet has changed the flow since it was found.
#[inline(never)]
pub fn end(record: Shared, life: Life) -> bool {
    if !record.replace_life(life, life.ended()) {
        return false;
    }
    if record.view(FlowRecord::is_counted) && life.is_open() {
        record.view(|record| loads::follow(record, false));
    }
    if life.is_kept() {
        quota::release(record);
    }
    layout1::write_back(record);
    true
}
