//! `networking.k8s.io/v1` NetworkPolicy.

use std::net::IpAddr;

use tidegate_common::InterfaceIndex;
use tidegate_core::model::{Direction, Labels, Namespace, Operator, Peer, Pod, RulePort, Selector, Text};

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

/// What one end's policies say. A connection passes unless either end denies it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    NotIsolated,
    Allowed,
    Denied,
}

impl Cluster {
    /// A pod that some policy selects in a direction allows the union of those policies' rules, and no
    /// more. A node answers only for its own pods.
    pub fn verdict(&self, connection: &Connection, direction: Direction) -> Verdict {
        let (subject, peer) = connection.subject_and_peer(direction);
        let Some((name, pod)) = subject.veth.and_then(|veth| self.pod_behind(veth)) else {
            return Verdict::NotIsolated;
        };
        let destination = match direction {
            Direction::Ingress => Some(pod),
            Direction::Egress => self.pod_at(peer.address).map(|(_, pod)| pod),
        };
        let is_port = |port: &RulePort| port_matches(port, connection, destination);
        let is_peer = |listed: &Peer| self.peer_matches(listed, &name.namespace, peer.address);

        let mut verdict = Verdict::NotIsolated;
        for (policy_name, policy) in &self.policies {
            let rules = match direction {
                Direction::Ingress => &policy.ingress,
                Direction::Egress => &policy.egress,
            };
            let Some(rules) = rules else { continue };
            if policy_name.namespace != name.namespace || !selects(&policy.pods, &pod.labels) {
                continue;
            }
            verdict = Verdict::Denied;
            for rule in rules {
                if rule.ports.as_ref().is_none_or(|ports| ports.iter().any(is_port))
                    && rule.peers.as_ref().is_none_or(|peers| peers.iter().any(is_peer))
                {
                    return Verdict::Allowed;
                }
            }
        }
        verdict
    }

    fn peer_matches(&self, peer: &Peer, policy_namespace: &Text, address: IpAddr) -> bool {
        match peer {
            Peer::Block { network, except } => {
                network.contains(&address) && !except.iter().any(|hole| hole.contains(&address))
            }
            Peer::Nodes(_) => false,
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

fn selects(selector: &Selector, labels: &Labels) -> bool {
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
