//! Flows in the two maps of layout 1, which hooks with the programs of that release share with ours.
//!
//! An entry is copied into a record, changed there like any other, and written back. Unless the loader says that
//! the maps are there, the verifier removes all this.

use tidegate_common::progress::{SEQUENCED, TALKING};
use tidegate_common::table::{FlowRecord, Inserted, State};
use tidegate_common::{Flow, FlowKey, Settings, protocol};

use super::step::Step;
use crate::kernel::is_set;
use crate::kernel::maps::{Entry, FLOWS, FLOWS_PENDING, Table};
use crate::kernel::table::{Copied, Shared, copied, state};
use crate::packet::same;

#[inline(always)]
fn entry(key: &FlowKey) -> Option<Entry<Flow>> {
    FLOWS.entry(key).or_else(|| FLOWS_PENDING.entry(key))
}

#[inline(never)]
pub fn find(key: &FlowKey, now: u32) -> Option<Shared> {
    let copied = copied()?;
    copied.key = *key;
    let entry = entry(&copied.key)?;
    entry.read(|flow| copied.flow = *flow);
    if copied.flow.deadline <= now {
        return None;
    }
    copied.record.import(key, &copied.flow, now);
    Some(copied.shared())
}

#[inline(always)]
fn copy_at(record: Shared) -> Option<&'static mut Copied> {
    let copied = is_set(Settings::OUTGOING_FLOWS_PENDING).then(copied)??;
    copied.shared().is(record).then_some(copied)
}

/// Layout 1 has no room for sequence numbers or a flow's age, so each packet's own numbers are trusted.
#[inline(always)]
pub fn trust(record: Shared, step: &mut Step) {
    let Some(Copied { record, .. }) = copy_at(record) else { return };
    if step.protocol != protocol::TCP {
        step.sent |= TALKING;
        return;
    }
    let (own, other) = (step.sequence, step.acknowledgement);
    record.next = if step.has(Flow::REPLY) { [other, own] } else { [own, other] };
    step.sent |= SEQUENCED;
    step.received |= SEQUENCED;
}

/// Does nothing unless the record is a copy.
#[inline(always)]
pub fn write_back(record: Shared) {
    if is_set(Settings::OUTGOING_FLOWS_PENDING) {
        write_half(record, false);
        write_half(record, true);
    }
}

#[inline(never)]
fn write_half(record: Shared, is_reply: bool) {
    let Some(Copied { record, flow, .. }) = copy_at(record) else { return };
    export(record, is_reply, flow);
    let key = record.key(is_reply);
    let entry = entry(key);
    // The other half may have been evicted, and its key taken since.
    if entry.is_some_and(|entry| !entry.read(|old| same(&old.rewritten, &flow.rewritten))) {
        return;
    }
    if let Some(entry) = entry {
        entry.change(|old| *old = *flow);
    }
    // Once the agent moves flows out, nothing may come back.
    if state(|state| &state.active) == State::LAYOUT_1 {
        if record.life.is_lasting() {
            FLOWS.put_new(key, flow);
        } else if entry.is_none() {
            FLOWS_PENDING.put_new(key, flow);
        }
    }
}

#[inline(never)]
fn export(record: &FlowRecord, is_reply: bool, flow: &mut Flow) {
    record.export(is_reply, flow);
}

#[inline(always)]
pub fn insert(record: &FlowRecord, now: u32) -> Inserted {
    if !insert_half(record, true, now) {
        return Inserted::Contested;
    }
    if insert_half(record, false, now) {
        return Inserted::Yes;
    }
    FLOWS_PENDING.delete(&record.reply);
    Inserted::Contested
}

#[inline(never)]
fn insert_half(record: &FlowRecord, is_reply: bool, now: u32) -> bool {
    let (Some(Copied { flow, .. }), key) = (copied(), record.key(is_reply)) else { return false };
    if let Some(old) = entry(key) {
        if old.read(|old| old.deadline > now) {
            return false;
        }
        FLOWS_PENDING.delete(key);
        FLOWS.delete(key);
    }
    export(record, is_reply, flow);
    FLOWS_PENDING.put_new(key, flow) && FLOWS_PENDING.contains(key)
}
