//! The classes that the cluster calls for, kept up to date one change at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use tidegate_common::{
    ClassId, Family, InterfaceIndex, LocalPod, NetworkKey, RuleKey, Staged, SubjectId, Verdict,
};

use super::classes::{Classes, Match, find};
use super::in_force::{PeerClassifier, RulesInForce};
use super::index::Index;
use super::ports::{self, Grant, Pair};
use super::rule::{RuleName, RuleRef, resolve_port_names};
use crate::Tables;
use crate::lookup::subject_of;
use crate::model::{Direction, PolicyKind, Rule};

type Subject = (InterfaceIndex, Direction);

/// The keys at which the tables may differ from what is wanted.
#[derive(Clone, Debug, Default)]
pub struct Marks {
    pub pods: BTreeSet<InterfaceIndex>,
    pub peers: BTreeSet<NetworkKey>,
    pub pairs: BTreeSet<Pair>,
}

impl Marks {
    fn mark_pairs(&mut self, subjects: &[u32], classes: &[u32]) {
        for &subject in subjects {
            self.pairs
                .extend(classes.iter().map(|&class| (SubjectId { id: subject }, ClassId { id: class })));
        }
    }
}

#[derive(Clone, Debug)]
pub struct Wanted {
    pub rules: RulesInForce,
    /// A pod that is not isolated in a direction is no member.
    pub subjects: Classes<Subject>,
    pub peers: Classes<NetworkKey>,
}

impl Wanted {
    pub fn new(tables: &Tables) -> Self {
        let pods = tables.policy_pods.values().flat_map(|pod| [pod.before, pod.after]);
        let pairs = || tables.policy_rules.keys().map(|key| key.data);
        let subjects = pods.flat_map(|pod| [pod.ingress, pod.egress]).chain(pairs().map(|pair| pair.subject));
        let classes = tables.policy_peers.values().flat_map(|class| [class.before, class.after]);
        Self {
            rules: RulesInForce::default(),
            subjects: Classes::new(subjects.max().unwrap_or_default().id),
            peers: Classes::new(classes.chain(pairs().map(|pair| pair.peer)).max().unwrap_or_default().id),
        }
    }

    /// Works through what is stale in the index, and marks the keys that this may have changed.
    pub fn refresh(&mut self, index: &mut Index, tables: &Tables, marks: &mut Marks) {
        let interfaces = mem::take(&mut index.stale_interfaces);
        self.refresh_subjects(&interfaces, index, tables, marks);
        marks.pods.extend(interfaces);

        let mut peers = mem::take(&mut index.stale_peers);
        self.rules.mark_changed_peers(index, &mut peers);
        self.refresh_peers(&peers, index, tables, marks);
        marks.peers.extend(peers);
    }

    fn refresh_subjects(
        &mut self,
        interfaces: &BTreeSet<InterfaceIndex>,
        index: &Index,
        tables: &Tables,
        marks: &mut Marks,
    ) {
        let mut rules = BTreeMap::new();
        let wishes = (interfaces.iter())
            .flat_map(|&interface| [(interface, Direction::Ingress), (interface, Direction::Egress)])
            .map(|subject| (subject, classify_subject(index, subject, &mut rules)));
        let touched = self.subjects.reassign(wishes, |(interface, direction)| {
            tables.policy_pods.get(interface).map_or(0, |pod| subject_of(pod.at(tables.epoch), *direction).id)
        });

        let mut mark = |subjects: &[u32], rule| {
            marks.mark_pairs(subjects, self.peers.holders(rule));
            marks.mark_pairs(subjects, &[ClassId::NONE.id]);
        };
        for (key, (name, rule)) in rules {
            if self.rules.set(key, name, rule) {
                mark(self.subjects.holders(key), key);
            }
        }
        for (subject, signature) in touched {
            for found in signature.iter() {
                mark(&[subject], found.rule);
                if self.subjects.holders(found.rule).is_empty() {
                    self.rules.remove(found.rule);
                }
            }
        }
    }

    fn refresh_peers(
        &mut self,
        keys: &BTreeSet<NetworkKey>,
        index: &Index,
        tables: &Tables,
        marks: &mut Marks,
    ) {
        let mut classifier = PeerClassifier::new(&self.rules, index);
        let wishes = keys.iter().map(|&key| (key, classifier.classify(key)));
        let installed =
            |key: &NetworkKey| tables.policy_peers.get(key).map_or(0, |class| class.at(tables.epoch).id);
        for (class, signature) in self.peers.reassign(wishes, installed) {
            signature.iter().for_each(|found| marks.mark_pairs(self.subjects.holders(found.rule), &[class]));
        }
    }

    pub fn pod(&self, index: &Index, interface: InterfaceIndex) -> Option<LocalPod> {
        let (name, pod) = index.pod_on(interface)?;
        let subject =
            |direction| self.subjects.members().get(&(interface, direction)).map(|&id| SubjectId { id });
        Some(LocalPod {
            ingress: subject(Direction::Ingress).unwrap_or(SubjectId::NONE),
            egress: subject(Direction::Egress).unwrap_or(SubjectId::NONE),
            ipv4: index.source_address(name, pod, Family::V4),
            ipv6: index.source_address(name, pod, Family::V6),
            ..LocalPod::default()
        })
    }

    /// `None` if the subject or the class is no more, so that no lookup can reach the pair.
    pub fn entries(&self, pair @ (subject, class): Pair) -> Option<BTreeMap<RuleKey, Verdict>> {
        let subject = &self.subjects.get(subject.id)?.signature;
        let grant =
            |key, named_ports, only_named| Grant { key, rule: self.rules.get(key), named_ports, only_named };
        if class == ClassId::NONE {
            let open = subject.iter().filter(|found| self.rules.get(found.rule).peers.is_none());
            return Some(ports::entries(
                pair,
                open.map(|found| grant(found.rule, &found.named_ports, false)),
            ));
        }

        let class = &self.peers.get(class.id)?.signature;
        let shorter = if subject.len() < class.len() { subject } else { class };
        let grants = shorter.iter().filter_map(|&Match { rule, .. }| {
            let (local, peer) = (find(subject, rule)?, find(class, rule)?);
            let destination = if rule.direction == Direction::Ingress { local } else { peer };
            Some(grant(rule, &destination.named_ports, self.rules.get(rule).peers.is_none()))
        });
        Some(ports::entries(pair, grants))
    }
}

/// `None` if the subject is not isolated. Its rules are added to `rules`.
fn classify_subject<'a>(
    index: &'a Index,
    (interface, direction): Subject,
    rules: &mut BTreeMap<RuleRef, (RuleName, &'a Rule)>,
) -> Option<Vec<Match>> {
    let (pod_name, pod) = index.pod_on(interface)?;
    let mut policies = index.policies_selecting(pod_name, pod, direction).peekable();
    policies.peek()?;
    let mut signature = Vec::new();
    for (policy, serial, its_rules) in policies {
        for (position, rule) in its_rules.iter().enumerate() {
            let name = RuleName {
                kind: PolicyKind::NetworkPolicy,
                policy: policy.clone(),
                direction,
                index: position,
            };
            let key = RuleRef::new(&name, serial);
            rules.insert(key, (name, rule));
            signature.push(match direction {
                Direction::Ingress => Match { rule: key, named_ports: resolve_port_names(rule, pod) },
                Direction::Egress => Match::plain(key),
            });
        }
    }
    signature.sort_unstable();
    Some(signature)
}
