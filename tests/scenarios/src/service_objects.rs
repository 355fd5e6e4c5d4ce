//! The Services and EndpointSlices that a story's shorthands stand for.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tidegate_lab::address::{Node, in_family};
use tidegate_lab::objects::{self, Edit, NO_ADDRESS, Port, split_name};
use tidegate_lab::{Family, Transport};

use crate::story::{Backend, Ports, Service, Slice};
use crate::world::World;

impl World {
    pub fn service(&self, name: &str, service: &Service) -> Result<Value> {
        let mut ports = Vec::new();
        for (port, number) in named_ports(&service.ports) {
            let has_node_port = ["NodePort", "LoadBalancer"].contains(&service.kind.as_str());
            ports.push(if has_node_port { port.node_port(self.node_port(name, number)?) } else { port });
        }
        let mut object = objects::service(name, NO_ADDRESS, &ports)
            .with("metadata.labels", &service.labels)
            .with("spec.type", &service.kind);
        object =
            service.annotations.iter().fold(object, |object, (key, value)| object.annotation(key, value));
        if service.kind != "ExternalName" {
            let own = self.families_of(service.family).map(|family| in_family(family, self.cluster_ip(name)));
            object = object.allocated(&Vec::from_iter(own));
        }
        let spec = &mut object["spec"];
        for (field, value) in &service.spec {
            spec[field] = value.clone();
        }
        if service.headless {
            (spec["clusterIP"], spec["clusterIPs"]) = (json!("None"), json!(["None"]));
        }
        // Kubernetes lets these addresses, and the load balancer's, be of a family that the Service lacks.
        if service.external_ip {
            spec["externalIPs"] = json!(Vec::from_iter(self.ips(self.external_ip(name))));
        }
        if service.kind == "LoadBalancer" {
            spec["loadBalancerSourceRanges"] = self.source_ranges(service)?.into();
            if spec.get("externalTrafficPolicy").is_some_and(|policy| policy == "Local") {
                spec["healthCheckNodePort"] = self.health_port(name).into();
            }
            let mode = service.ip_mode.as_deref().unwrap_or("VIP");
            object = object.load_balancer(self.ips(self.balancer_ip(name)), mode);
        }
        Ok(object)
    }

    /// Spaces around a range are kept.
    fn source_ranges(&self, service: &Service) -> Result<Vec<String>> {
        let mut ranges = Vec::new();
        for family in self.families_of(service.range_family) {
            for range in &service.source_ranges {
                ranges.push(range.replace(range.trim(), &self.cidr(range.trim(), family)?));
            }
        }
        Ok(ranges)
    }

    /// One for each family.
    pub fn slice(&self, name: &str, slice: &Slice) -> Result<Vec<Value>> {
        let service = self.services.get(&slice.service).with_context(|| format!("{name} has no Service"))?;
        let ports = named_ports(slice.ports.as_ref().unwrap_or(&service.ports));
        let (ports, (namespace, name)) = (Vec::from_iter(ports.map(|(port, _)| port)), split_name(name));
        let of_family = |&family: &Family| {
            let endpoints = slice.backends.iter().map(|backend| self.endpoint(backend, family));
            Ok(objects::slice(&slice.service, family, &ports, endpoints.collect::<Result<Vec<_>>>()?)
                .with("metadata.namespace", namespace)
                .with("metadata.name", format!("{name}-v{}", family as u8)))
        };
        self.families.iter().map(of_family).collect()
    }

    fn endpoint(&self, backend: &Backend, family: Family) -> Result<Value> {
        let Backend { host, ready, serving, terminating, hints } = backend;
        let (address, node) = self.place(host)?;
        let mut endpoint = objects::endpoint(in_family(family, address), node.map(Node::name))
            .with("conditions", json!({"ready": ready, "serving": serving, "terminating": terminating}));
        for (field, prefix) in [("forNodes", "node-"), ("forZones", "zone-")] {
            let names = hints.iter().filter(|hint| hint.starts_with(prefix));
            let names: Vec<_> = names.map(|name| json!({"name": name})).collect();
            if !names.is_empty() {
                endpoint["hints"][field] = names.into();
            }
        }
        Ok(endpoint)
    }

    fn place(&self, host: &str) -> Result<(Ipv4Addr, Option<Node>)> {
        match self.pods.get(host) {
            Some(pod) => Ok((self.pod_address(host, pod), Some(pod.node))),
            None => Ok((self.address(host)?, Node::ALL.into_iter().find(|node| node.name() == host))),
        }
    }

    pub fn families_of(&self, only: Option<u8>) -> impl Iterator<Item = Family> {
        self.families.iter().copied().filter(move |&family| only.is_none_or(|only| only == family as u8))
    }
}

/// Each with its number in the Service.
fn named_ports(ports: &[Ports]) -> impl Iterator<Item = (Port, u16)> {
    ports.iter().flat_map(|numbers| {
        numbers.transports.iter().map(move |&transport| {
            let protocol = if transport == Transport::Tcp { "TCP" } else { "UDP" };
            let name = format!("{}-{}", protocol.to_lowercase(), numbers.port);
            (Port::new(protocol, numbers.port).to(numbers.target).named(&name), numbers.port)
        })
    })
}
