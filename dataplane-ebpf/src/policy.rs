//! Network policy at a pod's veth: mark, then drop.

use tidegate_common::{
    Address, ClassId, DropReason, Epoch, Flow, InterfaceIndex, LocalPod, MARK_EGRESS, MARK_INGRESS, Network,
    RuleId, RuleMatch, Staged, SubjectId, side,
};

use crate::kernel::maps::{self, POLICY_PEERS, POLICY_PODS, POLICY_RULES, Table, longest_match};
use crate::packet::{Kind, Packet, Part};
use crate::parse::Unparsed;

/// Whether the flow was decided under the policy that is in force now.
#[inline(always)]
pub fn is_current(flow: &Flow) -> bool {
    flow.epoch == maps::policy_epoch() as u32
}

/// Checks the source, and the connection against the pod's policy. Records the outcome in `flow`.
#[inline(never)]
pub fn decide(packet: &Packet, flow: &mut Flow) -> Result<(), DropReason> {
    // A commit in mid-decision may be followed by the removal of entries that the old epoch needed.
    let epoch = maps::policy_epoch();
    let outcome = decide_at(packet, flow, epoch);
    match maps::policy_epoch() {
        same if same == epoch => outcome,
        newer => decide_at(packet, flow, newer),
    }
}

#[inline(never)]
fn decide_at(packet: &Packet, flow: &mut Flow, epoch: Epoch) -> Result<(), DropReason> {
    let from_pod = packet.key.side == side::IN;
    let is_reply = flow.has(Flow::REPLY);
    let is_egress = from_pod != is_reply;
    let mark = if is_egress { MARK_EGRESS } else { MARK_INGRESS };
    flow.epoch = epoch as u32;
    flow.marks &= !mark;
    flow.rule = RuleId::NONE;

    let (mut subject, mut spoofed) = (SubjectId::NONE, false);
    let known = POLICY_PODS.read_settled(&packet.pod, |pod| {
        let pod = pod.at(epoch);
        subject = if is_egress { pod.egress } else { pod.ingress };
        spoofed = from_pod && !owns(pod, packet) && is_known(pod);
    });
    if known && spoofed {
        return Err(DropReason::SpoofedSource);
    }
    if !known || subject == SubjectId::NONE || flow.has(Flow::EXEMPT) {
        return Ok(());
    }

    // On the node's side of this hook the destination is translated and the source is not yet masqueraded.
    let real = if from_pod { &flow.rewritten } else { &packet.key.tuple };
    let peer = if from_pod { &real.destination } else { &real.source };
    let port = if is_reply { real.source_port } else { real.destination_port };
    let mut question = RuleMatch::new(subject, class_of(peer, epoch), packet.key.protocol, port.number);
    if question.peer != ClassId::NONE {
        apply_rule(&question, epoch, flow);
        question.peer = ClassId::NONE;
    }
    if flow.marks & mark == 0 {
        apply_rule(&question, epoch, flow);
    }

    if flow.marks & mark != 0 {
        Ok(())
    } else if packet.kind == Kind::Loose && packet.part == Part::LaterFragment {
        Err(DropReason::OrphanFragment)
    } else if is_egress {
        Err(DropReason::PolicyEgress)
    } else {
        Err(DropReason::PolicyIngress)
    }
}

#[inline(never)]
fn class_of(peer: &Address, epoch: Epoch) -> ClassId {
    longest_match(&POLICY_PEERS, Network::of(peer)).map_or(ClassId::NONE, |class| *class.at(epoch))
}

#[inline(never)]
fn apply_rule(question: &RuleMatch, epoch: Epoch, flow: &mut Flow) {
    if let Some(verdict) = longest_match(&POLICY_RULES, *question) {
        let verdict = verdict.at(epoch);
        flow.marks |= verdict.mark;
        flow.rule = verdict.rule;
    }
}

#[inline(never)]
fn is_known(pod: &LocalPod) -> bool {
    !(pod.ipv4.is(&Address::NONE) & pod.ipv6.is(&Address::NONE))
}

#[inline(never)]
fn owns(pod: &LocalPod, packet: &Packet) -> bool {
    let own = if packet.is_ipv6() { &pod.ipv6 } else { &pod.ipv4 };
    own.is(&packet.key.tuple.source) & !own.is(&Address::NONE)
}

/// Judges a frame that has no tuple, so no rule can allow it.
#[inline(never)]
pub fn decide_unparsed(interface: InterfaceIndex, from_pod: bool, why: Unparsed) -> Result<(), DropReason> {
    let epoch = maps::policy_epoch();
    let (mut isolated, mut source_checked) = (false, false);
    let known = POLICY_PODS.read_settled(&interface, |pod| {
        let pod = pod.at(epoch);
        isolated = if from_pod { pod.egress } else { pod.ingress } != SubjectId::NONE;
        source_checked = from_pod & is_known(pod);
    });
    match why {
        Unparsed::NotIp if known && isolated => Err(DropReason::UnknownEtherType),
        Unparsed::Malformed if known && (isolated || source_checked) => Err(DropReason::Malformed),
        _ => Ok(()),
    }
}
