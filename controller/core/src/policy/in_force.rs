//! The rules that select a local pod, indexed by the addresses that they can match.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use tidegate_common::dns::Patterns;
use tidegate_common::{NetworkKey, RuleId};

use super::classes::{Match, Signature};
use super::index::Index;
use super::names::Names;
use super::nodes::node_addresses;
use super::pods::addresses;
use super::rule::{BlockEdge, NamedRule, Rank, RuleName, RuleRef, resolve_port_names, selects};
use crate::groups::Groups;
use crate::model::{Direction, OrderedRule, Selector, Text};
use crate::trie::{Prefix, covering, within};

#[derive(Clone, Debug, Default)]
pub(crate) struct RulesInForce {
    rules: BTreeMap<RuleRef, NamedRule>,
    /// Keyed by the one namespace whose pods a rule can match, or by `None` if there may be several.
    by_reach: Groups<Option<Text>, RuleRef>,
    blocks: Groups<NetworkKey, BlockEdge>,
    with_nodes: BTreeSet<RuleRef>,
    pub(super) names: Names,
    /// Goes up when a rule comes or goes.
    pub revision: u64,
    /// Rule versions that were added or removed, and whose peers are not dirty yet.
    changed: Vec<(RuleRef, NamedRule)>,
}

fn reach(rule: &NamedRule) -> Option<Text> {
    (!rule.crosses_namespaces()).then(|| rule.name.policy.namespace.clone())
}

impl RulesInForce {
    pub(super) fn get(&self, rule: RuleRef) -> &NamedRule {
        &self.rules[&rule]
    }

    pub(crate) fn with_id(&self, id: RuleId) -> Option<&NamedRule> {
        let namesakes = self.rules.range(RuleRef::before_all(id)..).take_while(|(rule, _)| rule.id == id);
        namesakes.map(|(_, rule)| rule).min_by_key(|rule| &rule.name)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (RuleRef, &NamedRule)> {
        self.rules.iter().map(|(key, rule)| (*key, rule))
    }

    pub(crate) fn has_names(&self) -> bool {
        !self.names.rules.is_empty()
    }

    /// Returns whether anything changed.
    pub(super) fn set(&mut self, key: RuleRef, name: RuleName, rank: Rank, listed: &OrderedRule) -> bool {
        let OrderedRule { name: title, action, rule } = listed;
        let old = self.rules.get(&key);
        if old
            .is_some_and(|old| (&old.title, old.rank, old.action, &old.rule) == (title, rank, *action, rule))
        {
            return false;
        }
        let new = NamedRule { name, title: title.clone(), rank, action: *action, rule: rule.clone() };
        if !old.is_some_and(|old| old.classifies_like(&new)) {
            self.remove(key);
            self.by_reach.insert(reach(&new), key);
            new.block_edges(key).into_iter().for_each(|(prefix, edge)| self.blocks.insert(prefix, edge));
            self.with_nodes.extend(new.node_selectors().next().map(|_| key));
            self.names.add(key, &new);
            self.changed.push((key, new.clone()));
            self.revision += 1;
        }
        self.rules.insert(key, new);
        true
    }

    pub(super) fn remove(&mut self, key: RuleRef) {
        if let Some(old) = self.rules.remove(&key) {
            self.by_reach.remove(&reach(&old), &key);
            old.block_edges(key).iter().for_each(|(prefix, edge)| self.blocks.remove(prefix, edge));
            self.with_nodes.remove(&key);
            self.names.remove(key, &old);
            self.changed.push((key, old));
            self.revision += 1;
        }
    }

    /// Adds to `dirty` the addresses and prefixes that the rules changed since the last call match, or used to match.
    pub(super) fn invalidate_changed_peers(&mut self, index: &Index, dirty: &mut BTreeSet<NetworkKey>) {
        let changed = mem::take(&mut self.changed);

        let prefixes: BTreeSet<_> =
            changed.iter().flat_map(|(key, rule)| rule.block_edges(*key)).map(|edge| edge.0).collect();
        let mut outermost: Option<NetworkKey> = None;
        for prefix in prefixes {
            dirty.insert(prefix);
            if !outermost.is_some_and(|outer| outer.covers(&prefix)) {
                dirty.extend(within(self.blocks.as_map(), prefix).chain(index.pods.addresses_within(prefix)));
                dirty.extend(index.nodes.addresses_within(prefix));
                outermost = Some(prefix);
            }
        }

        for selector in changed.iter().flat_map(|(_, rule)| rule.node_selectors()) {
            let selected = index.nodes.all().filter(|(_, node)| selects(selector, &node.labels));
            dirty.extend(selected.flat_map(|(_, node)| node_addresses(node)));
        }

        let mut by_reach: BTreeMap<_, Vec<_>> = BTreeMap::new();
        changed.iter().for_each(|(_, rule)| by_reach.entry(reach(rule)).or_default().push(rule));
        for (reach, rules) in &by_reach {
            for namespace in reach.iter().chain(index.pods.namespaces().take_while(|_| reach.is_none())) {
                let labels = index.namespace_labels(namespace);
                let selectors: Vec<_> =
                    rules.iter().flat_map(|rule| rule.pod_selectors(namespace, &labels)).collect();
                for pod in index.pods.in_namespace(namespace).take_while(|_| !selectors.is_empty()) {
                    let is_dirty = addresses(pod).all(|address| dirty.contains(&address));
                    if !is_dirty && selectors.iter().any(|selector| selects(selector, &pod.labels)) {
                        dirty.extend(addresses(pod));
                    }
                }
            }
        }
        dirty.extend(mem::take(&mut self.names.dirty));
    }

    /// The rules with a block that covers the whole prefix.
    fn matching_blocks(&self, prefix: NetworkKey) -> BTreeSet<RuleRef> {
        let edges: BTreeSet<_> =
            covering(self.blocks.as_map(), prefix).flat_map(|(_, edges)| edges).collect();
        let intact = edges.iter().filter(|edge| !edges.contains(&BlockEdge { is_except: true, ..***edge }));
        intact.map(|edge| edge.rule).collect()
    }

    fn pod_selectors(&self, index: &Index, namespace: &Text) -> Vec<(RuleRef, &Selector)> {
        let labels = index.namespace_labels(namespace);
        let mut selectors = Vec::new();
        for &key in self.by_reach.get(&None).iter().chain(self.by_reach.get(&Some(namespace.clone()))) {
            selectors
                .extend(self.rules[&key].pod_selectors(namespace, &labels).map(|selector| (key, selector)));
        }
        selectors
    }
}

/// Works out peer classes, matching each namespace against the rules only once.
pub(super) struct PeerClassifier<'a> {
    rules: &'a RulesInForce,
    index: &'a Index,
    selectors: BTreeMap<&'a Text, Vec<(RuleRef, &'a Selector)>>,
    /// The innermost block around the last key, and the rules that match it. Keys come in order.
    block: Option<(NetworkKey, BTreeSet<RuleRef>)>,
}

impl<'a> PeerClassifier<'a> {
    pub(super) fn new(rules: &'a RulesInForce, index: &'a Index) -> Self {
        Self { rules, index, selectors: BTreeMap::new(), block: None }
    }

    fn matching_blocks(&mut self, key: NetworkKey) -> BTreeSet<RuleRef> {
        let Some((&innermost, _)) = covering(self.rules.blocks.as_map(), key).next() else {
            return BTreeSet::new();
        };
        self.block.take_if(|(last, _)| *last != innermost);
        self.block.get_or_insert_with(|| (innermost, self.rules.matching_blocks(innermost))).1.clone()
    }

    /// `None` if the key needs no entry, because the prefix around it has the same class.
    pub(super) fn classify(&mut self, key: NetworkKey) -> Option<Signature> {
        let Self { rules, index, .. } = *self;
        if [Patterns::EXACT, Patterns::WILDCARD].contains(&key.data.family) {
            return rules.names.classify(key);
        }
        let mut matching = self.matching_blocks(key);
        for labels in index.nodes.labels_at(&key) {
            let selects_node =
                |rule: &&RuleRef| rules.get(**rule).node_selectors().any(|it| selects(it, labels));
            matching.extend(rules.with_nodes.iter().filter(selects_node));
        }
        let owner = index.pods.owner(&key).and_then(|name| Some((&name.namespace, index.pods.get(name)?)));
        if let Some((namespace, pod)) = owner {
            let selectors =
                self.selectors.entry(namespace).or_insert_with(|| rules.pod_selectors(index, namespace));
            matching.extend(
                selectors.iter().filter(|(_, selector)| selects(selector, &pod.labels)).map(|(rule, _)| rule),
            );
        }

        let class: Vec<_> = (matching.into_iter())
            .map(|rule| match (owner, rule.direction) {
                (Some((_, pod)), Direction::Egress) => {
                    Match { rule, named_ports: resolve_port_names(&rules.get(rule).rule, pod) }
                }
                _ => Match::plain(rule),
            })
            // A rule without peers is in the any-peer entries, apart from its named ports.
            .filter(|found| !rules.get(found.rule).is_for_any_peer() || !found.named_ports.is_empty())
            .collect();
        let around = key.parent().map(|parent| self.matching_blocks(parent)).unwrap_or_default();
        let differs = !class.iter().cloned().eq(around.into_iter().map(Match::plain));
        differs.then(|| Signature { matches: class.into(), ..Signature::default() })
    }
}
