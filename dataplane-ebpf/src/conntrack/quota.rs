//! Keeps a few pods or outside clients from taking the flow table from the others.

use bytemuck::Zeroable;
use tidegate_common::share::{self, Shares};
use tidegate_common::{DropReason, Flow, FlowKey, FlowUsage, InterfaceIndex};

use crate::kernel::maps::{Entry, FLOW_USAGE, FLOWS, Table};
use crate::kernel::{flows_capacity, setting};
use crate::packet::Packet;
use crate::shortcut;

const PAIR: u32 = 2;

#[inline(always)]
fn usage(payer: &InterfaceIndex) -> Option<Entry<FlowUsage>> {
    FLOW_USAGE.entry(payer).or_else(|| {
        FLOW_USAGE.put_new(payer, &FlowUsage::zeroed());
        FLOW_USAGE.entry(payer)
    })
}

/// `flows_pending` evicts its oldest entries, whoever made them. So it is shared by rate, and not by count.
#[inline(never)]
pub fn pace(packet: &Packet) -> Result<(), DropReason> {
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
fn owner(key: &FlowKey, flow: &Flow) -> InterfaceIndex {
    share::owner(key, flow)
}

#[inline(never)]
fn entries_of(owner: InterfaceIndex) -> u32 {
    FLOW_USAGE.entry(&owner).map_or(0, |usage| usage.read(|usage| usage.entries))
}

/// Whether the flow's pair may enter `flows`.
#[inline(never)]
pub fn has_room(key: &FlowKey, flow: &Flow) -> bool {
    let owner = owner(key, flow);
    let quota = if share::is_pod(owner) { setting(|all| &all.flow_quota) } else { u32::MAX };
    let limit = Shares::new(flows_capacity()).limit(owner, entries_of(share::TOTAL));
    entries_of(owner) + PAIR <= limit.min(quota)
}

/// For a pair that has entered `flows`.
#[inline(never)]
pub fn charge(key: &FlowKey, flow: &Flow) {
    if let Some(usage) = usage(&owner(key, flow)) {
        add(usage, PAIR as i32);
    }
}

/// Deletes an entry of `flows`, if it is there, and gives its room back.
#[inline(never)]
pub fn release(key: &FlowKey) {
    let Some(entry) = FLOWS.entry(key) else { return };
    let owner = entry.read(|flow| owner(key, flow));
    FLOWS.delete(key);
    shortcut::forget(key);
    if let Some(usage) = FLOW_USAGE.entry(&owner) {
        add(usage, -1);
    }
}

#[inline(always)]
fn add(owners: Entry<FlowUsage>, entries: i32) {
    let (shares, before) = (Shares::new(flows_capacity()), owners.read(|usage| usage.entries));
    let after = before.saturating_add_signed(entries);
    owners.change(|usage| usage.entries = after);
    let (before, after) = (shares.rounded(before), shares.rounded(after));
    if before != after
        && let Some(total) = usage(&share::TOTAL)
    {
        total.change(|total| total.entries = (total.entries + after).saturating_sub(before));
    }
}
