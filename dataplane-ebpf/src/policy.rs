//! Network policy at a pod's veth: mark, then drop.

use bytemuck::cast;
use tidegate_common::{
    ANSWER_EXPIRED, Address, ClassId, DropReason, Epoch, Event, Family, Flow, InterfaceIndex, LocalPod,
    MARK_EGRESS, MARK_INGRESS, Network, RuleId, RuleMatch, Settings, Staged, SubjectId, Verdict, audit,
    progress, protocol, side,
};

use crate::kernel::maps::{self, POLICY_PEERS, POLICY_PODS, POLICY_RULES, Table, count, longest_match};
use crate::kernel::{argument_mut, global, in_order, is_set};
use crate::packet::{Judged, Kind, Packet, Part};
use crate::parse::Unparsed;
use crate::{names, older};

/// Whether the verdict in a known flow still holds for this packet.
#[inline(always)]
pub fn is_current(packet: &Packet, flow: &Flow) -> bool {
    let is_kept = is_set(Settings::KEEP_CONNECTIONS)
        && flow.received & progress::SEEN != 0
        && !(packet.kind == Kind::Opening && packet.has_ports());
    !flow.has(Flow::DENIED) && (is_kept || flow.epoch == maps::policy_epoch() as u32)
}

/// Whether the flow may be a lookup that is never decided again, so that each packet needs [`flag_kept_lookup`].
#[inline(always)]
pub fn may_be_kept_lookup(packet: &Packet, flow: &Flow) -> bool {
    is_set(Settings::KEEP_CONNECTIONS)
        && packet.key.protocol == protocol::UDP
        && names::is_lookup(packet, flow)
}

/// A `domainNames` rule may have come after the socket's first question.
#[inline(never)]
pub fn flag_kept_lookup(packet: &Packet, flow: &mut Flow) {
    let epoch = maps::policy_epoch();
    if POLICY_PODS
        .entry(&packet.pod)
        .is_some_and(|pod| pod.read(|it| it.at(epoch).flags & LocalPod::LEARNS_NAMES != 0))
    {
        flow.flags |= Flow::DNS;
    }
}

/// Checks the source, and the connection against the pod's policy. Records the verdict in `flow`.
#[inline(never)]
pub fn decide(packet: &mut Packet, flow: &mut Flow) -> Result<(), DropReason> {
    if flow.has(Flow::OLDER) {
        older::recall(packet, flow);
    }
    // A commit in mid-decision may be followed by the removal of entries that the old epoch needed.
    let epoch = maps::policy_epoch();
    decide_at(packet, flow, epoch);
    let newest = in_order(maps::policy_epoch);
    if newest != epoch {
        decide_at(packet, flow, newest);
    }
    packet.judged = Judged::Anew;
    if flow.has(Flow::DENIED) { Err(packet.drop_reason) } else { Ok(()) }
}

global! {
    pub fn decide_at(packet: *mut Packet, flow: *mut Flow, epoch: u64) -> i32 {
        if let (Some(packet), Some(flow)) = (argument_mut(packet), argument_mut(flow)) {
            record_verdict(packet, flow, epoch);
        }
        0
    }
}

#[inline(always)]
fn record_verdict(packet: &mut Packet, flow: &mut Flow, epoch: Epoch) {
    flow.epoch = epoch as u32;
    flow.flags &= !(Flow::DENIED | Flow::DNS);
    flow.marks &= if packet.is_egress(flow) { !(MARK_EGRESS | ANSWER_EXPIRED) } else { !MARK_INGRESS };
    (flow.rule, flow.audited_rule, flow.audit) = (RuleId::NONE, RuleId::NONE, audit::NONE);

    let (mut subject, mut audited, mut source) = (SubjectId::NONE, SubjectId::NONE, Source::Fine);
    let known = POLICY_PODS.read_settled(&{ packet.pod }, |pod| {
        let pod = pod.at(epoch);
        (subject, audited) = subjects(pod, packet.is_egress(flow));
        packet.learns_names = pod.flags & LocalPod::LEARNS_NAMES != 0;
        let tuple = &packet.key.tuple;
        source = check_source(
            pod,
            packet,
            if packet.key.side == side::IN { &tuple.source } else { &flow.rewritten.destination },
        );
    });
    match source {
        _ if !known => return,
        Source::Fine => {}
        // Only the pod's own packets are checked. A known flow keeps an old epoch, so that the pod's next packet is
        // checked.
        _ if packet.key.side == side::OUT => {
            flow.epoch = flow.epoch.wrapping_sub(u32::from(packet.judged != Judged::No))
        }
        Source::Reported => flow.audit = audit::SPOOFED,
        Source::Refused => return deny(packet, flow, DropReason::SpoofedSource),
    }
    if packet.learns_names {
        names::flag_lookup(packet, flow);
    }
    if subject.id | audited.id == 0 {
        return;
    }

    // On the node's side of this hook the destination is translated and SNAT is still to come.
    let from_pod = packet.key.side == side::IN;
    let real = if from_pod { &flow.rewritten } else { &packet.key.tuple };
    if flow.has(Flow::EXEMPT) && !real.source.is(&real.destination) {
        return;
    }
    let peer = match from_pod {
        _ if flow.has(Flow::OLDER) => &packet.older_peer,
        true => &real.destination,
        false => &real.source,
    };
    // Any neighbour on the bridge may claim such an address, so no rule can tell who this is.
    if subject != SubjectId::NONE && !packet.is_egress(flow) && stays_on_link(peer) {
        return deny(packet, flow, DropReason::SpoofedSource);
    }
    let port = match flow.has(Flow::REPLY) {
        _ if flow.has(Flow::OLDER) => packet.older_port,
        true => real.source_port,
        false => real.destination_port,
    };
    let mut question = RuleMatch::new(audited, class_of(peer, epoch), packet.key.protocol, port.number);
    if audited != SubjectId::NONE {
        let verdict = spare_hairpin(judge(packet, peer, &question, epoch), flow);
        flow.marks |= verdict.mark & ANSWER_EXPIRED;
        flow.audited_rule = verdict.rule;
        flow.audit = flow.audit.max(if verdict.allows() { audit::ALLOWED } else { audit::DENIED });
    }
    if subject != SubjectId::NONE {
        question.subject = subject;
        let verdict = spare_hairpin(judge(packet, peer, &question, epoch), flow);
        flow.marks |= verdict.mark;
        flow.rule = verdict.rule;
        if !verdict.allows() {
            deny(packet, flow, reason_for_denial(packet, flow));
        }
    }
}

/// Only an egress subject has entries for names.
#[inline(always)]
fn judge(packet: &Packet, peer: &Address, question: &RuleMatch, epoch: Epoch) -> Verdict {
    let verdict = look_up(question, epoch);
    if packet.learns_names {
        cast(names::judge_by_name(packet, peer, question, epoch, cast(verdict)))
    } else {
        verdict
    }
}

/// A pod's connection to itself is subject to a cluster policy's `Deny` alone.
#[inline(always)]
fn spare_hairpin(verdict: Verdict, flow: &Flow) -> Verdict {
    let is_spared = flow.has(Flow::EXEMPT) && verdict.flags & Verdict::DENY == 0;
    if is_spared { Verdict { flags: Verdict::OPEN, ..Verdict::default() } } else { verdict }
}

#[inline(always)]
fn deny(packet: &mut Packet, flow: &mut Flow, reason: DropReason) {
    flow.flags |= Flow::DENIED;
    packet.drop_reason = reason;
}

#[inline(always)]
fn reason_for_denial(packet: &Packet, flow: &Flow) -> DropReason {
    if packet.kind == Kind::Loose && packet.part == Part::LaterFragment {
        DropReason::OrphanFragment
    } else if packet.is_egress(flow) {
        DropReason::PolicyEgress
    } else {
        DropReason::PolicyIngress
    }
}

/// The enforced subject and the audited one.
#[inline(always)]
fn subjects(pod: &LocalPod, egress: bool) -> (SubjectId, SubjectId) {
    if egress { (pod.egress, pod.audited_egress) } else { (pod.ingress, pod.audited_ingress) }
}

#[inline(never)]
fn class_of(peer: &Address, epoch: Epoch) -> ClassId {
    longest_match(&POLICY_PEERS, Network::of(peer)).map_or(ClassId::NONE, |class| *class.at(epoch))
}

/// The entry for the peer's class, or else that for any peer. Zero if neither decides.
#[inline(never)]
fn look_up(question: &RuleMatch, epoch: Epoch) -> Verdict {
    let deciding = |peer| {
        let entry = longest_match(&POLICY_RULES, RuleMatch { peer, ..*question })?;
        Some(*entry.at(epoch)).filter(Verdict::decides)
    };
    let for_class = if question.peer == ClassId::NONE { None } else { deciding(question.peer) };
    for_class.or_else(|| deciding(ClassId::NONE)).unwrap_or_default()
}

/// What the source check makes of a packet.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Fine,
    Reported,
    Refused,
}

#[inline(never)]
fn check_source(pod: &LocalPod, packet: &Packet, source: &Address) -> Source {
    let own = if packet.is_ipv6() { &pod.ipv6 } else { &pod.ipv4 };
    if own.is(source) & !own.is(&Address::NONE) {
        return Source::Fine;
    }
    if stays_on_link(source) { Source::Fine } else { foreign_source(pod) }
}

/// A link-local IPv6 address, or none yet, as with DHCP. No router forwards these, and no pod is known by one.
#[inline(never)]
fn stays_on_link(source: &Address) -> bool {
    let is_link_local = (source.octets[0] == 0xfe) & (source.octets[1] & 0xc0 == 0x80);
    is_link_local | source.is(&Address::any(Family::V4)) | source.is(&Address::any(Family::V6))
}

/// Whether the pod's hooks would let this packet and its replies pass without a flow.
#[inline(never)]
pub fn is_unrestricted(packet: &Packet) -> bool {
    let (epoch, mut is_free) = (maps::policy_epoch(), true);
    POLICY_PODS.read_settled(&packet.pod, |pod| {
        let pod = pod.at(epoch);
        let subjects = pod.egress.id | pod.ingress.id | pod.audited_egress.id | pod.audited_ingress.id;
        is_free = subjects == 0
            && (packet.key.side == side::OUT
                || check_source(pod, packet, &packet.key.tuple.source) == Source::Fine);
    });
    is_free
}

#[inline(never)]
fn foreign_source(pod: &LocalPod) -> Source {
    let is_unknown = pod.ipv4.is(&Address::NONE) & pod.ipv6.is(&Address::NONE);
    if is_unknown || pod.flags & LocalPod::ANY_SOURCE != 0 {
        Source::Fine
    } else if pod.flags & LocalPod::SOURCE_AUDITED != 0 {
        Source::Reported
    } else {
        Source::Refused
    }
}

/// Judges a frame that has no tuple, so no rule can allow it.
#[inline(never)]
pub fn decide_unparsed(interface: InterfaceIndex, from_pod: bool, why: Unparsed) -> Result<(), DropReason> {
    if why == Unparsed::LinkControl {
        return Ok(());
    }
    let epoch = maps::policy_epoch();
    let (mut subject, mut audited, mut source) = (SubjectId::NONE, SubjectId::NONE, Source::Fine);
    let known = POLICY_PODS.read_settled(&interface, |pod| {
        let pod = pod.at(epoch);
        (subject, audited) = subjects(pod, from_pod);
        source = if from_pod && why == Unparsed::Malformed { foreign_source(pod) } else { Source::Fine };
    });
    // A malformed packet may be one that a rule denies. Other protocols concern only an isolated pod.
    let objects =
        |subject| subject != SubjectId::NONE && (why == Unparsed::Malformed || isolates(subject, epoch));
    if known && (source == Source::Refused || objects(subject)) {
        return Err(if why == Unparsed::NotIp {
            DropReason::UnknownEtherType
        } else {
            DropReason::Malformed
        });
    }
    if known && (source == Source::Reported || objects(audited)) {
        count(Event::WouldDropUnreadable);
    }
    Ok(())
}

/// Under cluster policies alone, what no rule matches is open.
#[inline(never)]
fn isolates(subject: SubjectId, epoch: Epoch) -> bool {
    look_up(&RuleMatch::new(subject, ClassId::NONE, protocol::UNKNOWN, 0), epoch).flags & Verdict::OPEN == 0
}
