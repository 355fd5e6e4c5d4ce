//! Keeps a flow's two entries together, in whichever of the two maps they are.

use bytemuck::Zeroable;
use tidegate_common::{Event, Flow, FlowKey, InterfaceIndex};

use super::{quota, state};
use crate::kernel::maps::{Entry, FLOWS, FLOWS_PENDING, Table, count};
use crate::packet::{is_reverse, reverse};
use crate::shortcut;

#[inline(always)]
pub fn find(key: &FlowKey) -> Option<Entry<Flow>> {
    FLOWS.entry(key).or_else(|| FLOWS_PENDING.entry(key))
}

#[inline(always)]
pub fn partner_key(key: &FlowKey, flow: &Flow) -> FlowKey {
    let mut partner = FlowKey::zeroed();
    fill_partner_key(key, flow, &mut partner);
    partner
}

#[inline(never)]
fn fill_partner_key(key: &FlowKey, flow: &Flow, partner: &mut FlowKey) {
    reverse(&flow.rewritten, &mut partner.tuple);
    (partner.protocol, partner.side) = (key.protocol, flow.partner_side);
}

/// Where to put an entry.
#[derive(Clone, Copy)]
pub enum Place {
    /// Only if the key is free.
    NewPending,
    Pending,
    Confirmed,
}

/// Writes the other half of the entry `key`, `flow`.
#[inline(never)]
pub fn put_partner(key: &FlowKey, flow: &Flow, partner: &FlowKey, place: Place) -> bool {
    let mut other = *flow;
    reverse(&key.tuple, &mut other.rewritten);
    other.flags ^= Flow::REPLY;
    (other.sent, other.received, other.partner_side) = (flow.received, flow.sent, key.side);
    match place {
        Place::NewPending => FLOWS_PENDING.put_new(partner, &other),
        Place::Pending => FLOWS_PENDING.put(partner, &other),
        Place::Confirmed => FLOWS.put(partner, &other),
    }
}

/// Whether `other` is the second half of the entry at `key`, and not a later flow's.
#[inline(never)]
pub fn points_at(other: Entry<Flow>, key: &FlowKey) -> bool {
    other.read(|other| other.partner_side == key.side && is_reverse(&other.rewritten, &key.tuple))
}

#[inline(always)]
pub fn delete(key: &FlowKey) {
    FLOWS_PENDING.delete(key);
    quota::release(key);
}

/// Removes the entry at `key` with its partner.
#[inline(never)]
pub fn forget(key: &FlowKey) {
    let Some(entry) = find(key) else { return };
    let partner = entry.read(|flow| partner_key(key, flow));
    delete(key);
    if find(&partner).is_some_and(|other| points_at(other, key)) {
        delete(&partner);
    }
}

/// Puts back a pending entry's partner if it was evicted. Fails if another flow has taken its key.
#[inline(never)]
pub fn mend(key: &FlowKey, flow: &Flow) -> bool {
    let partner = partner_key(key, flow);
    match find(&partner) {
        Some(other) => points_at(other, key),
        None => {
            let is_back = put_partner(key, flow, &partner, Place::NewPending);
            shortcut::forget(&partner);
            is_back
        }
    }
}

/// Writes the verdict in `flow` to its entry, and for the table's readers to the partner. That keeps its
/// epoch, and so decides for itself. Returns whether the verdict is news.
#[inline(never)]
pub fn share_verdict(key: &FlowKey, entry: Entry<Flow>, flow: &Flow) -> bool {
    let differences = entry.read(|old| {
        (old.rule.id ^ flow.rule.id)
            | (old.audited_rule.id ^ flow.audited_rule.id)
            | u32::from((old.marks ^ flow.marks) | (old.flags ^ flow.flags) & Flow::DENIED)
            | u32::from(old.audit ^ flow.audit)
    });
    if differences == 0 {
        return false;
    }
    let take = |old: &mut Flow| {
        (old.rule, old.audited_rule, old.marks, old.audit) =
            (flow.rule, flow.audited_rule, flow.marks, flow.audit);
        old.flags = old.flags & !Flow::DENIED | flow.flags & Flow::DENIED;
    };
    entry.change(take);
    if let Some(other) = find(&partner_key(key, flow)).filter(|&other| points_at(other, key)) {
        other.change(take);
    }
    true
}

/// Records the device that a flow's requests now come in by.
#[inline(never)]
pub fn note_arrival(key: &FlowKey, flow: &Flow, device: InterfaceIndex) {
    let partner = partner_key(key, flow);
    if let (Some(entry), Some(other)) = (find(key), find(&partner))
        && points_at(other, key)
    {
        entry.change(|entry| entry.epoch = device.id);
        other.change(|other| other.epoch = device.id);
        shortcut::forget(&partner);
    }
}

/// Tells the partner of an entry's progress, and moves both to the map that they now belong in.
#[inline(never)]
pub fn settle(key: &FlowKey, flow: &Flow, confirmed: bool) {
    let partner = partner_key(key, flow);
    if let Some(other) = find(&partner) {
        if !points_at(other, key) {
            return;
        }
        other.change(|other| (other.received, other.deadline) = (flow.sent, flow.deadline));
    }
    if state::is_established(flow) == confirmed {
        return;
    }
    if confirmed {
        put_partner(key, flow, &partner, Place::Pending);
        FLOWS_PENDING.put(key, flow);
        quota::release(&partner);
        quota::release(key);
    } else if !quota::has_room(key, flow) {
        count(Event::FlowQuotaReached);
    } else if put_partner(key, flow, &partner, Place::Confirmed) && FLOWS.put(key, flow) {
        quota::charge(key, flow);
    } else {
        FLOWS.delete(&partner);
        count(Event::FlowTableFull);
    }
    // After a promotion the pending copies are left to age out. Deleting them could hide the flow from a
    // program that has just missed it in `flows`.
}
