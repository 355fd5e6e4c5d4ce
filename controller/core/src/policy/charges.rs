//! Charges each entry of `policy_rules` to a namespace, its quota owner, once the classes are known.
//!
//! All namespaces share the peer classes. One that splits peers into many classes therefore multiplies the entries of
//! another's rule that matches them all. The product is charged to the namespace with the larger factor.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};

use tidegate_common::Staged;

use super::desired::DesiredClasses;
use super::estimate::Sizes;
use super::rule::{RuleRef, port_entries};
use crate::Tables;
use crate::model::{Name, Text};

/// Multiplies the factor of a namespace that has just changed, so that it is refused before an established one.
const NEWCOMER_WEIGHT: usize = 4;

/// By namespace. Cluster policies are under the empty name.
pub(super) type Charges = BTreeMap<Text, Charge>;

#[derive(Default)]
pub(super) struct Charge {
    /// What the namespace's policies would take if there were no others.
    pub own: Sizes,
    /// All entries charged to the namespace, products included.
    pub entries: usize,
}

/// A rule's entries for any peer, and for each class that it holds.
struct Cost<'a> {
    policy: &'a Name,
    fixed: usize,
    per_class: usize,
}

/// A namespace, and a hash of its rules in one class. Port names are left out: the peers choose their numbers, so
/// classes that differ only in those count as products.
type Projection<'a> = (&'a Text, u64);

impl DesiredClasses {
    fn costs(&self) -> impl Iterator<Item = (RuleRef, Cost<'_>)> {
        self.rules.all().map(|(key, rule)| {
            let (subjects, (numbered, named)) = (self.subjects.holders(key).len(), port_entries(&rule.rule));
            let (fixed, per_class) =
                if rule.is_for_any_peer() { (numbered + named, named) } else { (0, numbered + named) };
            let (fixed, per_class) = (subjects * fixed, subjects * per_class);
            (key, Cost { policy: &rule.name.policy, fixed, per_class })
        })
    }

    /// What each namespace's rules take, each counted as if no other covered its ports.
    pub(super) fn entries_by_namespace(&self) -> BTreeMap<&Text, usize> {
        let mut entries = BTreeMap::new();
        for (key, cost) in self.costs() {
            *entries.entry(&cost.policy.namespace).or_default() +=
                cost.fixed + cost.per_class * self.peers.holders(key).len();
        }
        entries
    }

    /// The `changed` namespaces that count as new. At a start all have changed, so those that already have a rule in
    /// the `adopted` tables are left out.
    pub(super) fn newcomers(&self, changed: &BTreeSet<Text>, adopted: Option<&Tables>) -> BTreeSet<Text> {
        let verdicts =
            adopted.into_iter().flat_map(|it| it.policy_rules.values().map(|rule| rule.at(it.epoch)));
        let ids: BTreeSet<_> = verdicts.map(|verdict| verdict.rule).collect();
        let mut newcomers = changed.clone();
        for rule in ids.into_iter().filter_map(|id| self.rules.with_id(id)) {
            newcomers.remove(&rule.name.policy.namespace);
        }
        newcomers
    }

    pub(super) fn charges(&self, newcomers: &BTreeSet<Text>) -> Charges {
        let (costs, hasher) = (BTreeMap::from_iter(self.costs()), RandomState::new());
        let mut charges = Charges::new();
        let mut charge_own = |policy: &Name, entries| {
            let charge = charges.entry(policy.namespace.clone()).or_default();
            charge.own.entry(policy.clone()).or_default().rule_entries += entries;
            charge.entries += entries;
        };
        costs.values().for_each(|cost| charge_own(cost.policy, cost.fixed));

        // For each class: the namespaces with rules in it, and the entries that those rules take only because the class
        // was split from another.
        let mut classes: Vec<Vec<(Projection, usize)>> = Vec::new();
        let mut lookalikes: BTreeMap<Projection, usize> = BTreeMap::new();
        for signature in self.peers.signatures() {
            let mut matches: BTreeMap<&Text, Vec<_>> = BTreeMap::new();
            for found in signature.matches.iter() {
                matches.entry(&costs[&found.rule].policy.namespace).or_default().push(found.rule);
            }
            let projections = matches.into_iter().map(|(namespace, matches)| {
                let projection = (namespace, hasher.hash_one(&matches));
                let costs = matches.iter().map(|rule| &costs[rule]);
                let count = lookalikes.entry(projection).or_default();
                *count += 1;
                if *count == 1 {
                    costs.for_each(|cost| charge_own(cost.policy, cost.per_class));
                    return (projection, 0);
                }
                (projection, costs.map(|cost| cost.per_class).sum())
            });
            classes.push(projections.collect());
        }

        let mut ways: BTreeMap<&Text, usize> = BTreeMap::new();
        lookalikes.keys().for_each(|(namespace, _)| *ways.entry(namespace).or_default() += 1);
        let weight = |namespace: &Text| match namespace.as_str() {
            // Cluster policies cannot be refused, so a namespace must be the quota owner.
            "" => 0,
            _ if newcomers.contains(namespace) => NEWCOMER_WEIGHT,
            _ => 1,
        };
        for projections in classes {
            // The split is attributed to the namespace whose projection of this class is the rarest.
            let rarest = projections
                .iter()
                .map(|(projection, _)| projection)
                .min_by_key(|projection| lookalikes[projection]);
            let Some(&(splitter, _)) = rarest else { continue };
            for &((namespace, _), entries) in &projections {
                let is_splitters = weight(splitter) * ways[splitter] > weight(namespace) * entries;
                let quota_owner = if is_splitters { splitter } else { namespace };
                charges.entry(quota_owner.clone()).or_default().entries += entries;
            }
        }
        charges
    }
}
