//! `domainNames` rules: the verdict on an address by the names that its pod has learnt for it.

use core::ops::ControlFlow;

use bytemuck::cast;
use tidegate_common::dns::{self, Bucket, LearntAddress, Patterns, Place};
use tidegate_common::{ANSWER_EXPIRED, Address, ClassId, Epoch, Flow, RuleMatch, Staged, Verdict, side};

use crate::kernel::dns::{Matching, bucket, matching, name_at};
use crate::kernel::maps::{POLICY_PEERS, POLICY_RULES, longest_match};
use crate::kernel::{argument, global, read_link, repeat};
use crate::packet::{Judged, Kind, Packet, Part};

/// Has the packets of a pod's own lookups read. A fragment that overtook the first has no flow, and may be one of them.
#[inline(never)]
pub fn flag_lookup(packet: &Packet, flow: &mut Flow) {
    let is_orphan = packet.kind == Kind::Loose && packet.part == Part::LaterFragment;
    if is_lookup(packet, flow) || is_orphan && packet.key.side == side::OUT {
        flow.flags |= Flow::DNS;
    }
}

#[inline(always)]
pub fn is_lookup(packet: &Packet, flow: &Flow) -> bool {
    let is_from_pod = packet.key.side == side::IN;
    let port = if is_from_pod { packet.key.tuple.destination_port } else { flow.rewritten.source_port };
    packet.is_egress(flow) && port.number == dns::PORT
}

global! {
    /// Takes the bits of the [`Verdict`] on the peer's address, and returns those of the one that holds.
    pub fn judge_by_name(
        packet: *const Packet,
        peer: *const Address,
        question: *const RuleMatch,
        epoch: u64,
        verdict: u64
    ) -> u64 {
        let (Some(packet), Some(peer), Some(question)) = (argument(packet), argument(peer), argument(question)) else {
            return verdict;
        };
        judge(packet, peer, question, epoch, cast(verdict)).map_or(verdict, cast)
    }
}

#[inline(always)]
fn judge(
    packet: &Packet,
    peer: &Address,
    question: &RuleMatch,
    epoch: Epoch,
    verdict: Verdict,
) -> Option<Verdict> {
    let (bucket, it) = (bucket(Place::of_address(packet.pod, peer), false)?, matching(packet.is_dry_run)?);
    (it.epoch, it.question, it.address, it.pod, it.now) = (epoch, *question, *peer, packet.pod, packet.now);
    (it.best, it.has_expired, it.is_dry_run) = (Verdict::default(), 0, packet.is_dry_run.into());
    // A connection that is judged again has no deadline.
    it.is_new = (packet.judged == Judged::No || packet.kind == Kind::Opening && packet.has_ports()).into();
    it.for_address = entry(it, question.peer);
    repeat(Bucket::SLOTS as u32, |place| match bucket.slots.get_mut(dns::index(place)) {
        Some(slot) if slot.term.deadline != 0 => {
            try_name(slot, it);
            ControlFlow::Continue(())
        }
        _ => ControlFlow::Break(()),
    });
    if it.best.mark != 0 {
        return Some(it.best);
    }
    (it.has_expired != 0 && !verdict.allows()).then_some(Verdict { mark: ANSWER_EXPIRED, ..verdict })
}

#[inline(always)]
fn try_name(slot: &mut LearntAddress, it: &mut Matching) -> Option<()> {
    let link = read_link(&slot.link);
    let (is_its, deadline) = (slot.address.is(&it.address), slot.term.deadline);
    (is_its && read_link(&slot.link) == link).then_some(())?;
    let name = name_at(Place::of_name(it.pod, link)).filter(|name| name.link == link)?;
    let class = Some(class_of(&name.patterns, it.epoch)).filter(|&class| class != ClassId::NONE)?;
    let verdict = Some(entry(it, class)).filter(|verdict| verdict.overrides(&it.for_address))?;
    if it.is_new != 0 && deadline < it.now {
        it.has_expired = 1;
        return None;
    }
    if it.best.mark == 0 || verdict.precedence() < it.best.precedence() {
        it.best = verdict;
    }
    if it.is_dry_run == 0 {
        slot.term.note_use(it.now);
        name.term.note_use(it.now);
    }
    Some(())
}

#[inline(never)]
fn entry(it: &Matching, peer: ClassId) -> Verdict {
    longest_match(&POLICY_RULES, RuleMatch { peer, ..it.question })
        .map_or_else(Verdict::default, |entry| *entry.at(it.epoch))
}

/// That of the most specific pattern that a rule lists. It has the rules of the wider patterns too.
#[inline(never)]
pub fn class_of(patterns: &Patterns, epoch: Epoch) -> ClassId {
    for place in 0..Patterns::DEEPEST as u32 {
        if place >= patterns.count() {
            break;
        }
        let class = class_at(patterns, place, epoch);
        if class != ClassId::NONE {
            return class;
        }
    }
    ClassId::NONE
}

#[inline(always)]
fn class_at(patterns: &Patterns, place: u32, epoch: Epoch) -> ClassId {
    longest_match(&POLICY_PEERS, patterns.get(place)).map_or(ClassId::NONE, |class| *class.at(epoch))
}
