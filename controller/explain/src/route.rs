//! From a question to real endpoints: which address each end has, and which backends a Service leads to.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use tidegate_api::question::{End, Question};
use tidegate_common::Frontend;
use tidegate_core::Engine;
use tidegate_core::model::{Direction, Family, Name, Protocol};
use tidegate_kube::{Key, Kind, Placement};

/// Where pods run, which the engine's model does not say.
#[derive(Clone, Default)]
pub struct Places {
    pub pods: BTreeMap<Name, Placement>,
    /// Those whose addresses are made up.
    pub stand_ins: BTreeSet<Name>,
    /// Whether `pods` come from a running agent, which knows only those of its own node.
    pub is_live: bool,
}

/// One end of a connection.
#[derive(Clone)]
pub struct Host {
    pub address: IpAddr,
    pub pod: Option<Name>,
}

pub struct Route {
    pub source: Host,
    /// What the client asks for.
    pub destination: IpAddr,
    pub protocol: Protocol,
    pub service: Option<Name>,
    /// The backends of a Service, or else the destination. Each has its port.
    pub targets: Vec<(Host, u16)>,
    pub notes: Vec<String>,
}

impl Places {
    pub fn route(&self, engine: &Engine, Question { from, to, port }: &Question) -> Result<Route> {
        let mut notes = Vec::new();
        let sources = self.hosts(engine, from, false, &mut notes)?;
        let destinations = self.hosts(engine, to, true, &mut notes)?;
        let mut pairs =
            sources.iter().flat_map(|source| destinations.iter().map(move |other| (source, other)));
        let (source, destination) = (pairs
            .find(|(source, other)| Family::of(source.address) == Family::of(other.address)))
        .with_context(|| format!("{from} and {to} have no address family in common"))?;
        let mut route = Route {
            source: source.clone(),
            destination: destination.address,
            protocol: port.protocol,
            service: None,
            targets: vec![(destination.clone(), port.number)],
            notes,
        };
        route.translate(engine, port.number);
        if matches!(to, End::Pod(_)) && destination.pod.is_none() && route.service.is_none() {
            bail!("Service {to} has no port {port}");
        }
        if route.pods().any(|pod| self.stand_ins.contains(pod)) {
            let note = "Pods without an address have a made-up one, which matters only to rules with address ranges.";
            route.notes.push(note.into());
        }
        Ok(route)
    }

    /// One for each address of the end.
    fn hosts(
        &self,
        engine: &Engine,
        end: &End,
        may_serve: bool,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Host>> {
        let name = match end {
            End::Address(address) => return Ok(vec![Host::at(engine, *address)]),
            End::Pod(name) => name,
        };
        let key = self.find(engine, name)?;
        if key.kind == Kind::Service {
            ensure!(may_serve, "{key} opens no connections; name one of its pods");
            let addresses = engine.service(&key.name).into_iter().flat_map(|service| &service.cluster_ips);
            return Ok(addresses.map(|address| Host { address: *address, pod: None }).collect());
        }
        if may_serve && key.kind.is_workload() && *name == key.name && engine.service(name).is_some() {
            notes.push(format!(
                "This is the {key}. For its namesake, ask about {}/service/{}.",
                name.namespace, name.name
            ));
        }
        let pod = key.name_in_model();
        let addresses = self.addresses(engine, &key, &pod)?;
        Ok(addresses.into_iter().map(|address| Host { address, pod: Some(pod.clone()) }).collect())
    }

    /// Without a kind, a Pod comes first, then a workload, then a Service.
    fn find(&self, engine: &Engine, name: &Name) -> Result<Key> {
        let exists = |key: &Key| match key.kind {
            Kind::Service => engine.service(&key.name).is_some(),
            Kind::Pod if engine.pod(&key.name).is_some() => true,
            kind => (kind == Kind::Pod || kind.is_workload()) && self.pods.contains_key(&key.name_in_model()),
        };
        let of_kind = |kind| Key { kind, name: name.clone() };
        let stated = name.name.contains('/').then(|| Key::parse(&name.to_string())).flatten();
        let workloads: Vec<_> = Kind::WORKLOADS.map(of_kind).into_iter().filter(exists).collect();
        let key = match (stated, &workloads[..]) {
            (Some(key), _) => key,
            _ if exists(&of_kind(Kind::Pod)) => of_kind(Kind::Pod),
            (_, [only]) => only.clone(),
            (_, [one, other, ..]) => {
                bail!("there is both a {one} and a {other}; write {}", one.name_in_model())
            }
            _ => Some(of_kind(Kind::Service)).filter(exists).unwrap_or(of_kind(Kind::Pod)),
        };
        let advice = match key.kind {
            _ if exists(&key) => return Ok(key),
            Kind::Service => "; for a headless one, name one of its pods",
            Kind::Pod if self.is_live => {
                " with an address of its own; for a hostNetwork pod, give its node's address"
            }
            _ => "",
        };
        let subject = if self.is_live { "the agent knows" } else { "the manifests have" };
        bail!("{subject} no {}{advice}", tidegate_core::text::printable(&key.to_string()))
    }

    fn addresses(&self, engine: &Engine, key: &Key, name: &Name) -> Result<Vec<IpAddr>> {
        let addresses = match (engine.pod(name), self.pods.get(name)) {
            (Some(pod), _) => {
                for address in &pod.addresses {
                    if let Some(owner) = engine.pod_at(*address).filter(|owner| *owner != name) {
                        bail!(
                            "{key} shares {address} with Pod {owner}, which counts; give each its own status.podIP"
                        );
                    }
                }
                pod.addresses.clone()
            }
            (None, Some(placement)) if placement.finished => {
                bail!("{key} has finished, so it has no address")
            }
            (None, placement) => {
                placement.map(|placement| placement.node_addresses.clone()).unwrap_or_default()
            }
        };
        ensure!(!addresses.is_empty(), "{key} has no address yet");
        Ok(addresses)
    }

    /// What to ask the tables about a connection at one end, or why policy does not apply there.
    pub fn question_at(
        &self,
        engine: &Engine,
        route: &Route,
        (target, port): &(Host, u16),
        direction: Direction,
    ) -> Result<tidegate_core::Question, &'static str> {
        let (at, peer) = match direction {
            Direction::Egress => (&route.source, target),
            Direction::Ingress => (target, &route.source),
        };
        let pod = at.pod.as_ref().ok_or("not a pod")?;
        let interface = engine.veth_of(pod).ok_or("a hostNetwork pod is never isolated")?;
        // Only by way of a Service does such a packet leave the pod.
        if at.pod == peer.pod && route.service.is_none() {
            return Err("a pod can always reach itself");
        }
        if direction == Direction::Ingress && self.is_node_of(peer, pod) {
            return Err("a node can always reach its own pods");
        }
        let protocol = route.protocol as u8;
        Ok(tidegate_core::Question { interface, direction, peer: peer.address, protocol, port: *port })
    }

    /// The programs let a node's own traffic in before they look at the tables.
    pub fn is_node_of(&self, host: &Host, pod: &Name) -> bool {
        self.pods.get(pod).is_some_and(|pod| {
            let shares_node =
                |other: &Placement| other.host_network && !pod.node.is_empty() && other.node == pod.node;
            pod.node_addresses.contains(&host.address)
                || host.pod.as_ref().and_then(|other| self.pods.get(other)).is_some_and(shares_node)
        })
    }
}

impl Host {
    pub fn at(engine: &Engine, address: IpAddr) -> Self {
        Self { address, pod: engine.pod_at(address).cloned() }
    }
}

impl Route {
    pub fn pods(&self) -> impl Iterator<Item = &Name> {
        self.targets.iter().map(|(host, _)| host).chain([&self.source]).filter_map(|host| host.pod.as_ref())
    }

    fn translate(&mut self, engine: &Engine, port: u16) {
        let tables = engine.tables();
        let Some((key, frontend)) = tables.frontend(self.destination, port, self.protocol) else { return };
        self.service = engine.service_of(&key).cloned();
        self.targets.clear();
        let client = self.source.address;
        if !tables.admits(&key, client) {
            return self.notes.push(format!("{client} is outside the Service's loadBalancerSourceRanges."));
        }
        // An outside client may come in at any node, so a `Local` external policy rules out no backend.
        let mut backends = tables.backends(frontend.internal_set);
        backends.sort();
        self.targets.extend(backends.iter().map(|backend| (Host::at(engine, backend.ip()), backend.port())));
        if backends.is_empty() {
            self.notes.push("The Service has no endpoint for this client.".into());
        } else if frontend.flags & Frontend::MASQUERADE_ALL != 0 {
            let note = "Ingress is shown for a backend on the node that takes the connection. \
                        A backend on another node sees that node's address as the client.";
            self.notes.push(note.into());
        }
    }
}
