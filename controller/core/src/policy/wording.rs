//! A rule's peers and ports, in a few words.

use crate::model::{Operator, Peer, Requirement, Rule, RulePort, Selector};

/// Longer lists are cut short.
const SHOWN: usize = 4;

pub(super) fn peers(rule: &Rule) -> String {
    rule.peers.as_ref().map_or("any".into(), |peers| list(peers, "; ", peer))
}

pub(super) fn ports(rule: &Rule) -> String {
    rule.ports.as_ref().map_or("any".into(), |ports| list(ports, ", ", port))
}

fn list<T>(items: &[T], separator: &str, word: impl Fn(&T) -> String) -> String {
    let shown = items.iter().take(SHOWN).map(word).collect::<Vec<_>>().join(separator);
    match items.len() {
        0 => "none".into(),
        1..=SHOWN => shown,
        length => format!("{shown} and {} more", length - SHOWN),
    }
}

fn peer(peer: &Peer) -> String {
    match peer {
        Peer::Pods { namespaces: None, pods } => selected("pods", pods),
        Peer::Pods { namespaces: Some(namespaces), pods } => {
            format!("{} in {}", selected("pods", pods), selected("namespaces", namespaces))
        }
        Peer::Block { network, except } if except.is_empty() => network.to_string(),
        Peer::Block { network, except } => {
            format!("{network} except {}", list(except, ", ", ToString::to_string))
        }
        Peer::Nodes(nodes) => match peer.domain_names() {
            Some(names) => list(names, ", ", ToString::to_string),
            None => selected("nodes", nodes),
        },
    }
}

/// In the syntax of `kubectl --selector`.
fn selected(things: &str, selector: &Selector) -> String {
    let requirement = |Requirement { key, operator }: &Requirement| match operator {
        Operator::In(values) if values.len() == 1 => format!("{key}={}", values[0]),
        Operator::In(values) => format!("{key} in ({})", list(values, ",", ToString::to_string)),
        Operator::NotIn(values) => format!("{key} notin ({})", list(values, ",", ToString::to_string)),
        Operator::Exists => key.to_string(),
        Operator::DoesNotExist => format!("!{key}"),
    };
    match selector.0.as_slice() {
        [] => format!("all {things}"),
        requirements => format!("{things} {}", list(requirements, ",", requirement)),
    }
}

fn port(port: &RulePort) -> String {
    match port {
        RulePort::Named(protocol, name) => format!("{name}/{protocol}"),
        RulePort::Range(protocol, range) => match (*range.start(), *range.end()) {
            (0, u16::MAX) => protocol.to_string(),
            (first, last) if first == last => format!("{first}/{protocol}"),
            (first, last) => format!("{first}-{last}/{protocol}"),
        },
    }
}
