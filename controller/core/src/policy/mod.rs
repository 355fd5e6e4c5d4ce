//! Plans the policy maps: objects → classes → entries → stage, commit, delete.

mod admission;
mod charges;
mod classes;
mod desired;
mod estimate;
mod in_force;
mod index;
mod miss;
mod names;
mod nodes;
mod pods;
mod policies;
mod ports;
mod rule;
mod staging;
mod subject;
mod tenants;
mod verdicts;
mod view;
mod wording;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use desired::{DesiredClasses, DirtyKeys};
use in_force::RulesInForce;
use index::Index;
pub use miss::{Isolation, Miss, Question};
use policies::Spec;
pub use rule::RuleName;
use rule::selects;
use staging::{Action, Change, Changes, Desired, Schedule, changes};
pub use tenants::Oversized;
use tidegate_common::{ClassId, InterfaceIndex, LocalPod, NetworkKey, RuleKey, Verdict};
use verdicts::{Pair, all_protocols};
pub use view::{PolicyView, RuleView};

use crate::model::{Name, PolicyKind, Selector, Text};
use crate::plan::Work;
use crate::trie::{Prefix, longest_match, within};
use crate::{Config, Tables};

#[derive(Clone, Debug)]
pub(crate) struct Policy {
    pub index: Index,
    desired: DesiredClasses,
    dirty: DirtyKeys,
    has_planned: bool,
    audit: bool,
    any_source: Vec<(Text, Selector)>,
}

impl Policy {
    pub(crate) fn new(config: &Config, tables: &Tables) -> Self {
        let dirty = DirtyKeys {
            pods: tables.policy_pods.keys().copied().collect(),
            peers: tables.policy_peers.keys().copied().collect(),
            pairs: tables.policy_rules.keys().map(pair_of).collect(),
            ..DirtyKeys::default()
        };
        let (audit, any_source) = (config.audit, config.any_source.clone());
        let desired = DesiredClasses::new(tables);
        Self { index: Index::default(), desired, dirty, has_planned: false, audit, any_source }
    }

    pub(crate) fn set(&mut self, kind: PolicyKind, name: Name, policy: Option<impl Into<Spec>>) {
        let mut spec = policy.map(Into::into);
        spec.iter_mut().for_each(|spec| spec.audited |= self.audit);
        self.index.set_policy(kind, name, spec);
    }

    pub(crate) fn has(&self, kind: PolicyKind, name: &Name, policy: impl Into<Spec>) -> bool {
        let mut spec = policy.into();
        spec.audited |= self.audit;
        self.index.policies.get(kind, name).is_some_and(|stored| *stored.spec == spec)
    }

    pub(crate) fn rules(&self) -> &RulesInForce {
        &self.desired.rules
    }

    pub(crate) fn schedule(&mut self, tables: &Tables) -> Schedule {
        let is_first = !mem::replace(&mut self.has_planned, true);
        if !is_first && self.is_settled() && self.index.tenants.due.is_empty() {
            return Schedule::default();
        }
        let checked = self.index.admit();
        self.desired.refresh(&mut self.index, tables, &mut self.dirty);
        while !(self.dirty.pairs.is_empty() && self.dirty.fresh_classes.is_empty())
            && self.index.refuse_by_classes(&self.desired, || {
                self.desired.newcomers(&checked, is_first.then_some(tables))
            })
        {
            self.desired.refresh(&mut self.index, tables, &mut self.dirty);
        }
        self.desired.invalidate_fresh_classes(&mut self.dirty);
        let changes = Changes {
            pods: self.pod_changes(tables),
            peers: self.peer_changes(tables),
            rules: self.rule_changes(tables),
        };
        // Keep only the keys that really differ, so that dirty keys do not pile up while writes keep failing.
        self.dirty = DirtyKeys::default();
        self.dirty.pods = changes.pods.iter().map(|change| change.key).collect();
        self.dirty.peers = changes.peers.iter().map(|change| change.key).collect();
        self.dirty.pairs = changes.rules.iter().map(|change| pair_of(&change.key)).collect();
        Schedule { epoch: tables.epoch, is_direct: self.only_admits_new_peers(&changes), changes }
    }

    pub(crate) fn settle(&mut self, unfinished: &BTreeSet<Work>) {
        if !unfinished.contains(&Work::Policy) {
            self.dirty = DirtyKeys::default();
        }
    }

    pub(crate) fn is_settled(&self) -> bool {
        let DirtyKeys { pods, peers, pairs, .. } = &self.dirty;
        let is_written = pods.is_empty() && peers.is_empty() && pairs.is_empty();
        is_written && self.index.dirty_veths.is_empty() && self.index.dirty_peers.is_empty()
    }

    fn pod(&self, interface: InterfaceIndex) -> Option<LocalPod> {
        let (name, pod) = self.index.pod_on(interface)?;
        let is_exempt = (self.any_source.iter())
            .any(|(namespace, pods)| *namespace == name.namespace && selects(pods, &pod.labels));
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let flags = flag(is_exempt, LocalPod::ANY_SOURCE) | flag(self.audit, LocalPod::SOURCE_AUDITED);
        let entry = self.desired.pod(&self.index, interface)?;
        Some(LocalPod { flags: flags | entry.flags, ..entry })
    }

    fn pod_changes(&self, tables: &Tables) -> Vec<Change<InterfaceIndex, LocalPod>> {
        let entry = |key| self.pod(key).map_or(Desired::Covered(LocalPod::default()), Desired::Entry);
        let entries = self.dirty.pods.iter().map(|&key| (key, entry(key)));
        changes(&tables.policy_pods, tables.epoch, |_| None, entries)
    }

    fn peer_changes(&self, tables: &Tables) -> Vec<Change<NetworkKey, ClassId>> {
        let desired = self.desired.peers.members();
        let entry = |key| match desired.get(&key) {
            Some(&id) => Desired::Entry(ClassId { id }),
            None if self.desired.subjects.members().is_empty() => Desired::Unreachable,
            None => Desired::Covered(longest_match(desired, key).map_or(ClassId::NONE, |&id| ClassId { id })),
        };
        let around = |key: NetworkKey| longest_match(&tables.policy_peers, key.parent()?);
        let entries = self.dirty.peers.iter().map(|&key| (key, entry(key)));
        changes(&tables.policy_peers, tables.epoch, around, entries)
    }

    fn rule_changes(&self, tables: &Tables) -> Vec<Change<RuleKey, Verdict>> {
        let entries = self.dirty.pairs.iter().flat_map(|&pair| {
            let installed = within(&tables.policy_rules, all_protocols(pair));
            let Some(desired) = self.desired.entries(pair) else {
                return installed.map(|key| (key, Desired::Unreachable)).collect::<Vec<_>>();
            };
            let covered = |key| (key, Desired::Covered(verdicts::lookup(&desired, key)));
            let leaving = installed.filter(|key| !desired.contains_key(key)).map(covered);
            leaving.chain(desired.iter().map(|(&key, &verdict)| (key, Desired::Entry(verdict)))).collect()
        });
        let around = |key: RuleKey| longest_match(&tables.policy_rules, key.parent()?);
        changes(&tables.policy_rules, tables.epoch, around, entries)
    }

    /// Whether every write is either unreachable so far, or only allows more for one new address. No open connection
    /// can then lose its verdict, so no commit is needed.
    fn only_admits_new_peers(&self, changes: &Changes) -> bool {
        let classes = &self.desired.peers;
        let mut arrivals: BTreeMap<ClassId, usize> = BTreeMap::new();
        changes.peers.iter().for_each(|change| *arrivals.entry(change.after).or_default() += 1);
        let is_unused =
            |id: ClassId| classes.get(id.id).is_some_and(|class| arrivals.get(&id) == Some(&class.size));

        changes.pods.is_empty()
            && changes.peers.iter().all(|change| change.action == Action::Add)
            && changes
                .rules
                .iter()
                .all(|change| change.action == Action::Add && is_unused(change.key.data.peer))
            && BTreeSet::from_iter(changes.peers.iter().map(|change| (change.before, change.after)))
                .into_iter()
                .all(|(before, after)| self.desired.only_gains(before, after))
    }
}

fn pair_of(key: &RuleKey) -> Pair {
    (key.data.subject, key.data.peer)
}
