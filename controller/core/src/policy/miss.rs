//! Why a policy does not allow a connection. The tables give the verdict; this only explains it.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use tidegate_common::InterfaceIndex;

use super::index::Index;
use super::policies::Stored;
use super::rule::{RuleName, port_names, resolve_port_names, selects};
use crate::model::{Action, Direction, Name, Peer, Protocol, Rule, RulePort, Text, Tier};
use crate::trie::{Prefix, host_key, network_key};

/// A connection as one local pod's policy sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Question {
    pub interface: InterfaceIndex,
    pub direction: Direction,
    pub peer: IpAddr,
    pub protocol: u8,
    /// The destination's, or 0 for a protocol without ports.
    pub port: u16,
}

/// A NetworkPolicy that isolates the pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Isolation {
    pub policy: Name,
    pub audited: bool,
    /// The position of the rule that allows the connection or comes nearest. `None` if there are no rules.
    pub rule: Option<usize>,
    /// `None` if that rule allows the connection.
    pub miss: Option<Miss>,
}

/// Why a rule does not match. The nearest miss sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Miss {
    NoSuchPortName(Text),
    /// The port is listed under another protocol alone.
    Protocol {
        port: u16,
        listed: Protocol,
    },
    Port(u16),
    Portless,
    Except(IpNet),
    Peer,
    PeerAndPort,
    Unreadable,
    Oversized,
    NoRules,
}

impl fmt::Display for Miss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoSuchPortName(name) => write!(f, "peer matches, the destination has no port named {name}"),
            Self::Protocol { port, listed } => {
                write!(f, "peer matches, port {port} is listed only for {listed}")
            }
            Self::Port(port) => write!(f, "peer matches, port {port} is not listed"),
            Self::Portless => {
                f.write_str("peer matches, but the rule lists ports and this protocol has none")
            }
            Self::Except(network) => write!(f, "port matches, address is in except {network}"),
            Self::Peer => f.write_str("port matches, peer is not selected"),
            Self::PeerAndPort => f.write_str("neither peer nor port matches"),
            Self::Unreadable => f.write_str("the rule cannot be read, so it allows nothing"),
            Self::Oversized => f.write_str("the policy is too large for this node, so it allows nothing"),
            Self::NoRules => f.write_str("it has no rules for this direction"),
        }
    }
}

impl Index {
    pub(crate) fn isolators(&self, interface: InterfaceIndex, direction: Direction) -> Vec<(&Name, bool)> {
        let policies = self.policies_on(interface, direction).into_iter();
        policies.filter(|it| it.spec.isolates()).map(|it| (&it.name, it.spec.audited)).collect()
    }

    pub(crate) fn isolation(&self, question: &Question) -> Vec<Isolation> {
        let policies = self.policies_on(question.interface, question.direction);
        let isolation = |policy: &Stored| {
            let misses = policy.rules(question.direction);
            let nearest =
                misses.map(|(name, listed)| (self.miss(policy, &listed.rule, question), name.index)).min();
            let (miss, rule) = nearest.map_or((Some(Miss::NoRules), None), |(miss, rule)| (miss, Some(rule)));
            Isolation { policy: policy.name.clone(), audited: policy.spec.audited, rule, miss }
        };
        policies.into_iter().filter(|policy| policy.spec.isolates()).map(isolation).collect()
    }

    pub(crate) fn passing_rule(&self, question: &Question, tier: Tier) -> Option<RuleName> {
        let mut policies = self.policies_on(question.interface, question.direction);
        policies.retain(|policy| policy.spec.tier() == Some(tier) && !policy.spec.audited);
        policies.sort_by_key(|policy| policy.precedence());
        let (name, first) = policies.into_iter().find_map(|policy| {
            policy
                .rules(question.direction)
                .find(|(_, listed)| self.miss(policy, &listed.rule, question).is_none())
        })?;
        (first.action == Action::Pass).then_some(name)
    }

    fn miss(&self, policy: &Stored, rule: &Rule, question: &Question) -> Option<Miss> {
        if self.is_oversized(policy) {
            return Some(Miss::Oversized);
        }
        if rule.peers.as_ref().is_some_and(Vec::is_empty) || rule.ports.as_ref().is_some_and(Vec::is_empty) {
            return Some(Miss::Unreadable);
        }
        let peers = rule.peers.iter().flatten().map(|peer| self.peer_miss(policy, peer, question.peer));
        match (peers.min().flatten(), self.port_miss(rule, question)) {
            (Some(_), Some(_)) => Some(Miss::PeerAndPort),
            (peer, port) => peer.or(port),
        }
    }

    fn peer_miss(&self, policy: &Stored, peer: &Peer, address: IpAddr) -> Option<Miss> {
        let address = host_key(address);
        let holds = |network: &&IpNet| network_key(**network).covers(&address);
        let matches = match peer {
            Peer::Block { network, except } if holds(&network) => {
                return except.iter().find(holds).copied().map(Miss::Except);
            }
            Peer::Block { .. } => false,
            Peer::Nodes(nodes) => self.nodes.labels_at(&address).any(|labels| selects(nodes, labels)),
            Peer::Pods { namespaces, pods } => self.pods.owner(&address).is_some_and(|name| {
                let in_namespace = match namespaces {
                    None => name.namespace == policy.name.namespace,
                    Some(namespaces) => selects(namespaces, &self.namespace_labels(&name.namespace)),
                };
                in_namespace && self.pods.get(name).is_some_and(|pod| selects(pods, &pod.labels))
            }),
        };
        (!matches).then_some(Miss::Peer)
    }

    fn port_miss(&self, rule: &Rule, question: &Question) -> Option<Miss> {
        let (listed, port) = (rule.ports.as_ref()?, question.port);
        let Some(protocol) = Protocol::from_number(question.protocol) else {
            return Some(Miss::Portless);
        };
        let destination = match question.direction {
            Direction::Ingress => self.pod_on(question.interface).map(|(_, pod)| pod),
            Direction::Egress => {
                self.pods.owner(&host_key(question.peer)).and_then(|name| self.pods.get(name))
            }
        };
        let named = destination.map(|pod| resolve_port_names(rule, pod)).unwrap_or_default();
        let lists = |protocol| {
            named.contains(&(protocol, port))
                || (listed.iter()).any(
                    |it| matches!(it, RulePort::Range(of, range) if *of == protocol && range.contains(&port)),
                )
        };
        if lists(protocol) {
            return None;
        }
        let is_declared =
            |name| destination.is_some_and(|pod| pod.ports.iter().any(|port| port.name == name));
        let undeclared = port_names(rule).find(|&(of, name)| of == protocol && !is_declared(name.clone()));
        let other = Protocol::ALL.into_iter().find(|&other| lists(other));
        let miss = other.map(|listed| Miss::Protocol { port, listed });
        miss.or(undeclared.map(|(_, name)| Miss::NoSuchPortName(name.clone()))).or(Some(Miss::Port(port)))
    }
}
