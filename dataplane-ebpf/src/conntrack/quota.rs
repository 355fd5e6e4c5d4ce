//! Keeps a few pods or outside clients from taking the flow table from the others.

use bytemuck::Zeroable;
use tidegate_common::share::{self, Shares};
use tidegate_common::table::Words;
use tidegate_common::{DropReason, Event, FlowUsage, InterfaceIndex};

use crate::kernel::maps::{Entry, FLOW_USAGE, Table, count};
use crate::kernel::setting;
use crate::kernel::table::{Shared, shape};
use crate::packet::Packet;

/// A record counts as two entries.
const PAIR: u32 = 2;

#[inline(always)]
fn usage(quota_owner: &InterfaceIndex) -> Option<Entry<FlowUsage>> {
    FLOW_USAGE.entry(quota_owner).or_else(|| {
        FLOW_USAGE.put_new(quota_owner, &FlowUsage::zeroed());
        FLOW_USAGE.entry(quota_owner)
    })
}

/// Limits a pod's new flows in a second. A full table evicts the oldest flows that are not kept, whoever made them.
#[inline(never)]
pub fn limit_rate(packet: &Packet) -> Result<(), DropReason> {
    let Some(usage) = usage(&packet.pod) else { return Ok(()) };
    let (second, opened) = usage.read(|usage| (usage.second, usage.opened));
    let opened = if second == packet.now { opened } else { 0 };
    if opened >= setting(|all| &all.flow_rate) {
        return Err(DropReason::FlowRate);
    }
    usage.change(|usage| (usage.second, usage.opened) = (packet.now, opened + 1));
    Ok(())
}

#[inline(never)]
fn owner(record: Shared) -> InterfaceIndex {
    record.view(|record| share::owner_of(record.payer, &record.request.tuple.source))
}

#[inline(always)]
fn shares() -> Shares {
    Shares::new(shape(|shape| &shape.flows))
}

#[inline(never)]
fn entries_of(owner: InterfaceIndex) -> u32 {
    FLOW_USAGE.entry(&owner).map_or(0, |usage| usage.read(|usage| usage.entries))
}

/// Whether a lasting flow may be kept. If not, that is counted.
#[inline(never)]
pub fn has_room(record: Shared) -> bool {
    let owner = owner(record);
    let quota = if share::is_pod(owner) { setting(|all| &all.flow_quota) } else { u32::MAX };
    let has_room = entries_of(owner) + PAIR <= shares().limit(owner, entries_of(share::TOTAL)).min(quota);
    if !has_room {
        count(Event::FlowQuotaReached);
    }
    has_room
}

#[inline(never)]
pub fn charge(record: Shared) {
    if let Some(usage) = usage(&owner(record)) {
        add(usage, PAIR as i32);
    }
}

#[inline(never)]
pub fn release(record: Shared) {
    if let Some(usage) = FLOW_USAGE.entry(&owner(record)) {
        add(usage, -(PAIR as i32));
    }
}

#[inline(always)]
fn add(owners: Entry<FlowUsage>, entries: i32) {
    let (shares, before) = (shares(), owners.read(|usage| usage.entries));
    let after = before.saturating_add_signed(entries);
    owners.change(|usage| usage.entries = after);
    let (before, after) = (shares.rounded(before), shares.rounded(after));
    if before != after
        && let Some(total) = usage(&share::TOTAL)
    {
        total.change(|total| total.entries = (total.entries + after).saturating_sub(before));
    }
}
