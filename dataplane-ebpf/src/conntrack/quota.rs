//! Keeps one pod from taking the flow table from the others.

use bytemuck::Zeroable;
use tidegate_common::{DropReason, Flow, FlowKey, FlowUsage, InterfaceIndex};

use crate::kernel::maps::{Entry, FLOW_USAGE, FLOWS, Table};
use crate::kernel::setting;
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

/// Whether the flow's pair may enter `flows`.
#[inline(never)]
pub fn has_room(flow: &Flow) -> bool {
    FLOW_USAGE
        .entry(&flow.payer)
        .is_none_or(|usage| usage.read(|usage| usage.entries) + PAIR <= setting(|all| &all.flow_quota))
}

/// For a pair that has entered `flows`.
#[inline(never)]
pub fn charge(flow: &Flow) {
    if flow.payer != InterfaceIndex::NONE
        && let Some(usage) = usage(&flow.payer)
    {
        usage.change(|usage| usage.entries += PAIR);
    }
}

/// Deletes an entry of `flows`, if it is there, and gives its room back.
#[inline(never)]
pub fn release(key: &FlowKey) {
    let Some(entry) = FLOWS.entry(key) else { return };
    let payer = entry.read(|flow| flow.payer);
    FLOWS.delete(key);
    shortcut::forget(key);
    if let Some(usage) = FLOW_USAGE.entry(&payer) {
        usage.change(|usage| usage.entries = usage.entries.saturating_sub(1));
    }
}
