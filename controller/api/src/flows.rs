//! Connections and verdicts, as `tidegate flows` prints them. A row comes with numbers, and gets its names last.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use tidegate_common::{DropReason, protocol};
use tidegate_core::Decision;
use tidegate_core::connection::{Connection, Verdict};
use tidegate_core::model::{Direction, DomainName, Protocol};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    /// Of a verdict.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    /// Of an entry in the flow table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    pub protocol: String,
    pub client: End,
    pub server: End,
    /// What the client asked for, if this hook chose the server.
    pub service: Option<End>,
    /// The pod whose policy decided. `None` at an uplink.
    pub pod: Option<Named>,
    pub direction: Option<String>,
    pub verdict: Verdict,
    /// Why it is dropped, or would be.
    pub reason: Option<String>,
    pub marks: u16,
    pub rule: Option<Named>,
    pub audited_rule: Option<Named>,
    /// Policy does not apply to the pod's own node, or to the pod itself.
    pub exempt: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct End {
    pub address: IpAddr,
    pub port: u16,
    pub name: Option<String>,
}

/// A veth or a rule, with the number that the maps know it by.
#[derive(Debug, Serialize, Deserialize)]
pub struct Named {
    pub id: u32,
    pub name: Option<String>,
}

/// How many things one request may ask about, so that the sync loop is soon free again.
pub const BATCH: usize = 1000;

/// An address or a number in the maps, which the agent has a name for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Thing {
    PodAt(IpAddr),
    PodBehind(u32),
    /// With the protocol's name.
    Service(SocketAddr, String),
    Rule(u32),
}

/// A NetworkPolicy that isolates a pod.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Isolator {
    pub policy: String,
    pub audited: bool,
}

/// Asks for the verdicts since the last poll, and renews the lease that makes the programs report them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Poll {
    pub outcomes: Vec<Verdict>,
    /// From the last [`News`]. Without it, the listener starts now.
    pub since: Option<Position>,
}

/// How many verdicts have been read from the kernel, and how many were lost there.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Position {
    pub read: u64,
    pub lost: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct News {
    pub rows: Vec<Row>,
    pub lost: u64,
    pub position: Position,
}

impl Row {
    pub fn new(connection: &Connection, dropped: Option<DropReason>) -> Self {
        let end = |at: SocketAddr| End { address: at.ip(), port: at.port(), name: None };
        let rule = |decision| match decision {
            Decision::Marked(rule) | Decision::DeniedBy(rule) => Some(Named { id: rule.id, name: None }),
            Decision::NotIsolated | Decision::Denied => None,
        };
        let verdict = if dropped.is_some() { Verdict::Deny } else { connection.verdict() };
        let reason = match (verdict, connection.pod) {
            (Verdict::Allow, _) | (_, None) => None,
            (Verdict::WouldDrop, _) if connection.is_spoofed => Some(DropReason::SpoofedSource),
            (_, Some((_, Direction::Egress))) => Some(DropReason::PolicyEgress),
            (_, Some((_, Direction::Ingress))) => Some(DropReason::PolicyIngress),
        };
        Self {
            time: None,
            state: None,
            protocol: protocol_name(connection.protocol),
            client: end(connection.client),
            server: end(connection.server),
            service: (connection.destination != connection.server).then(|| end(connection.destination)),
            pod: connection.pod.map(|(veth, _)| Named { id: veth.id, name: None }),
            direction: connection.pod.map(|(_, direction)| direction.as_str().into()),
            verdict,
            reason: dropped.or(reason).map(|reason| reason.label().into()),
            marks: connection.marks,
            rule: rule(connection.decision),
            audited_rule: connection.audited.and_then(rule),
            exempt: connection.is_exempt,
        }
    }

    /// Each place for a name, and what to ask the agent for it.
    pub fn blanks(&mut self) -> impl Iterator<Item = (Thing, &mut Option<String>)> {
        let ends = [&mut self.client, &mut self.server].map(|end| (Thing::PodAt(end.address), &mut end.name));
        let service = (self.service.as_mut())
            .map(|end| (Thing::Service(end.socket(), self.protocol.clone()), &mut end.name));
        let pod = self.pod.as_mut().map(|pod| (Thing::PodBehind(pod.id), &mut pod.name));
        let rules = self
            .rule
            .iter_mut()
            .chain(&mut self.audited_rule)
            .map(|rule| (Thing::Rule(rule.id), &mut rule.name));
        ends.into_iter().chain(service).chain(pod).chain(rules)
    }
}

impl End {
    pub fn socket(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }
}

pub fn protocol_name(number: u8) -> String {
    match Protocol::from_number(number) {
        Some(known) => known.as_str().into(),
        None if matches!(number, protocol::ICMP | protocol::ICMPV6) => "ICMP".into(),
        None => number.to_string(),
    }
}

/// An address after its first name and the number of others, such as `api.example.com +1 (192.0.2.7)`.
pub fn with_domains(address: impl Display, domains: &[DomainName]) -> String {
    match domains {
        [] => address.to_string(),
        [only] => format!("{only} ({address})"),
        [first, others @ ..] => format!("{first} +{} ({address})", others.len()),
    }
}
