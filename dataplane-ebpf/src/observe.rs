//! Reports policy's verdicts: in counters, to a listener, to the history, and in the packet's fwmark.

use core::mem::offset_of;

use tidegate_common::{
    DropReason, Ending, Event, Flow, Lease, MARK_EGRESS, MARK_INGRESS, Record, RuleId, RuleTraffic, audit,
    outcome,
};

use crate::history;
use crate::kernel::frame::{Frame, Skb};
use crate::kernel::maps::{RULE_COUNTERS, Table, VERDICT_LEASES, count, send_record, verdict_budget};
use crate::kernel::{nanoseconds, setting};
use crate::packet::{Judged, Packet};

#[inline(never)]
pub fn note(packet: &Packet, flow: &Flow) {
    if packet.judged == Judged::No {
        return;
    }
    if flow.rule != RuleId::NONE {
        count_for(flow.rule, packet.length);
    }
    if flow.audit != audit::NONE {
        count_audited(packet, flow);
    }
    if packet.judged == Judged::Anew {
        tell_listener(packet, flow);
        history::record(packet, flow);
    }
}

#[inline(never)]
pub fn count_for(rule: RuleId, length: u32) {
    let rule = &rule;
    let counter = RULE_COUNTERS.entry(rule).or_else(|| {
        RULE_COUNTERS.put_new(rule, &RuleTraffic::default());
        RULE_COUNTERS.entry(rule)
    });
    if let Some(counter) = counter {
        counter.change(|traffic| {
            traffic.packets += 1;
            traffic.bytes += u64::from(length);
        });
    }
}

#[inline(never)]
fn count_audited(packet: &Packet, flow: &Flow) {
    if flow.audited_rule != RuleId::NONE && flow.audited_rule != flow.rule {
        count_for(flow.audited_rule, packet.length);
    }
    match flow.audit {
        _ if packet.is_dropped => {}
        audit::SPOOFED => count(Event::WouldDropSpoofed),
        audit::DENIED if packet.is_egress(flow) => count(Event::WouldDropEgress),
        audit::DENIED => count(Event::WouldDropIngress),
        _ => {}
    }
}

#[inline(never)]
fn tell_listener(packet: &Packet, flow: &Flow) {
    let outcome = outcome_of(packet, flow);
    let Some(&Lease { deadline, rate }) = VERDICT_LEASES.get(outcome.into()) else { return };
    if deadline <= packet.now {
        return;
    }
    let Some(budget) = verdict_budget(outcome) else { return };
    let sent = budget.read(|&[second, sent]| if second == packet.now { sent } else { 0 });
    if sent < rate && send_record(&packet.key, flow, ending(packet, outcome)) {
        budget.change(|budget| *budget = [packet.now, sent + 1]);
    } else {
        count(Event::VerdictLost);
    }
}

/// Hands the result of a dry run back in place of its packet.
#[inline(never)]
pub fn answer_dry_run(skb: Skb, packet: &Packet, flow: &Flow) -> Result<(), DropReason> {
    skb.store(offset_of!(Record, key) as u32, &packet.key)?;
    skb.store(offset_of!(Record, flow) as u32, flow)?;
    skb.store(offset_of!(Record, ending) as u32, &ending(packet, outcome_of(packet, flow)))
}

#[inline(always)]
fn outcome_of(packet: &Packet, flow: &Flow) -> u8 {
    if packet.is_dropped { outcome::DENY } else { outcome::of_passing(flow.audit) }
}

#[inline(always)]
fn ending(packet: &Packet, outcome: u8) -> Ending {
    Ending { nanoseconds: nanoseconds(), outcome, reason: packet.drop_reason as u8, _pad: [0; 6] }
}

/// Copies the flow's policy marks to the two bits of the fwmark that the settings name, if they name any.
#[inline(always)]
pub fn export_marks(skb: Skb, flow: &Flow) {
    let (egress, ingress) = (setting(|all| &all.egress_mark), setting(|all| &all.ingress_mark));
    let both = egress | ingress;
    if both != 0 {
        let shown = |mark, bit| if flow.marks & mark == 0 { 0 } else { bit };
        let bits = shown(MARK_EGRESS, egress) | shown(MARK_INGRESS, ingress);
        skb.set_fwmark(skb.fwmark() & !both | bits);
    }
}
