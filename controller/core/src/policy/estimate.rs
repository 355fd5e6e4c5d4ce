//! What the NetworkPolicies of one namespace would take, counted from the objects alone.
//!
//! The classes of `ipBlock`s do not depend on the cluster, so they are counted here. A rule's selectors count as one
//! class here, and [`super::charges`] counts them exactly.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use tidegate_common::NetworkKey;

use super::policies::Stored;
use crate::model::{Direction, Name, Peer, Rule};
use crate::trie::{Prefix, network_key};

/// The assumed number of pods for a peer that reaches beyond its namespace. The real number depends on other tenants,
/// so it is not used.
const FOREIGN_PODS: usize = 1000;
/// The least number of pods assumed for a peer within the namespace, since pods may come later.
const OWN_PODS: usize = 100;
/// Trying a selector on a pod is cheap, and in a large namespace it mostly fails.
const PODS_PER_STEP: usize = 4;

/// A policy's rules for one direction, and how many local pods and subject classes they apply to.
pub(super) struct Use<'a> {
    pub policy: &'a Stored,
    pub direction: Direction,
    pub pods: usize,
    pub subjects: usize,
}

/// Upper bounds: each rule counts as if no other covered its ports.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Size {
    pub rule_entries: usize,
    pub peer_entries: usize,
    pub work: usize,
}

impl Size {
    pub(super) fn entries(&self) -> usize {
        self.rule_entries + self.peer_entries
    }
}

pub(super) type Sizes = BTreeMap<Name, Size>;

pub(super) fn total(sizes: &Sizes) -> Size {
    sizes.values().fold(Size::default(), |sum, size| Size {
        rule_entries: sum.rule_entries + size.rule_entries,
        peer_entries: sum.peer_entries + size.peer_entries,
        work: sum.work + size.work,
    })
}

/// A lower bound on the work, from each policy's totals alone.
pub(super) fn measure_work(uses: &[Use], pods_in_namespace: usize) -> Sizes {
    let mut sizes = Sizes::new();
    for Use { policy, direction, pods, .. } in uses {
        let bulk = policy.bulk(*direction);
        sizes.entry(policy.name.clone()).or_default().work += pods * bulk.ports.len()
            + bulk.items
            + bulk.own_selectors * pods_in_namespace.max(OWN_PODS) / PODS_PER_STEP
            + bulk.foreign_selectors * FOREIGN_PODS;
    }
    sizes
}

pub(super) fn measure(uses: &[Use], pods_in_namespace: usize) -> Sizes {
    let rules = Vec::from_iter(uses.iter().flat_map(|it| it.policy.spec.matchers(it.direction)));
    let mut reaches = sweep(&rules).into_iter();
    let mut sizes = measure_work(uses, pods_in_namespace);
    for it in uses {
        let size = sizes.entry(it.policy.name.clone()).or_default();
        let rules = it.policy.spec.matchers(it.direction);
        for ((rule, &ports), reach) in rules.zip(&it.policy.bulk(it.direction).ports).zip(&mut reaches) {
            let is_block = |peer: &Peer| matches!(peer, Peer::Block { .. });
            let has_others = !rule.peers.as_ref().is_some_and(|peers| peers.iter().all(is_block));
            size.rule_entries += it.subjects * (reach.classes + usize::from(has_others)) * ports as usize;
            size.peer_entries += reach.new_prefixes;
            size.work += reach.edges + if reach.is_in_deepest { FOREIGN_PODS } else { 0 };
        }
    }
    sizes
}

/// What lies in the blocks of one rule.
#[derive(Clone, Copy, Default)]
struct Reach {
    classes: usize,
    /// The number of blocks and exceptions around each of the `new_prefixes`, summed.
    edges: usize,
    /// The prefixes that this rule is the first to list.
    new_prefixes: usize,
    /// Whether the rule matches the prefix that most rules match. Each pod there is tested against all those rules.
    is_in_deepest: bool,
}

/// A block, or one of its exceptions.
#[derive(Clone, Copy)]
struct Edge {
    prefix: NetworkKey,
    rule: usize,
    block: usize,
    is_except: bool,
}

/// Visits the prefixes from the outside in, and tracks the holders: the rules that match the current prefix.
#[derive(Default)]
struct Sweep {
    reaches: Vec<Reach>,
    /// For each block: 1 for each of its exceptions around the prefix, and -1 if the block itself is. The block matches
    /// the prefix if the sum is negative.
    blocks: Vec<isize>,
    /// For each rule: how many of its blocks match the prefix, and the counts of `classes` and `prefixes` when it began
    /// to match.
    rules: Vec<(usize, usize, usize)>,
    holders: usize,
    /// A sum of hashes stands for the set of holders, which would take too long to list each time.
    hashes: Vec<u64>,
    hash: u64,
    classes: HashSet<u64>,
    prefixes: usize,
    /// The most holders that a prefix had, and its number.
    deepest: (usize, usize),
    /// The numbers of the prefixes that each rule held.
    spans: Vec<(usize, Range<usize>)>,
}

fn sweep(rules: &[&Rule]) -> Vec<Reach> {
    let (count, mut edges, mut blocks) = (rules.len(), Vec::new(), 0);
    for (rule, listed) in rules.iter().enumerate() {
        for peer in listed.peers.iter().flatten() {
            if let Peer::Block { network, except } = peer {
                let edge = |prefix, is_except| Edge { prefix, rule, block: blocks, is_except };
                edges.push(edge(network_key(*network), false));
                edges.extend(except.iter().map(|&network| edge(network_key(network), true)));
                blocks += 1;
            }
        }
    }
    // This sort is quick where the policies list their blocks in order.
    edges.sort_by_key(|edge| edge.prefix);

    let hasher = RandomState::new();
    let mut sweep = Sweep {
        reaches: vec![Reach::default(); count],
        blocks: vec![0; blocks],
        rules: vec![(0, 0, 0); count],
        hashes: (0..count).map(|rule| hasher.hash_one(rule)).collect(),
        classes: HashSet::with_capacity(edges.len()),
        spans: Vec::with_capacity(blocks),
        ..Sweep::default()
    };
    let mut around: Vec<Edge> = Vec::new();
    for here in edges.chunk_by(|one, next| one.prefix == next.prefix) {
        while let Some(edge) = around.pop_if(|edge| !edge.prefix.covers(&here[0].prefix)) {
            sweep.cross(edge, -1);
        }
        here.iter().for_each(|&edge| sweep.cross(edge, 1));
        around.extend(here);
        let first = &mut sweep.reaches[here[0].rule];
        (first.new_prefixes, first.edges) = (first.new_prefixes + 1, first.edges + around.len());
        sweep.classes.insert(sweep.hash);
        sweep.deepest = sweep.deepest.max((sweep.holders, sweep.prefixes));
        sweep.prefixes += 1;
    }
    around.into_iter().rev().for_each(|edge| sweep.cross(edge, -1));
    for (rule, span) in sweep.spans {
        sweep.reaches[rule].is_in_deepest |= span.contains(&sweep.deepest.1);
    }
    sweep.reaches
}

impl Sweep {
    /// Enters an edge if `way` is 1, and leaves it if `way` is -1.
    fn cross(&mut self, edge: Edge, way: isize) {
        let block = &mut self.blocks[edge.block];
        let held = *block < 0;
        *block += if edge.is_except { way } else { -way };
        if held == (*block < 0) {
            return;
        }
        let (holding, classes, prefixes) = &mut self.rules[edge.rule];
        let hash = self.hashes[edge.rule];
        *holding = if held { *holding - 1 } else { *holding + 1 };
        if !held && *holding == 1 {
            (*classes, *prefixes) = (self.classes.len(), self.prefixes);
            (self.holders, self.hash) = (self.holders + 1, self.hash.wrapping_add(hash));
        } else if held && *holding == 0 {
            self.reaches[edge.rule].classes += self.classes.len() - *classes;
            self.spans.push((edge.rule, *prefixes..self.prefixes));
            (self.holders, self.hash) = (self.holders - 1, self.hash.wrapping_sub(hash));
        }
    }
}
