//! Where a story has got to: what exists, and at which address.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tidegate_lab::Family;
use tidegate_lab::address::{LOAD_BALANCERS, Node, OUTSIDE, SERVICES};

use crate::story::{Labels, Pod, Service, Slice, Step};

#[derive(Default)]
pub struct World {
    pub families: &'static [Family],
    pub namespaces: BTreeMap<String, Labels>,
    pub outside: BTreeMap<String, Ipv4Addr>,
    pub pods: BTreeMap<String, Pod>,
    pub services: BTreeMap<String, Service>,
    pub slices: BTreeMap<String, Slice>,
    pub policies: BTreeMap<String, Value>,
    /// Pods and Services get their addresses from these, and keep them when deleted.
    numbers: BTreeMap<String, u8>,
    first_number: u8,
}

impl World {
    pub fn new(families: &'static [Family]) -> Self {
        Self::numbered_from(10, families)
    }

    pub fn numbered_from(first_number: u8, families: &'static [Family]) -> Self {
        Self { families, first_number, ..Self::default() }
    }

    pub fn change(&mut self, step: &Step) {
        for name in step.pods.keys().chain(step.services.keys()) {
            let next = self.first_number + self.numbers.len() as u8;
            self.numbers.entry(name.clone()).or_insert(next);
        }
        self.namespaces.extend(step.namespaces.clone());
        self.outside.extend(step.outside.clone());
        update(&mut self.pods, &step.pods);
        update(&mut self.services, &step.services);
        update(&mut self.slices, &step.slices);
        update(&mut self.policies, &step.policies);
    }

    /// The pods that have a veth.
    pub fn veth_pods(&self) -> impl Iterator<Item = (&String, Node, Ipv4Addr)> {
        let pods = self.pods.iter().filter(|(_, pod)| !pod.host_network && !pod.terminated);
        pods.map(|(name, pod)| (name, pod.node, self.pod_address(name, pod)))
    }

    /// Everything that answers.
    pub fn hosts(&self) -> impl Iterator<Item = (&str, Ipv4Addr)> {
        let fixed =
            Node::ALL.map(|node| (node.name(), node.address())).into_iter().chain([("outside", OUTSIDE)]);
        let outside = self.outside.iter().map(|(name, address)| (name.as_str(), *address));
        fixed.chain(outside).chain(self.veth_pods().map(|(name, _, address)| (name.as_str(), address)))
    }

    pub fn address(&self, host: &str) -> Result<Ipv4Addr> {
        let gateways = [("gateway-a", Node::A.gateway()), ("gateway-b", Node::B.gateway())];
        let found = self.hosts().chain(gateways).find(|(name, _)| *name == host);
        Ok(found.with_context(|| format!("there is no host called {host}"))?.1)
    }

    pub fn pod_address(&self, name: &str, pod: &Pod) -> Ipv4Addr {
        if pod.host_network {
            return pod.node.address();
        }
        pod.node.pods().host(pod.number.unwrap_or(self.numbers[name]))
    }

    pub fn cluster_ip(&self, service: &str) -> Ipv4Addr {
        SERVICES.host(self.numbers[service])
    }

    pub fn balancer_ip(&self, service: &str) -> Ipv4Addr {
        let chosen = self.services.get(service).and_then(|service| service.balancer);
        LOAD_BALANCERS.host(chosen.unwrap_or(self.numbers[service]))
    }

    pub fn external_ip(&self, service: &str) -> Ipv4Addr {
        LOAD_BALANCERS.host(100 + self.numbers[service])
    }

    pub fn health_port(&self, service: &str) -> u16 {
        30_009 + 10 * u16::from(self.numbers[service])
    }

    /// Ports with the same number share a NodePort, as they may in Kubernetes.
    pub fn node_port(&self, service: &str, port: u16) -> Result<u16> {
        let ports = &self.services.get(service).with_context(|| format!("{service} is not a Service"))?.ports;
        let index = ports.iter().position(|other| other.port == port).context("no such Service port")?;
        Ok(30_000 + 10 * u16::from(self.numbers[service]) + index as u16)
    }

    /// `HOST`, `SERVICE`, `SERVICE@lb`, `SERVICE@external` or `SERVICE@NODE`.
    pub fn target(&self, name: &str, port: u16) -> Result<SocketAddrV4> {
        let (address, port) = match (name.split_once('@'), self.address(name)) {
            (None, Ok(address)) => (address, port),
            (None, _) if self.numbers.contains_key(name) => (self.cluster_ip(name), port),
            (Some((service, "lb")), _) if self.numbers.contains_key(service) => {
                (self.balancer_ip(service), port)
            }
            (Some((service, "external")), _) if self.numbers.contains_key(service) => {
                (self.external_ip(service), port)
            }
            (Some((service, node)), _) => (self.address(node)?, self.node_port(service, port)?),
            _ => bail!("there is no host or Service called {name}"),
        };
        Ok(SocketAddrV4::new(address, port))
    }
}

fn update<T: Clone>(objects: &mut BTreeMap<String, T>, changes: &BTreeMap<String, Option<T>>) {
    for (name, change) in changes {
        match change {
            Some(object) => objects.insert(name.clone(), object.clone()),
            None => objects.remove(name),
        };
    }
}
