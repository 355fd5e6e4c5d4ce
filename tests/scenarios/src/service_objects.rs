//! The Services and EndpointSlices that a story's shorthands stand for.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tidegate_lab::address::{Node, in_family};
use tidegate_lab::{Family, Transport};

use crate::objects::{object, split_name};
use crate::story::{Backend, Ports, Service, Slice};
use crate::world::World;

impl World {
    pub fn service(&self, name: &str, service: &Service) -> Result<Value> {
        let mut ports = Vec::new();
        for (mut port, numbers) in named_ports(&service.ports) {
            port["port"] = numbers.port.into();
            port["targetPort"] = numbers.target.into();
            if ["NodePort", "LoadBalancer"].contains(&service.kind.as_str()) {
                port["nodePort"] = self.node_port(name, numbers.port)?.into();
            }
            ports.push(port);
        }
        let mut object = object("v1", "Service", name);
        object["metadata"]["labels"] = json!(service.labels);
        let spec = &mut object["spec"];
        *spec = json!(service.spec);
        spec["type"] = service.kind.as_str().into();
        spec["ports"] = ports.into();
        if service.kind != "ExternalName" {
            let families: Vec<_> = self.families_of(service.family).map(family_name).collect();
            let own = self.families_of(service.family).map(|family| in_family(family, self.cluster_ip(name)));
            spec["ipFamilyPolicy"] =
                if families.len() == 1 { "SingleStack" } else { "RequireDualStack" }.into();
            spec["ipFamilies"] = families.into();
            spec["clusterIPs"] = if service.headless { json!(["None"]) } else { json!(Vec::from_iter(own)) };
            spec["clusterIP"] = spec["clusterIPs"][0].clone();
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
            let ingress = self.ips(self.balancer_ip(name)).map(|ip| json!({"ip": ip, "ipMode": mode}));
            object["status"] = json!({"loadBalancer": {"ingress": Vec::from_iter(ingress)}});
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
        let ports = named_ports(slice.ports.as_ref().unwrap_or(&service.ports)).map(|(mut port, numbers)| {
            port["port"] = numbers.target.into();
            port
        });
        let ports: Vec<_> = ports.collect();
        let of_family = |&family: &Family| {
            let mut object =
                object("discovery.k8s.io/v1", "EndpointSlice", &format!("{name}-v{}", family as u8));
            object["metadata"]["labels"] =
                json!({"kubernetes.io/service-name": split_name(&slice.service).1});
            object["addressType"] = family_name(family).into();
            object["ports"] = ports.clone().into();
            object["endpoints"] =
                slice.backends.iter().map(|backend| self.endpoint(backend, family)).collect::<Result<_>>()?;
            Ok(object)
        };
        self.families.iter().map(of_family).collect()
    }

    fn endpoint(&self, backend: &Backend, family: Family) -> Result<Value> {
        let Backend { host, ready, serving, terminating, hints } = backend;
        let (address, node) = self.place(host)?;
        let mut endpoint = json!({
            "addresses": [in_family(family, address)],
            "conditions": {"ready": ready, "serving": serving, "terminating": terminating},
        });
        if let Some(node) = node {
            endpoint["nodeName"] = node.name().into();
        }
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

/// The fields that tie a Service's port to a slice's.
fn named_ports(ports: &[Ports]) -> impl Iterator<Item = (Value, &Ports)> {
    ports.iter().flat_map(|numbers| {
        numbers.transports.iter().map(move |&transport| {
            let protocol = if transport == Transport::Tcp { "tcp" } else { "udp" };
            (
                json!({"name": format!("{protocol}-{}", numbers.port), "protocol": protocol.to_uppercase()}),
                numbers,
            )
        })
    })
}

fn family_name(family: Family) -> String {
    format!("IPv{}", family as u8)
}
