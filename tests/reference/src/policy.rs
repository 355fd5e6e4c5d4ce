//! NetworkPolicy, between the Admin and Baseline tiers of `policy.networking.k8s.io`.

use std::net::IpAddr;

use tidegate_common::InterfaceIndex;
use tidegate_core::model::{
    Action, Direction, Labels, Name, Namespace, Operator, Peer, Pod, PolicyKind, Rule, RulePort, Selector,
    Text, Tier,
};

use crate::Cluster;

/// The first packet of a connection, after Service translation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub from: End,
    pub to: End,
    /// The IP protocol number.
    pub protocol: u8,
    /// 0 if the protocol has no ports.
    pub port: u16,
    /// The domain names that the client has learnt for the server's address.
    pub names: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    pub address: IpAddr,
    /// `None` if it is not on this node.
    pub veth: Option<InterfaceIndex>,
}

impl Connection {
    /// The end whose policies decide a direction, and its peer.
    pub fn subject_and_peer(&self, direction: Direction) -> (End, End) {
        match direction {
            Direction::Egress => (self.from, self.to),
            Direction::Ingress => (self.to, self.from),
        }
    }
}

/// A policy, and a position in its list of rules for the direction.
pub type RuleAt = (PolicyKind, Name, usize);

/// What one end's policies say. A connection passes unless either end denies it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    NotIsolated,
    /// Each of these rules has the same claim to have decided.
    Allowed(Vec<RuleAt>),
    Isolated,
    Denied(RuleAt),
}

impl Verdict {
    pub fn denies(&self) -> bool {
        matches!(self, Self::Isolated | Self::Denied(_))
    }
}

/// One connection at one local pod.
struct Case<'a> {
    cluster: &'a Cluster,
    connection: &'a Connection,
    direction: Direction,
    namespace: &'a Text,
    pod: &'a Pod,
    with_audited: bool,
}

impl Cluster {
    /// A node answers only for its own pods.
    pub fn verdict(&self, connection: &Connection, direction: Direction) -> Verdict {
        self.case(connection, direction, false).map_or(Verdict::NotIsolated, |case| case.verdict())
    }

    /// The verdict if audited policies were enforced too.
    pub fn audited_verdict(&self, connection: &Connection, direction: Direction) -> Verdict {
        self.case(connection, direction, true).map_or(Verdict::NotIsolated, |case| case.verdict())
    }

    /// The first enforced rule of a tier that matches.
    pub fn first_match(
        &self,
        connection: &Connection,
        direction: Direction,
        tier: Tier,
    ) -> Option<(Action, RuleAt)> {
        self.case(connection, direction, false)?.first_match(tier)
    }

    fn case<'a>(
        &'a self,
        connection: &'a Connection,
        direction: Direction,
        with_audited: bool,
    ) -> Option<Case<'a>> {
        let (name, pod) = self.pod_behind(connection.subject_and_peer(direction).0.veth?)?;
        Some(Case { cluster: self, connection, direction, namespace: &name.namespace, pod, with_audited })
    }

    fn peer_matches(&self, peer: &Peer, policy_namespace: &Text, address: IpAddr) -> bool {
        match peer {
            Peer::Block { network, except } => {
                network.contains(&address) && !except.iter().any(|hole| hole.contains(&address))
            }
            Peer::Nodes(selector) => (self.peer_nodes.values())
                .any(|node| node.addresses.contains(&address) && selects(selector, &node.labels)),
            Peer::Pods { namespaces, pods } => self.pod_at(address).is_some_and(|(name, pod)| {
                let in_namespace = match namespaces {
                    None => name.namespace == *policy_namespace,
                    Some(selector) => selects(selector, &self.namespace_labels(&name.namespace)),
                };
                in_namespace && selects(pods, &pod.labels)
            }),
        }
    }

    fn namespace_labels(&self, name: &Text) -> Labels {
        match self.namespaces.get(name) {
            Some(namespace) => namespace.labels.clone(),
            None => Labels::from_iter([(Namespace::NAME_LABEL, name.clone())]),
        }
    }
}

impl Case<'_> {
    fn verdict(&self) -> Verdict {
        let tier = |tier| match self.first_match(tier)? {
            (Action::Allow, rule) => Some(Verdict::Allowed(self.with_rules_of_other_names(rule))),
            (Action::Deny, rule) => Some(Verdict::Denied(rule)),
            (Action::Pass, _) => None,
        };
        (tier(Tier::Admin).or_else(|| self.network_policies()).or_else(|| tier(Tier::Baseline)))
            .unwrap_or(Verdict::NotIsolated)
    }

    /// If the address has several names, the first rule of any of them may be the one that is named.
    fn with_rules_of_other_names(&self, first: RuleAt) -> Vec<RuleAt> {
        let others =
            self.connection.names.chunks(1).filter(|_| self.connection.names.len() > 1).filter_map(|names| {
                let connection = &Connection { names, ..*self.connection };
                Case { connection, ..*self }
                    .first_match(Tier::Admin)
                    .filter(|(action, _)| *action == Action::Allow)
            });
        [first].into_iter().chain(others.map(|(_, rule)| rule)).collect()
    }

    fn counts(&self, audited: bool) -> bool {
        self.with_audited || !(audited || self.cluster.audit)
    }

    /// The API leaves the order of equal priorities open. Here it is by kind, then by name.
    fn first_match(&self, tier: Tier) -> Option<(Action, RuleAt)> {
        let mut policies: Vec<_> = self.cluster.cluster_policies.iter().collect();
        policies.sort_by_key(|(kind_and_name, policy)| (policy.priority, *kind_and_name));
        for ((kind, name), policy) in policies {
            let applies = policy.tier == tier
                && self.counts(policy.audited)
                && selects(&policy.pods, &self.pod.labels)
                && selects(&policy.namespaces, &self.cluster.namespace_labels(self.namespace));
            let rules = match self.direction {
                Direction::Ingress => &policy.ingress,
                Direction::Egress => &policy.egress,
            };
            let may_name =
                |action| (tier, self.direction, action) == (Tier::Admin, Direction::Egress, Action::Allow);
            if applies
                && let Some(index) = rules.iter().position(|it| self.matches(&it.rule, may_name(it.action)))
            {
                return Some((rules[index].action, (*kind, Name::new("", name), index)));
            }
        }
        None
    }

    /// A pod that some policy selects in a direction allows the union of those policies' rules, and no more.
    fn network_policies(&self) -> Option<Verdict> {
        let (mut is_isolated, mut allowing) = (false, Vec::new());
        for (name, policy) in &self.cluster.policies {
            let rules = match self.direction {
                Direction::Ingress => &policy.ingress,
                Direction::Egress => &policy.egress,
            };
            let Some(rules) = rules.as_ref().filter(|_| self.counts(policy.audited)) else { continue };
            if name.namespace == *self.namespace && selects(&policy.pods, &self.pod.labels) {
                is_isolated = true;
                let matching = (0..rules.len()).filter(|&index| self.matches(&rules[index], false));
                allowing.extend(matching.map(|index| (PolicyKind::NetworkPolicy, name.clone(), index)));
            }
        }
        is_isolated.then_some(if allowing.is_empty() {
            Verdict::Isolated
        } else {
            Verdict::Allowed(allowing)
        })
    }

    fn matches(&self, rule: &Rule, may_name: bool) -> bool {
        let peer = self.connection.subject_and_peer(self.direction).1.address;
        let destination = match self.direction {
            Direction::Ingress => Some(self.pod),
            Direction::Egress => self.cluster.pod_at(peer).map(|(_, pod)| pod),
        };
        let is_port = |port: &RulePort| port_matches(port, self.connection, destination);
        let is_peer = |listed: &Peer| match listed.domain_names() {
            Some(patterns) => {
                may_name
                    && patterns.iter().any(|it| self.connection.names.iter().any(|name| is_named(it, name)))
            }
            None => self.cluster.peer_matches(listed, self.namespace, peer),
        };
        rule.ports.as_ref().is_none_or(|ports| ports.iter().any(is_port))
            && rule.peers.as_ref().is_none_or(|peers| peers.iter().any(is_peer))
    }
}

fn is_named(pattern: &str, name: &str) -> bool {
    pattern.strip_prefix('*').map_or(pattern == name, |suffix| name.ends_with(suffix))
}

fn selects(selector: &Selector, labels: &Labels) -> bool {
    let is_met = |key, operator: &Operator| {
        let values_under_key = || labels.iter().filter(|(name, _)| name == key).map(|(_, value)| value);
        let listed = |list: &[_]| values_under_key().filter(|value| list.contains(*value)).count();
        match operator {
            Operator::In(list) => listed(list) == 1,
            Operator::NotIn(list) => listed(list) == 0,
            Operator::Exists => values_under_key().count() == 1,
            Operator::DoesNotExist => values_under_key().count() == 0,
        }
    };
    !selector.0.iter().any(|requirement| !is_met(&requirement.key, &requirement.operator))
}

/// A name means a port of the destination pod, in either direction.
fn port_matches(port: &RulePort, connection: &Connection, destination: Option<&Pod>) -> bool {
    match port {
        RulePort::Range(protocol, range) => {
            *protocol as u8 == connection.protocol && range.contains(&connection.port)
        }
        RulePort::Named(protocol, name) => {
            let mut declared = destination.into_iter().flat_map(|pod| &pod.ports);
            *protocol as u8 == connection.protocol
                && declared
                    .any(|it| it.name == *name && it.protocol == *protocol && it.port == connection.port)
        }
    }
}
