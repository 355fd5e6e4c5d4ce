//! One rule of one policy: its names, and what it matches.

use std::fmt;

use ipnet::{Ipv4Net, Ipv6Net};
use tidegate_common::{NetworkKey, RuleId};

use super::ports::prefixes;
use crate::model::{
    Action, Direction, DomainPattern, Labels, Name, Operator, Peer, Pod, PolicyKind, Protocol, Rule,
    RulePort, Selector, Text, Tier,
};
use crate::trie::network_key;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuleName {
    pub kind: PolicyKind,
    /// The namespace is empty for the kinds that have none.
    pub policy: Name,
    pub direction: Direction,
    /// The position in the policy's `ingress` or `egress` list, from 0.
    pub index: usize,
}

impl RuleName {
    /// FNV-1a, so that every agent of every version gives a rule the same id.
    pub fn id(&self) -> RuleId {
        const OFFSET_BASIS: u32 = 0x811c_9dc5;
        const PRIME: u32 = 0x0100_0193;
        let index = (self.index as u32).to_be_bytes();
        let Name { namespace, name } = &self.policy;
        // No namespace has a capital letter, so a kind can stand in for one.
        let scope = if self.kind == PolicyKind::NetworkPolicy { namespace } else { self.kind.as_str() };
        let parts: [&[u8]; 5] = [scope.as_bytes(), b"/", name.as_bytes(), &[self.direction as u8], &index];
        let hash = parts
            .into_iter()
            .flatten()
            .fold(OFFSET_BASIS, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(PRIME));
        RuleId { id: hash.max(1) }
    }
}

impl fmt::Display for RuleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kind != PolicyKind::NetworkPolicy {
            write!(f, "{} ", self.kind.as_str())?;
        }
        write!(f, "{} {}[{}]", self.policy, self.direction.as_str(), self.index)
    }
}

/// A cluster policy's tier and priority. A NetworkPolicy has neither.
pub(super) type Rank = Option<(Tier, i32)>;

/// A number that identifies a policy from its creation to its deletion. Never 0.
pub(super) type PolicySerial = u64;

/// A [`RuleName`] that is cheap to compare. Unlike the id alone it cannot collide, so no verdict
/// depends on a hash. Of two rules that allow the same ports, the lesser is named in the verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RuleRef {
    pub id: RuleId,
    policy: PolicySerial,
    pub direction: Direction,
    index: u32,
}

impl RuleRef {
    pub(super) fn new(name: &RuleName, policy: PolicySerial) -> Self {
        Self { id: name.id(), policy, direction: name.direction, index: name.index as u32 }
    }

    /// Sorts just before every rule with this id.
    pub(super) fn before_all(id: RuleId) -> Self {
        Self { id, policy: 0, direction: Direction::Ingress, index: 0 }
    }
}

/// A prefix that one `ipBlock` takes in or leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BlockEdge {
    pub rule: RuleRef,
    /// Which of the rule's peers: an `except` narrows its own block alone.
    pub peer: usize,
    pub is_except: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct NamedRule {
    pub name: RuleName,
    /// The `name` field of a cluster policy's rule, or empty.
    pub title: Text,
    pub rank: Rank,
    pub action: Action,
    pub rule: Rule,
}

static EVERY_POD: Selector = Selector(Vec::new());

impl NamedRule {
    /// Whether the rule goes into the any-peer entries. An ordered rule never does, since those entries are read last.
    /// If it has no peers, it gets the blocks `0.0.0.0/0` and `::/0`.
    pub(super) fn is_for_any_peer(&self) -> bool {
        self.rule.peers.is_none() && self.rank.is_none()
    }

    /// Whether both rules put addresses into the same peer classes.
    pub(super) fn classifies_like(&self, other: &Self) -> bool {
        self.rule.peers == other.rule.peers
            && self.has_names() == other.has_names()
            && self.peer_port_names().eq(other.peer_port_names())
    }

    /// Whether pods outside the policy's namespace can be its peers.
    pub(super) fn crosses_namespaces(&self) -> bool {
        self.looks_at_every_pod()
            || self.peers().any(|peer| matches!(peer, Peer::Pods { namespaces: Some(_), .. }))
    }

    /// The selectors that pick the rule's peers in one namespace.
    pub(super) fn pod_selectors(&self, namespace: &Text, labels: &Labels) -> impl Iterator<Item = &Selector> {
        let listed = self.peers().filter_map(move |peer| match peer {
            Peer::Pods { namespaces: None, pods } if *namespace == self.name.policy.namespace => Some(pods),
            Peer::Pods { namespaces: Some(namespaces), pods } if selects(namespaces, labels) => Some(pods),
            _ => None,
        });
        listed.chain(self.looks_at_every_pod().then_some(&EVERY_POD))
    }

    pub(super) fn node_selectors(&self) -> impl Iterator<Item = &Selector> {
        self.peers().filter_map(Peer::nodes)
    }

    pub(super) fn is_admin(&self) -> bool {
        matches!(self.rank, Some((Tier::Admin, _)))
    }

    fn domain_names(&self) -> impl Iterator<Item = &Text> {
        let may_have =
            self.is_admin() && self.action == Action::Allow && self.name.direction == Direction::Egress;
        self.peers().filter(move |_| may_have).filter_map(Peer::domain_names).flatten()
    }

    pub(super) fn has_names(&self) -> bool {
        self.domain_names().next().is_some()
    }

    pub(super) fn has_addresses(&self) -> bool {
        self.rule.peers.is_none() || self.peers().any(|peer| peer.domain_names().is_none())
    }

    /// For each of its domain names, the [keys](DomainPattern::keys).
    pub(super) fn pattern_keys(&self) -> impl Iterator<Item = Vec<NetworkKey>> {
        self.domain_names().filter_map(|text| Some(text.parse::<DomainPattern>().ok()?.keys()))
    }

    pub(super) fn block_edges(&self, rule: RuleRef) -> Vec<(NetworkKey, BlockEdge)> {
        if self.rule.peers.is_none() && !self.is_for_any_peer() {
            let everything = [Ipv4Net::default().into(), Ipv6Net::default().into()];
            return everything
                .map(|all| (network_key(all), BlockEdge { rule, peer: 0, is_except: false }))
                .into();
        }
        let mut edges = Vec::new();
        for (peer, listed) in self.peers().enumerate() {
            if let Peer::Block { network, except } = listed {
                let edge = |network, is_except| (network_key(network), BlockEdge { rule, peer, is_except });
                edges.push(edge(*network, false));
                edges.extend(except.iter().map(|&network| edge(network, true)));
            }
        }
        edges
    }

    fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.rule.peers.iter().flatten()
    }

    /// The port names that are resolved at the peer. Only egress has any, as names are resolved at the destination.
    fn peer_port_names(&self) -> impl Iterator<Item = (Protocol, &Text)> {
        port_names(&self.rule).filter(|_| self.name.direction == Direction::Egress)
    }

    fn looks_at_every_pod(&self) -> bool {
        self.is_for_any_peer() && self.peer_port_names().next().is_some()
    }
}

/// How many entries the rule's numbered ports take, and how many its port names do.
pub(super) fn port_entries(rule: &Rule) -> (usize, usize) {
    (rule.ports.as_ref().map_or(1, |ports| prefixes(ports, &[]).count()), port_names(rule).count())
}

pub(super) fn port_names(rule: &Rule) -> impl Iterator<Item = (Protocol, &Text)> {
    rule.ports.iter().flatten().filter_map(|port| match port {
        RulePort::Named(protocol, name) => Some((*protocol, name)),
        RulePort::Range(..) => None,
    })
}

/// The numbers that the rule's port names have at a destination, sorted.
pub(super) fn resolve_port_names(rule: &Rule, destination: &Pod) -> Box<[(Protocol, u16)]> {
    let mut ports: Vec<_> = (destination.ports.iter())
        .filter(|port| port_names(rule).any(|named| named == (port.protocol, &port.name)))
        .map(|port| (port.protocol, port.port))
        .collect();
    ports.sort_unstable();
    ports.dedup();
    ports.into()
}

pub(super) fn selects(selector: &Selector, labels: &Labels) -> bool {
    selector.0.iter().all(|requirement| {
        let value = labels.get(&requirement.key);
        match &requirement.operator {
            Operator::In(values) => value.is_some_and(|value| values.contains(value)),
            Operator::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    })
}
