//! The agent's own engine over maps in memory, on a node where any pod can be made local.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, bail, ensure};
use tidegate_common::{Frontend, FrontendKey, InterfaceIndex};
use tidegate_core::model::{Direction, Event, Family, Name, Protocol};
use tidegate_core::{Config, Decision, Engine, MemoryStore, Tables};

use super::answer::{Answer, Connection, Party, Ruling, Verdict};
use super::question::{End, Question};
use crate::source::Placement;
use crate::source::manifests::Loaded;

pub struct Simulation<'a> {
    loaded: &'a Loaded,
    engine: Engine,
    store: MemoryStore,
    interfaces: HashMap<Name, InterfaceIndex>,
}

/// One end of a connection.
struct Host {
    address: IpAddr,
    pod: Option<Name>,
}

impl<'a> Simulation<'a> {
    pub fn new(loaded: &'a Loaded, node_name: &str) -> anyhow::Result<Self> {
        let mut engine =
            Engine::new(Config { node_name: node_name.into(), ..Config::default() }, Tables::default());
        let mut node_addresses: Vec<_> =
            loaded.placements.values().flat_map(|pod| &pod.node_addresses).collect();
        for event in &loaded.events {
            if let Event::Node(Some(node)) = event {
                node_addresses.extend(&node.addresses);
            }
            engine.observe(event.clone());
        }
        for address in node_addresses {
            engine.observe(Event::NodeAddress(*address, true));
        }
        let mut simulation =
            Self { loaded, engine, store: MemoryStore::default(), interfaces: HashMap::new() };
        simulation.sync()?;
        Ok(simulation)
    }

    fn sync(&mut self) -> anyhow::Result<()> {
        self.engine.sync(&mut self.store).failures.pop().map_or(Ok(()), |failure| Err(failure.into()))
    }

    pub fn node_of(&self, end: &End) -> Option<&'a str> {
        self.placement(self.pod_of(end)).map(|placement| placement.node.as_str())
    }

    fn pod_of<'b>(&'b self, end: &'b End) -> Option<&'b Name> {
        match end {
            End::Pod(name) => Some(name),
            End::Address(address) => self.engine.pod_at(*address),
        }
    }

    fn placement(&self, pod: Option<&Name>) -> Option<&'a Placement> {
        self.loaded.placements.get(pod?)
    }

    pub fn answer(&mut self, Question { from, to, port }: &Question) -> anyhow::Result<Answer> {
        let (source, destination) = self.choose_addresses(from, to)?;
        let mut answer = Answer {
            from: from.to_string(),
            to: to.to_string(),
            protocol: port.protocol.as_str(),
            port: port.number,
            verdict: Verdict::Deny,
            service: None,
            notes: Vec::new(),
            connections: Vec::new(),
        };
        let targets = match self.engine.tables().frontend(destination.address, port.number, port.protocol) {
            None => vec![(destination, port.number)],
            Some((key, frontend)) => {
                let backends = self.translate(&source, &key, &frontend, &mut answer);
                backends.iter().map(|to| (self.host(&End::Address(to.ip()), to.ip()), to.port())).collect()
            }
        };
        self.make_local(targets.iter().map(|(host, _)| host).chain([&source]))?;
        for (destination, number) in &targets {
            answer.connections.push(self.connect(&source, destination, port.protocol, *number));
        }
        let denied =
            answer.connections.iter().filter(|connection| connection.verdict == Verdict::Deny).count();
        if 0 < denied && denied < targets.len() {
            answer.notes.push(format!(
                "Only {denied} of {} backends are denied: some connections work.",
                targets.len()
            ));
        }
        answer.verdict = Verdict::allow_if(denied == 0 && !targets.is_empty());
        Ok(answer)
    }

    fn translate(
        &self,
        source: &Host,
        key: &FrontendKey,
        frontend: &Frontend,
        answer: &mut Answer,
    ) -> Vec<SocketAddr> {
        answer.service = self.engine.service_of(key).map(Name::to_string);
        if !self.engine.tables().admits(key, source.address) {
            answer
                .notes
                .push(format!("{} is outside the Service's loadBalancerSourceRanges.", source.address));
            return Vec::new();
        }
        // An outside client may come in at any node, so a `Local` external policy rules out no backend.
        let mut backends = self.engine.tables().backends(frontend.internal_set);
        backends.sort();
        if backends.is_empty() {
            answer.notes.push("The Service has no endpoint for this client.".into());
        } else if frontend.flags & Frontend::MASQUERADE_ALL != 0 {
            let note = "Ingress is shown for a backend on the node that takes the connection. \
                        A backend on another node sees that node's address as the client.";
            answer.notes.push(note.into());
        }
        backends
    }

    /// The first of the source's addresses whose family the destination has too.
    fn choose_addresses(&self, from: &End, to: &End) -> anyhow::Result<(Host, Host)> {
        let (sources, destinations) = (self.addresses(from)?, self.addresses(to)?);
        let mut pairs =
            sources.iter().flat_map(|source| destinations.iter().map(move |other| (*source, *other)));
        let (source, destination) = (pairs.find(|(source, other)| Family::of(*source) == Family::of(*other)))
            .with_context(|| format!("{from} and {to} have no address family in common"))?;
        Ok((self.host(from, source), self.host(to, destination)))
    }

    fn host(&self, end: &End, address: IpAddr) -> Host {
        Host { address, pod: self.pod_of(end).cloned() }
    }

    fn addresses(&self, end: &End) -> anyhow::Result<Vec<IpAddr>> {
        let name = match end {
            End::Address(address) => return Ok(vec![*address]),
            End::Pod(name) => name,
        };
        if let Some(pod) = self.engine.pod(name) {
            for address in &pod.addresses {
                if let Some(owner) = self.engine.pod_at(*address).filter(|owner| *owner != name) {
                    bail!(
                        "Pod {end} shares {address} with Pod {owner}, which counts; give each its own status.podIP"
                    );
                }
            }
            return Ok(pod.addresses.clone());
        }
        let placement =
            self.placement(Some(name)).with_context(|| format!("the manifests have no Pod {end}"))?;
        ensure!(!placement.finished, "Pod {end} has finished, so it has no address");
        ensure!(
            placement.host_network && !placement.node_addresses.is_empty(),
            "Pod {end} has no address; give it a status.podIP"
        );
        Ok(placement.node_addresses.clone())
    }

    /// Only the pods that are asked about get an interface, so only their policies are compiled.
    fn make_local<'b>(&mut self, hosts: impl Iterator<Item = &'b Host>) -> anyhow::Result<()> {
        let before = self.interfaces.len();
        for name in hosts.filter_map(|host| host.pod.as_ref()) {
            if let Some(pod) = self.engine.pod(name).filter(|_| !self.interfaces.contains_key(name)) {
                let interface = InterfaceIndex { id: self.interfaces.len() as u32 + 1 };
                for address in pod.addresses.clone() {
                    self.engine.observe(Event::PodAddress(address, Some(interface)));
                }
                self.interfaces.insert(name.clone(), interface);
            }
        }
        if self.interfaces.len() > before { self.sync() } else { Ok(()) }
    }

    fn connect(&self, source: &Host, destination: &Host, protocol: Protocol, port: u16) -> Connection {
        let rule = |direction, at: &Host, peer: &Host| {
            let Some(pod) = &at.pod else { return Ruling::allow("not a pod") };
            let Some(&interface) = self.interfaces.get(pod) else {
                return Ruling::allow("a hostNetwork pod is never isolated");
            };
            if at.pod == peer.pod {
                Ruling::allow("a pod can always reach itself")
            } else if direction == Direction::Ingress && self.is_node_of(peer, pod) {
                Ruling::allow("a node can always reach its own pods")
            } else {
                let decision =
                    self.engine.tables().verdict(interface, direction, peer.address, protocol as u8, port);
                self.ruling(interface, direction, decision)
            }
        };
        let egress = rule(Direction::Egress, source, destination);
        let ingress = rule(Direction::Ingress, destination, source);
        let party =
            |host: &Host| Party { address: host.address, pod: host.pod.as_ref().map(Name::to_string) };
        Connection {
            source: party(source),
            destination: party(destination),
            port,
            verdict: Verdict::allow_if(egress.verdict == Verdict::Allow && ingress.verdict == Verdict::Allow),
            egress,
            ingress,
        }
    }

    /// The programs let a node's own traffic in before they look at the tables.
    fn is_node_of(&self, host: &Host, pod: &Name) -> bool {
        self.placement(Some(pod)).is_some_and(|pod| {
            let shares_node =
                |other: &Placement| other.host_network && !pod.node.is_empty() && other.node == pod.node;
            pod.node_addresses.contains(&host.address)
                || self.placement(host.pod.as_ref()).is_some_and(shares_node)
        })
    }

    fn ruling(&self, interface: InterfaceIndex, direction: Direction, decision: Decision) -> Ruling {
        let policies = self.engine.isolating_policies(interface, direction);
        let mut ruling = Ruling::allow("no policy isolates the pod");
        ruling.isolated_by = policies.iter().map(Name::to_string).collect();
        match decision {
            Decision::NotIsolated => {}
            Decision::Marked(id) => {
                let list = if direction == Direction::Ingress { "ingress" } else { "egress" };
                let rule = self.engine.rule(id);
                ruling.reason = rule.as_ref().map_or("a rule allows it".into(), |rule| {
                    format!("NetworkPolicy {}, spec.{list}[{}]", rule.policy, rule.index)
                });
                (ruling.policy, ruling.rule) = rule.map(|rule| (rule.policy.to_string(), rule.index)).unzip();
            }
            Decision::Denied | Decision::DeniedBy(_) => {
                ruling.verdict = Verdict::Deny;
                ruling.reason = format!("isolated by {}, and no rule matches", ruling.isolated_by.join(", "));
            }
        }
        ruling
    }
}
