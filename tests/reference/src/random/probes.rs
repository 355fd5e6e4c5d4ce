//! The questions to put to both the tables and the reference.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use fastrand::Rng;
use tidegate_common::{FrontendKey, protocol};
use tidegate_core::model::{Direction, Family, Protocol};
use tidegate_core::{Decision, Engine, Question, RuleName, Tables};

use super::generate::{CONTAINER_PORTS, OTHER_ADDRESSES, POD_ADDRESSES, of_family, telling_ports};
use crate::{Cluster, Connection, End, Frontend, RuleAt, Verdict};

pub const DIRECTIONS: [Direction; 2] = [Direction::Egress, Direction::Ingress];

/// What a client may have learnt for an address.
const NAMES: [&[&str]; 8] = [
    &[],
    &[],
    &[],
    &["a.test"],
    &["x.a.test"],
    &["y.x.a.test"],
    &["x.a.test", "b.test"],
    &["a.test", "z.a.test"],
];

pub fn addresses(family: Family) -> Vec<IpAddr> {
    POD_ADDRESSES.into_iter().chain(OTHER_ADDRESSES).map(|pair| of_family(pair, family)).collect()
}

/// Each has one end, and a third have both, behind a veth that the cluster or the tables know. A veth is
/// tried with any pod's address, since policy must hold whatever the pod claims.
pub fn connections(cluster: &Cluster, tables: &Tables, rng: &mut Rng, count: usize) -> Vec<Connection> {
    let with_pods = cluster.pod_addresses.values().filter(|veth| cluster.pod_behind(**veth).is_some());
    let veths = Vec::from_iter(with_pods.chain(tables.policy_pods.keys()).copied().collect::<BTreeSet<_>>());
    let (families, ports) = (Family::ALL.map(addresses), telling_ports());
    let connection = |_| {
        let addresses = rng.choice(&families)?;
        let local = |rng: &mut Rng| {
            Some(End {
                address: *rng.choice(&addresses[..POD_ADDRESSES.len()])?,
                veth: Some(*rng.choice(&veths)?),
            })
        };
        let mut ends = [local(rng)?, local(rng)?];
        if rng.u8(..3) > 0 {
            ends[rng.usize(..2)] = End { address: *rng.choice(addresses)?, veth: None };
        }
        let (protocol, port) = match rng.u8(..12) {
            0 => (rng.choice([protocol::ICMP, protocol::ICMPV6, 0])?, 0),
            1..4 => (protocol::TCP, *rng.choice(&ports)?),
            4..7 => (protocol::TCP, rng.choice(CONTAINER_PORTS)?),
            7..9 => (rng.choice(Protocol::ALL)? as u8, rng.choice(CONTAINER_PORTS)?),
            _ => (rng.choice(Protocol::ALL)? as u8, *rng.choice(&ports)?),
        };
        Some(Connection { from: ends[0], to: ends[1], protocol, port, names: rng.choice(NAMES)? })
    };
    (0..count).filter_map(connection).collect()
}

/// With `audited`, as if audited policies were enforced too.
pub fn decision(tables: &Tables, connection: &Connection, direction: Direction, audited: bool) -> Decision {
    let (subject, End { address, .. }) = connection.subject_and_peer(direction);
    let Some(veth) = subject.veth else { return Decision::NotIsolated };
    let Connection { protocol, port, names, .. } = *connection;
    let names = Vec::from_iter(names.iter().map(|name| name.parse().expect("the probes' names are valid")));
    let question = Question { interface: veth, direction, peer: address, protocol, port };
    let (enforced, with_audited) = tables.decide(&question, &names);
    with_audited.filter(|_| audited).unwrap_or(enforced)
}

/// Fails unless a decision is the reference's verdict, by one of the rules that it names.
pub fn agrees(engine: &Engine, direction: Direction, found: Decision, expected: &Verdict) -> Result<()> {
    let rule = match found {
        Decision::Marked(id) | Decision::DeniedBy(id) => engine.rule(id),
        Decision::NotIsolated | Decision::Denied => None,
    };
    let rule = rule.filter(|rule| rule.direction == direction).map(place);
    let is_same = match (found, expected) {
        (Decision::NotIsolated, Verdict::NotIsolated) | (Decision::Denied, Verdict::Isolated) => true,
        (Decision::Marked(_), Verdict::Allowed(rules)) => rule.as_ref().is_some_and(|it| rules.contains(it)),
        (Decision::DeniedBy(_), Verdict::Denied(denying)) => rule.as_ref() == Some(denying),
        _ => false,
    };
    ensure!(is_same, "it is {found:?} {rule:?}, not {expected:?}");
    Ok(())
}

pub fn place(rule: RuleName) -> RuleAt {
    (rule.kind, rule.policy, rule.index)
}

pub fn key(frontend: &Frontend) -> FrontendKey {
    let (address, port) = (frontend.address.ip().into(), frontend.address.port().into());
    FrontendKey { address, port, protocol: frontend.protocol as u8, _pad: 0 }
}
