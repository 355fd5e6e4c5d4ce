//! From the addresses and numbers that the programs count by, to workloads, Services and rules.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use tidegate_api::flows::protocol_name;
use tidegate_api::history::{Entry, FIRST_EPHEMERAL_PORT, Party, Path, Usage, Workload};
use tidegate_common::{DropReason, InterfaceIndex, RuleId};
use tidegate_core::connection::{Connection, Verdict};
use tidegate_core::model::{Direction, DomainName, Name, Pod, Protocol};
use tidegate_core::{Decision, Engine};
use tidegate_datapath::bpf::{Dns, Learnt, Sighting};

/// Controllers make these up for each revision or run. With them, every rollout would be a new workload.
const MADE_UP_LABELS: [&str; 6] = [
    "pod-template-hash",
    "controller-revision-hash",
    "pod-template-generation",
    "controller-uid",
    "batch.kubernetes.io/controller-uid",
    "rollouts-pod-template-hash",
];
const LABELS_OF_A_RUN: [&str; 2] = ["job-name", "batch.kubernetes.io/job-name"];
/// Of a pod's labels, and of its named ports.
const MOST_KEPT: usize = 64;

/// Longer than a connection waits for its names.
const DEPARTURE_LIFE: SignedDuration = SignedDuration::from_secs(60);
const MOST_DEPARTURES: usize = 16_384;
/// A connection's time is rounded down twice, each time to a second.
const ROUNDING: SignedDuration = SignedDuration::from_secs(2);

/// The pods that have lately given up an address, so that their last connections still get their names.
#[derive(Default)]
pub struct Departures {
    by_address: BTreeMap<IpAddr, (Timestamp, Box<(Name, Pod)>)>,
    in_order: VecDeque<(Timestamp, IpAddr)>,
}

impl Departures {
    pub fn note(&mut self, name: &Name, old: &Pod, new: Option<&Pod>, now: Timestamp) {
        for &address in old.addresses.iter().filter(|it| new.is_none_or(|new| !new.addresses.contains(it))) {
            self.by_address.insert(address, (now, Box::new((name.clone(), old.clone()))));
            self.in_order.push_back((now, address));
        }
        self.expire(now);
    }

    pub fn expire(&mut self, now: Timestamp) {
        while let Some(&(time, address)) = self.in_order.front()
            && (now.duration_since(time) > DEPARTURE_LIFE || self.in_order.len() > MOST_DEPARTURES)
        {
            self.in_order.pop_front();
            if self.by_address.get(&address).is_some_and(|(newest, _)| *newest == time) {
                self.by_address.remove(&address);
            }
        }
    }
}

pub struct Namer<'a> {
    engine: &'a Engine,
    departures: &'a Departures,
    pub dns: Option<&'a Dns>,
    workloads: BTreeMap<&'a Name, Arc<Workload>>,
}

impl<'a> Namer<'a> {
    pub fn new(engine: &'a Engine, departures: &'a Departures) -> Self {
        Self { engine, departures, dns: None, workloads: BTreeMap::new() }
    }

    /// `boot` is when the monotonic clock began. `None` for traffic that stays on the pod's link, such as MLD.
    pub fn name(&mut self, sighting: &Sighting, boot: Timestamp) -> Option<Entry> {
        let &Sighting { connection, dropped, count, first, last } = sighting;
        let Connection { client, server, destination, protocol, .. } = connection;
        let (veth, direction) = connection.pod?;
        if dropped.is_none() && [client, server].iter().any(|end| stays_on_link(end.ip())) {
            return None;
        }
        let time = |second: u32| Timestamp::from_second(boot.as_second() + i64::from(second)).ok();
        let (client_address, server_address) = (client.ip(), server.ip());
        let usage = Usage {
            count: count.into(),
            first: time(first)?,
            last: time(last)?,
            client_address,
            server_address,
        };
        let (own, peer) = match direction {
            Direction::Egress => (client_address, server_address),
            Direction::Ingress => (server_address, client_address),
        };
        // A pod is its veth, whatever address it claims.
        let own = match self.engine.pod_on(veth) {
            Some(pod) => self.workload(pod),
            None => self.holder(own, &usage, false).unwrap_or(Party::UnknownPod),
        };
        let peer = self.holder(peer, &usage, false).unwrap_or(Party::Block(peer.into()));
        let (client, server) = if direction == Direction::Egress { (own, peer) } else { (peer, own) };

        let verdict = connection.verdict();
        let spoofed = connection.is_spoofed.then_some(DropReason::SpoofedSource);
        let by_policy =
            if direction == Direction::Egress { DropReason::PolicyEgress } else { DropReason::PolicyIngress };
        let reason = (verdict != Verdict::Allow).then(|| dropped.or(spoofed).unwrap_or(by_policy));
        let decision = match (verdict, connection.decision) {
            (Verdict::WouldDrop, _) | (_, Decision::NotIsolated) => connection.audited,
            (_, enforced) => Some(enforced),
        };
        let rule = match decision {
            Some(Decision::Marked(rule) | Decision::DeniedBy(rule)) => self.engine.rule(rule),
            _ => None,
        };
        let mut policies = Vec::from_iter(rule.iter().map(|rule| rule.policy.to_string()));
        if decision == Some(Decision::Denied) && reason == Some(by_policy) {
            let isolators = self.engine.isolators(veth, direction).into_iter();
            let to_blame = isolators.filter(|&(_, is_audited)| is_audited == (verdict == Verdict::WouldDrop));
            policies.extend(to_blame.map(|(name, _)| name.to_string()));
        }
        let service = Protocol::from_number(protocol).and_then(|it| self.engine.service_at(destination, it));
        let domains = match (&server, direction) {
            (Party::Block(_), Direction::Egress) => self.domains(veth, sighting),
            _ => Vec::new(),
        };
        let path = Path {
            client,
            server,
            protocol: protocol_name(protocol),
            port: connection.server.port(),
            service: service.filter(|_| destination != connection.server).map(Name::to_string),
            direction,
            verdict,
            reason: reason.map(|reason| reason.label().into()),
            rule: rule.map(|rule| rule.to_string()),
            policies,
            exempt: connection.is_exempt,
            domains,
            answer_expired: connection.has_expired_answer(),
        };
        Some(Entry { path, usage })
    }

    /// The names that the deciding rule lists, or else all. Of those, an expired answer names only an older connection, or
    /// a denied one.
    fn domains(
        &self,
        veth: InterfaceIndex,
        Sighting { connection, count, first, .. }: &Sighting,
    ) -> Vec<DomainName> {
        let mut learnt =
            self.dns.and_then(|dns| dns.names_at(veth, connection.server.ip()).ok()).unwrap_or_default();
        let rules = [Some(connection.decision), connection.audited].map(|decision| match decision {
            Some(Decision::Marked(rule)) => rule,
            _ => RuleId::NONE,
        });
        let is_listed = |it: &Learnt| rules.iter().any(|&rule| self.engine.rule_lists(rule, &it.name));
        let is_live = |it: &Learnt| it.deadline >= *first;
        if learnt.iter().any(is_listed) {
            learnt.retain(is_listed);
            // A change of policy has an open connection judged again, and then its answer may have expired.
            if learnt.iter().any(is_live) {
                learnt.retain(is_live);
            }
        } else if *count != 0 && !connection.has_expired_answer() {
            learnt.retain(is_live);
        }
        BTreeSet::from_iter(learnt.into_iter().map(|it| it.name)).into_iter().collect()
    }

    /// For entries of the flow table. One that was first seen in mid-stream counts both ways, if nothing tells its server.
    pub fn name_open(&mut self, open: &[Sighting], boot: Timestamp) -> Vec<Entry> {
        let engine = self.engine;
        let backends = LazyCell::new(|| {
            let all =
                engine.tables().backend_slots.values().filter(|it| it.port.number >= FIRST_EPHEMERAL_PORT);
            BTreeSet::from_iter(all.map(|it| SocketAddr::new(it.address.ip(), it.port.number)))
        });
        let listens = |end: SocketAddr| {
            let pod = engine.pod_at(end.ip()).and_then(|name| engine.pod(name));
            end.port() < FIRST_EPHEMERAL_PORT
                || pod.is_some_and(|pod| pod.ports.iter().any(|it| it.port == end.port()))
                || backends.contains(&end)
        };
        let mut entries = Vec::new();
        for sighting in open {
            let it = sighting.connection;
            let is_forward = !it.is_picked_up || listens(it.server) || !listens(it.client);
            let is_backward = it.is_picked_up && !listens(it.server);
            let ways = [is_forward.then_some(it), is_backward.then(|| reversed(it))].into_iter().flatten();
            entries
                .extend(ways.filter_map(|connection| self.name(&Sighting { connection, ..*sighting }, boot)));
        }
        entries
    }

    /// A pod's first connections can come before the API server has its address. This names such ends later.
    pub fn name_again(&mut self, Entry { path, usage }: &mut Entry) {
        for (party, address) in
            [(&mut path.client, usage.client_address), (&mut path.server, usage.server_address)]
        {
            if party.workload().is_none()
                && let Some(holder) = self.holder(address, usage, true)
            {
                *party = holder;
            }
        }
        if path.server.workload().is_some() {
            path.domains.clear();
        }
    }

    /// The pod that had the address then. One that had left before may still have been sending, which is believed
    /// only `at_last`, when no successor has shown up.
    fn holder(&mut self, address: IpAddr, usage: &Usage, at_last: bool) -> Option<Party> {
        let engine = self.engine;
        let present = engine.pod_at(address).and_then(|name| Some((name, engine.pod(name)?)));
        let departed = self.departures.by_address.get(&address);
        let departed = departed.filter(|(time, _)| match present {
            Some(_) => time.duration_since(usage.last) >= ROUNDING,
            None => usage.last <= *time || at_last,
        });
        Some(self.workload(departed.map(|(_, pod)| (&pod.0, &pod.1)).or(present)?))
    }

    fn workload(&mut self, (name, pod): (&'a Name, &Pod)) -> Party {
        Party::Workload(self.workloads.entry(name).or_insert_with(|| workload_of(name, pod).into()).clone())
    }
}

fn reversed(it: Connection) -> Connection {
    let pod = it.pod.map(|(veth, direction)| (veth, direction.opposite()));
    Connection { client: it.server, server: it.client, destination: it.client, pod, ..it }
}

fn workload_of(name: &Name, pod: &Pod) -> Workload {
    let (kind, owner) = pod.owner().unwrap_or(("Pod", &name.name));
    let is_made_up =
        |key: &str| MADE_UP_LABELS.contains(&key) || kind == "CronJob" && LABELS_OF_A_RUN.contains(&key);
    let labels = pod.labels.iter().filter(|(key, _)| !is_made_up(key)).take(MOST_KEPT);
    let ports = pod.ports.iter().take(MOST_KEPT);
    Workload {
        namespace: name.namespace.to_string(),
        kind: kind.into(),
        name: owner.into(),
        labels: labels.map(|(key, value)| (key.to_string(), value.to_string())).collect(),
        ports: ports.map(|it| (it.name.to_string(), it.protocol.to_string(), it.port)).collect(),
    }
}

fn stays_on_link(address: IpAddr) -> bool {
    address.is_unspecified() || matches!(address, IpAddr::V6(it) if it.is_unicast_link_local())
}
