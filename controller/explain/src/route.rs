//! From a question to real endpoints: which address each end has.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tidegate_api::question::{End, Question};
use tidegate_common::InterfaceIndex;
use tidegate_core::Engine;
use tidegate_core::model::{Family, Name, Protocol, Text};
use tidegate_datapath::bpf::Dns;
use tidegate_kube::{Key, Kind, Placement};

use crate::domains::{Domains, Memory};
use crate::nodes::Nodes;
use crate::passage::Passage;
use crate::workloads;

/// Where pods run, which the engine's model does not say.
#[derive(Clone, Default)]
pub struct Places {
    pub pods: BTreeMap<Name, Placement>,
    /// Those whose addresses are made up.
    pub stand_ins: BTreeSet<Name>,
    /// Whether `pods` come from a running agent, which knows only those of its own node.
    pub is_live: bool,
    pub nodes: Nodes,
    /// A running agent's.
    pub dns: Option<Arc<Dns>>,
}

/// One end of a connection.
#[derive(Clone)]
pub struct Host {
    pub address: IpAddr,
    pub pod: Option<Name>,
}

/// A backend of a Service, or else the destination.
pub struct Target {
    pub host: Host,
    pub port: u16,
    pub(crate) node: Option<Text>,
    /// The client is a node, and this one.
    pub(crate) is_on_clients_node: bool,
    /// What the running agent's node masquerades a connection to it as.
    pub(crate) snat_source: Option<IpAddr>,
}

pub struct Route {
    pub source: Host,
    /// What the client asks for.
    pub destination: IpAddr,
    pub port: u16,
    pub protocol: Protocol,
    pub service: Option<Name>,
    pub targets: Vec<Target>,
    pub notes: Vec<String>,
    /// The cluster's Nodes are not listed, and could change the answer.
    pub lacks_nodes: bool,
    pub(crate) passage: Passage,
    pub(crate) domains: Domains,
}

impl Places {
    pub fn route(&self, engine: &Engine, Question { from, to, port }: &Question) -> Result<Route> {
        let mut notes = Vec::new();
        let sources = self.hosts(engine, from, false, &mut notes)?;
        let memory = self.memory(sources.first().and_then(|it| engine.veth_of(it.pod.as_ref()?)));
        let domain = if let End::Domain(name) = to { Some(name) } else { None };
        let destinations = match domain {
            Some(name) => {
                let families = Vec::from_iter(sources.iter().map(|it| Family::of(it.address)));
                memory
                    .resolve(name, &families, &mut notes)?
                    .into_iter()
                    .map(|it| Host::at(engine, it))
                    .collect()
            }
            None => self.hosts(engine, to, true, &mut notes)?,
        };
        let mut pairs =
            sources.iter().flat_map(|source| destinations.iter().map(move |other| (source, other)));
        let (source, destination) = (pairs
            .find(|(source, other)| Family::of(source.address) == Family::of(other.address)))
        .with_context(|| format!("{from} and {to} have no address family in common"))?;
        let mut route = Route {
            source: source.clone(),
            destination: destination.address,
            port: port.number,
            protocol: port.protocol,
            service: None,
            targets: vec![self.target(source, destination.clone(), port.number)],
            notes,
            lacks_nodes: false,
            passage: Passage::default(),
            domains: Domains::default(),
        };
        self.balance(engine, &mut route);
        if route.service.is_none() || route.passage.is_relayed {
            route.domains = memory.domains(route.destination, domain, &mut route.notes)?;
        } else if domain.is_some() {
            route.notes.push("A domain name allows no Service's address: policy sees the backends.".into());
        }
        if matches!(to, End::Pod(_)) && destination.pod.is_none() && route.service.is_none() {
            bail!("Service {to} has no port {port}");
        }
        if route.pods().any(|pod| self.stand_ins.contains(pod)) {
            let note = "Pods without an address have a made-up one, which matters only to rules with address ranges.";
            route.notes.push(note.into());
        }
        Ok(route)
    }

    pub(crate) fn memory(&self, veth: Option<InterfaceIndex>) -> Memory<'_> {
        Memory(self.dns.as_deref().zip(veth))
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
            End::Domain(name) => {
                bail!("{name} is a domain name, which only a server can be; a pod is NAMESPACE/POD")
            }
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
        let mut pod = key.name_in_model();
        if key.kind.is_workload()
            && !self.pods.contains_key(&pod)
            && let Some(owned) = workloads::pod_of(engine, &key)
        {
            notes.push(format!("Pod {owned} stands for the {key}."));
            pod = owned.clone();
        }
        let addresses = self.addresses(engine, &key, &pod)?;
        Ok(addresses.into_iter().map(|address| Host { address, pod: Some(pod.clone()) }).collect())
    }

    /// Without a kind, a Pod comes first, then a workload, then a Service.
    fn find(&self, engine: &Engine, name: &Name) -> Result<Key> {
        let exists = |key: &Key| match key.kind {
            Kind::Service => engine.service(&key.name).is_some(),
            Kind::Pod => engine.pod(&key.name).is_some() || self.pods.contains_key(&key.name),
            kind if kind.is_workload() => {
                self.pods.contains_key(&key.name_in_model()) || workloads::pod_of(engine, key).is_some()
            }
            _ => false,
        };
        let of_kind = |kind| Key { kind, name: name.clone() };
        let stated = name.name.contains('/').then(|| Key::parse(&name.to_string())).flatten();
        let named = stated.or_else(|| Some(of_kind(Kind::Pod)).filter(exists));
        let kinds = Kind::WORKLOADS.into_iter().filter(|_| named.is_none());
        let workloads: Vec<_> = kinds.map(of_kind).filter(exists).collect();
        let key = match (named, &workloads[..]) {
            (Some(key), _) => key,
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
            kind if kind.is_workload() && self.is_live => {
                " with a running pod that has an address of its own"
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

    pub(crate) fn target(&self, client: &Host, host: Host, port: u16) -> Target {
        let node = host.pod.as_ref().and_then(|pod| self.node_of(pod));
        let is_on_clients_node = host.pod.as_ref().is_some_and(|pod| self.is_node_of(client, pod));
        Target { host, port, node, is_on_clients_node, snat_source: None }
    }

    pub(crate) fn node_of(&self, pod: &Name) -> Option<Text> {
        let Placement { node, node_addresses, .. } = self.pods.get(pod)?;
        if node.is_empty() { self.nodes.at(*node_addresses.first()?).cloned() } else { Some(node.clone()) }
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
    /// Whether the verdict is for after a lookup, so that the kernel cannot confirm it yet.
    pub fn assumes_lookup(&self) -> bool {
        self.domains.is_assumed
    }

    pub fn pods(&self) -> impl Iterator<Item = &Name> {
        self.targets
            .iter()
            .map(|target| &target.host)
            .chain([&self.source])
            .filter_map(|host| host.pod.as_ref())
    }
}
