//! The desired subject and peer classes, updated one change at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use tidegate_common::{ClassId, InterfaceIndex, LocalPod, NetworkKey, Staged, SubjectId, Verdict};

use super::classes::{Class, Classes, Signature};
use super::in_force::{PeerClassifier, RulesInForce};
use super::index::Index;
use super::names;
use super::rule::RuleRef;
use super::subject::Subject;
use super::verdicts::{self, Grant, Pair, Verdicts, all_protocols};
use crate::Tables;
use crate::model::{Action, Direction};

/// The keys at which the tables may differ from the desired state.
#[derive(Clone, Debug, Default)]
pub(super) struct DirtyKeys {
    pub pods: BTreeSet<InterfaceIndex>,
    pub peers: BTreeSet<NetworkKey>,
    pub pairs: BTreeSet<Pair>,
    /// Peer classes whose ids were never in the tables. They can have very many pairs, so those become dirty only after
    /// the quotas have admitted the classes.
    pub fresh_classes: BTreeSet<u32>,
}

impl DirtyKeys {
    fn add_pairs(&mut self, subjects: &[u32], classes: &[u32]) {
        for &subject in subjects {
            let known = classes.iter().filter(|class| !self.fresh_classes.contains(class));
            self.pairs.extend(known.map(|&class| (SubjectId { id: subject }, ClassId { id: class })));
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct DesiredClasses {
    pub rules: RulesInForce,
    /// A pod that no policy selects in a direction is no member.
    pub subjects: Classes<Subject>,
    pub peers: Classes<NetworkKey>,
}

impl DesiredClasses {
    pub(super) fn new(tables: &Tables) -> Self {
        let pods = tables.policy_pods.values().flat_map(|pod| [pod.before, pod.after]);
        let pairs = || tables.policy_rules.keys().map(|key| key.data);
        let subjects = pods
            .flat_map(|pod| [pod.ingress, pod.egress, pod.audited_ingress, pod.audited_egress])
            .chain(pairs().map(|pair| pair.subject));
        let classes = tables.policy_peers.values().flat_map(|class| [class.before, class.after]);
        Self {
            rules: RulesInForce::default(),
            subjects: Classes::new(subjects.max().unwrap_or_default().id),
            peers: Classes::new(classes.chain(pairs().map(|pair| pair.peer)).max().unwrap_or_default().id),
        }
    }

    /// Classifies the index's dirty veths and peers again, and adds the keys that may have changed to `dirty`.
    pub(super) fn refresh(&mut self, index: &mut Index, tables: &Tables, dirty: &mut DirtyKeys) {
        self.refresh_subjects(index, tables, dirty);
        self.refresh_peers(index, tables, dirty);
    }

    fn refresh_subjects(&mut self, index: &mut Index, tables: &Tables, dirty: &mut DirtyKeys) {
        let veths = mem::take(&mut index.dirty_veths);
        dirty.pods.extend(&veths);
        let mut rules = BTreeMap::new();
        let subjects = veths.into_iter().flat_map(Subject::all_at);
        let signatures = subjects.map(|subject| (subject, subject.classify(index, &mut rules)));
        let touched = self.subjects.reassign(
            signatures,
            |subject| {
                let pod = tables.policy_pods.get(&subject.interface()).map(|pod| *pod.at(tables.epoch));
                subject.field(&mut pod.unwrap_or_default()).id
            },
            &mut BTreeSet::new(),
        );

        let mut invalidate = |subjects: &[u32], rule| {
            dirty.add_pairs(subjects, self.peers.holders(rule));
            dirty.add_pairs(subjects, &[ClassId::NONE.id]);
        };
        // One rule's change can move the levels of all the others, if the subject has names before or after it.
        let (mut edited, had_names) = (BTreeSet::<u32>::new(), self.rules.names.rules.clone());
        for (key, (name, rank, rule)) in rules {
            if self.rules.set(key, name, rank, rule) {
                invalidate(self.subjects.holders(key), key);
                edited.extend(self.subjects.holders(key).iter().filter(|_| rank.is_some()));
            }
        }
        for (id, Class { signature, .. }) in
            edited.into_iter().filter_map(|id| Some((id, self.subjects.get(id)?)))
        {
            if self.rules.names.are_in(signature) || signature.rules().any(|rule| had_names.contains(&rule)) {
                signature.rules().for_each(|rule| invalidate(&[id], rule));
            }
        }
        for (subject, signature) in touched {
            for rule in signature.rules() {
                invalidate(&[subject], rule);
                if self.subjects.holders(rule).is_empty() {
                    self.rules.remove(rule);
                }
            }
        }
    }

    fn refresh_peers(&mut self, index: &mut Index, tables: &Tables, dirty: &mut DirtyKeys) {
        let mut keys = mem::take(&mut index.dirty_peers);
        self.rules.invalidate_changed_peers(index, &mut keys);
        let mut classifier = PeerClassifier::new(&self.rules, index);
        let signatures = keys.iter().map(|&key| (key, classifier.classify(key)));
        let installed =
            |key: &NetworkKey| tables.policy_peers.get(key).map_or(0, |class| class.at(tables.epoch).id);
        for (class, signature) in self.peers.reassign(signatures, installed, &mut dirty.fresh_classes) {
            if !dirty.fresh_classes.contains(&class) {
                self.invalidate_class(class, &signature, dirty);
            }
        }
        // At a start these are all the addresses of the cluster, so the smaller set joins the larger.
        if keys.len() > dirty.peers.len() {
            mem::swap(&mut keys, &mut dirty.peers);
        }
        dirty.peers.extend(keys);
    }

    fn invalidate_class(&self, class: u32, signature: &Signature, dirty: &mut DirtyKeys) {
        let subjects: BTreeSet<_> = signature.rules().flat_map(|rule| self.subjects.holders(rule)).collect();
        subjects.into_iter().for_each(|&subject| dirty.add_pairs(&[subject], &[class]));
    }

    pub(super) fn invalidate_fresh_classes(&self, dirty: &mut DirtyKeys) {
        for id in mem::take(&mut dirty.fresh_classes) {
            self.peers
                .get(id)
                .into_iter()
                .for_each(|class| self.invalidate_class(id, &class.signature, dirty));
        }
    }

    /// The veth's `policy_pods` entry, without the flags that come from settings.
    pub(super) fn pod(&self, index: &Index, interface: InterfaceIndex) -> Option<LocalPod> {
        let [ipv4, ipv6] = index.source_addresses(interface)?;
        let mut entry = LocalPod { ipv4, ipv6, ..LocalPod::default() };
        for subject in Subject::all_at(interface) {
            subject.field(&mut entry).id = self.subjects.members().get(&subject).copied().unwrap_or(0);
        }
        if [entry.egress, entry.audited_egress].into_iter().any(|subject| self.has_names(subject.id)) {
            entry.flags = LocalPod::LEARNS_NAMES;
        }
        Some(entry)
    }

    fn has_names(&self, subject: u32) -> bool {
        self.subjects.get(subject).is_some_and(|it| self.rules.names.are_in(&it.signature))
    }

    /// `None` if the subject or the class no longer exists, so that no lookup can reach the pair.
    pub(super) fn entries(&self, pair @ (subject, class): Pair) -> Option<Verdicts> {
        let subject = &self.subjects.get(subject.id)?.signature;
        let grant = |key: RuleRef, named_ports| Grant {
            id: key.id,
            rule: self.rules.get(key),
            named_ports,
            level: 0,
        };
        if class == ClassId::NONE {
            if subject.is_open {
                return Some(
                    [(all_protocols(pair), Verdict { flags: Verdict::OPEN, ..Verdict::default() })].into(),
                );
            }
            let grants = subject.matches.iter().map(|found| grant(found.rule, &found.named_ports));
            return Some(verdicts::entries(pair, grants.filter(|grant| grant.rule.is_for_any_peer())));
        }

        let class = &self.peers.get(class.id)?.signature;
        let shorter = if subject.matches.len() < class.matches.len() { subject } else { class };
        let has_names = self.rules.names.are_in(subject);
        let rules = subject.rules().take_while(|_| has_names).map(|rule| (rule, self.rules.get(rule)));
        let levels = names::levels(rules.filter(|(_, rule)| rule.is_admin()), class.is_for_names);
        let grants = shorter.rules().filter_map(|rule| {
            let (local, peer) = (subject.find(rule)?, class.find(rule)?);
            let destination = if rule.direction == Direction::Ingress { local } else { peer };
            Some(Grant {
                level: levels.get(&rule).copied().unwrap_or(0),
                ..grant(rule, &destination.named_ports)
            })
        });
        Some(verdicts::entries(pair, grants))
    }

    /// Whether an address keeps every permission when it moves from its enclosing block's class to another.
    pub(super) fn only_gains(&self, from: ClassId, to: ClassId) -> bool {
        let signature = |class: ClassId| match class {
            ClassId::NONE => Some(Signature::default()),
            _ => self.peers.get(class.id).map(|class| class.signature.clone()),
        };
        let (Some(old), Some(new)) = (signature(from), signature(to)) else { return false };
        // A block's class resolves no port names, so it loses an allowance only by losing a rule.
        if !old.rules().all(|rule| new.find(rule).is_some()) {
            return false;
        }
        let restricting = (new.matches.iter())
            .filter(|found| self.rules.get(found.rule).action != Action::Allow)
            .filter(|found| old.find(found.rule) != Some(found));
        let subjects: BTreeSet<_> = restricting.flat_map(|found| self.subjects.holders(found.rule)).collect();
        subjects.into_iter().all(|&id| {
            let entries = |class| self.entries((SubjectId { id }, class)).unwrap_or_default();
            let [any, old, new] = [ClassId::NONE, from, to].map(entries);
            let names = self.name_classes(id).into_iter().map(entries);
            names.chain([Verdicts::new()]).all(|name| verdicts::allows_no_less([&any, &name], &old, &new))
        })
    }

    fn name_classes(&self, subject: u32) -> BTreeSet<ClassId> {
        let rules =
            self.rules.names.rules.iter().filter(|&&rule| self.subjects.holders(rule).contains(&subject));
        let classes = rules.flat_map(|&rule| self.peers.holders(rule));
        let is_for_names = |&&id: &&u32| self.peers.get(id).is_some_and(|class| class.signature.is_for_names);
        classes.filter(is_for_names).map(|&id| ClassId { id }).collect()
    }
}
