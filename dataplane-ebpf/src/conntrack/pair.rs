//! Keeps a flow's two entries together, in whichever of the two maps they are.

use tidegate_common::{Event, Flow, FlowKey};

use super::state;
use crate::kernel::maps::{Entry, FLOWS, FLOWS_PENDING, Table, count};
use crate::packet::{reversed, same};

#[inline(always)]
pub fn find(key: &FlowKey) -> Option<Entry<Flow>> {
    FLOWS.entry(key).or_else(|| FLOWS_PENDING.entry(key))
}

#[inline(always)]
pub fn partner_key(key: &FlowKey, flow: &Flow) -> FlowKey {
    FlowKey {
        tuple: reversed(&flow.rewritten),
        protocol: key.protocol,
        side: flow.partner_side,
        _pad: [0; 2],
    }
}

#[inline(always)]
pub fn partner_flow(key: &FlowKey, flow: &Flow) -> Flow {
    Flow {
        rewritten: reversed(&key.tuple),
        flags: flow.flags ^ Flow::REPLY,
        sent: flow.received,
        received: flow.sent,
        partner_side: key.side,
        ..*flow
    }
}

/// Whether `other` is the second half of the entry at `key`, and not a later flow's.
#[inline(always)]
pub fn points_at(other: Entry<Flow>, key: &FlowKey) -> bool {
    other.read(|other| same(&reversed(&other.rewritten), &key.tuple) & (other.partner_side == key.side))
}

#[inline(always)]
pub fn delete(key: &FlowKey) {
    FLOWS_PENDING.delete(key);
    FLOWS.delete(key);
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
        None => FLOWS_PENDING.put_new(&partner, &partner_flow(key, flow)),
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
    let other = partner_flow(key, flow);
    if confirmed {
        FLOWS_PENDING.put(&partner, &other);
        FLOWS_PENDING.put(key, flow);
        FLOWS.delete(&partner);
        FLOWS.delete(key);
    } else if !(FLOWS.put(&partner, &other) && FLOWS.put(key, flow)) {
        FLOWS.delete(&partner);
        count(Event::FlowTableFull);
    }
    // After a promotion the pending copies are left to age out. Deleting them could hide the flow from a
    // program that has just missed it in `flows`.
}
