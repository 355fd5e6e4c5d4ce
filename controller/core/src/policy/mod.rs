//! Plans the policy maps: objects → classes → entries → stage, commit, delete.

mod classes;
mod in_force;
mod index;
mod pods;
mod ports;
mod rule;
mod staging;
mod wanted;

use std::collections::{BTreeMap, BTreeSet};

use tidegate_common::{ClassId, InterfaceIndex, LocalPod, NetworkKey, RuleId, RuleKey, Verdict};

use classes::find;
use index::Index;
use ports::{Pair, all_protocols};
pub use rule::RuleName;
use staging::{Action, Change, Schedule, Wish, changes};
use wanted::{Marks, Wanted};

use crate::plan::Work;
use crate::trie::{Prefix, longest_match, within};
use crate::{Op, Plan, Tables};

#[derive(Clone, Debug)]
pub struct Policy {
    pub index: Index,
    wanted: Wanted,
    marks: Marks,
}

struct Changes {
    pods: Vec<Change<InterfaceIndex, LocalPod>>,
    peers: Vec<Change<NetworkKey, ClassId>>,
    rules: Vec<Change<RuleKey, Verdict>>,
}

impl Policy {
    pub fn new(tables: &Tables) -> Self {
        let marks = Marks {
            pods: tables.policy_pods.keys().copied().collect(),
            peers: tables.policy_peers.keys().copied().collect(),
            pairs: tables.policy_rules.keys().map(pair_of).collect(),
        };
        Self { index: Index::default(), wanted: Wanted::new(tables), marks }
    }

    pub fn rule(&self, id: RuleId) -> Option<RuleName> {
        self.wanted.rules.name(id).cloned()
    }

    pub(crate) fn plan(&mut self, tables: &Tables, plan: &mut Plan) {
        self.wanted.refresh(&mut self.index, tables, &mut self.marks);
        let changes = Changes {
            pods: self.pod_changes(tables),
            peers: self.peer_changes(tables),
            rules: self.rule_changes(tables),
        };
        // Marks must not pile up while writes keep failing.
        self.marks = Marks {
            pods: changes.pods.iter().map(|change| change.key).collect(),
            peers: changes.peers.iter().map(|change| change.key).collect(),
            pairs: changes.rules.iter().map(|change| pair_of(&change.key)).collect(),
        };

        let mut schedule = Schedule::new(tables.epoch, self.only_admits_new_peers(&changes));
        // The order matters to direct writes: a class has its rules before it has members, and an
        // `except` is there before the block around it.
        schedule.add(Op::PolicyRule, &changes.rules);
        schedule.add(Op::PolicyPeer, changes.peers.iter().rev());
        schedule.add(Op::PolicyPod, &changes.pods);
        schedule.append_to(plan);
    }

    pub(crate) fn settle(&mut self, unfinished: &BTreeSet<Work>) {
        if !unfinished.contains(&Work::Policy) {
            self.marks = Marks::default();
        }
    }

    fn pod_changes(&self, tables: &Tables) -> Vec<Change<InterfaceIndex, LocalPod>> {
        let wish =
            |key| self.wanted.pod(&self.index, key).map_or(Wish::Covered(LocalPod::default()), Wish::Entry);
        changes(
            &tables.policy_pods,
            tables.epoch,
            |_| None,
            self.marks.pods.iter().map(|&key| (key, wish(key))),
        )
    }

    fn peer_changes(&self, tables: &Tables) -> Vec<Change<NetworkKey, ClassId>> {
        let wanted = self.wanted.peers.members();
        let wish = |key| match wanted.get(&key) {
            Some(&id) => Wish::Entry(ClassId { id }),
            None if self.wanted.subjects.members().is_empty() => Wish::Unreachable,
            None => Wish::Covered(longest_match(wanted, key).map_or(ClassId::NONE, |&id| ClassId { id })),
        };
        let around = |key: NetworkKey| longest_match(&tables.policy_peers, key.parent()?);
        changes(
            &tables.policy_peers,
            tables.epoch,
            around,
            self.marks.peers.iter().map(|&key| (key, wish(key))),
        )
    }

    fn rule_changes(&self, tables: &Tables) -> Vec<Change<RuleKey, Verdict>> {
        let wishes = self.marks.pairs.iter().flat_map(|&pair| {
            let installed = within(&tables.policy_rules, all_protocols(pair));
            let Some(wanted) = self.wanted.entries(pair) else {
                return installed.map(|key| (key, Wish::Unreachable)).collect::<Vec<_>>();
            };
            let covered =
                |key| (key, Wish::Covered(longest_match(&wanted, key).copied().unwrap_or_default()));
            let leaving = installed.filter(|key| !wanted.contains_key(key)).map(covered);
            leaving.chain(wanted.iter().map(|(&key, &verdict)| (key, Wish::Entry(verdict)))).collect()
        });
        let around = |key: RuleKey| longest_match(&tables.policy_rules, key.parent()?);
        changes(&tables.policy_rules, tables.epoch, around, wishes)
    }

    /// Whether every write either cannot be seen yet or lets one new key do more than it could. No open
    /// connection can then lose its verdict, so there is nothing for a commit to do.
    fn only_admits_new_peers(&self, changes: &Changes) -> bool {
        let classes = &self.wanted.peers;
        // The class around a new key is a block's, which resolves no port names, so rules alone tell.
        let gains = |before: ClassId, after: ClassId| match (classes.get(before.id), classes.get(after.id)) {
            (Some(before), Some(after)) => {
                before.signature.iter().all(|had| find(&after.signature, had.rule).is_some())
            }
            _ => before == ClassId::NONE,
        };
        let mut arrivals: BTreeMap<ClassId, usize> = BTreeMap::new();
        changes.peers.iter().for_each(|change| *arrivals.entry(change.after).or_default() += 1);
        let is_unused =
            |id: ClassId| classes.get(id.id).is_some_and(|class| arrivals.get(&id) == Some(&class.size));

        changes.pods.is_empty()
            && changes
                .peers
                .iter()
                .all(|change| change.action == Action::Add && gains(change.before, change.after))
            && changes
                .rules
                .iter()
                .all(|change| change.action == Action::Add && is_unused(change.key.data.peer))
    }
}

fn pair_of(key: &RuleKey) -> Pair {
    (key.data.subject, key.data.peer)
}
