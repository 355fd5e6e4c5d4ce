//! The Kubernetes objects that a story's shorthands stand for.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tidegate_lab::address::{Node, Range, in_family};
use tidegate_lab::{Family, Transport};

use crate::story::{Pod, Ports, Service, Slice};
use crate::world::World;

pub fn nodes() -> [Value; 2] {
    Node::ALL.map(|node| {
        let ranges = Family::ALL.map(|family| node.pods().cidr(family));
        let addresses = Family::ALL
            .map(|family| json!({"type": "InternalIP", "address": in_family(family, node.address())}));
        json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name()},
            "spec": {"podCIDR": ranges[0], "podCIDRs": ranges},
            "status": {"addresses": addresses},
        })
    })
}

/// The objects of `old` that `new` no longer has.
pub fn removed(old: &[Value], new: &[Value]) -> Vec<Value> {
    let same = |a: &Value, b: &Value| {
        ["/kind", "/metadata/namespace", "/metadata/name"]
            .iter()
            .all(|field| a.pointer(field) == b.pointer(field))
    };
    old.iter().filter(|object| !new.iter().any(|other| same(object, other))).cloned().collect()
}

/// The objects of `new` that `old` lacks, or has in another version.
pub fn changed(old: &[Value], new: &[Value]) -> Vec<Value> {
    new.iter().filter(|object| !old.contains(object)).cloned().collect()
}

/// One YAML file.
pub fn manifest(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}

impl World {
    pub fn objects(&self) -> Result<Vec<Value>> {
        let names = self.pods.keys().chain(self.services.keys()).chain(self.policies.keys());
        let namespaces: BTreeSet<_> = names.map(|name| split_name(name).0).collect();
        let mut objects: Vec<_> = namespaces.into_iter().map(|name| self.namespace(name)).collect();
        objects.extend(self.pods.iter().map(|(name, pod)| self.pod(name, pod)));
        for (name, service) in &self.services {
            objects.push(self.service(name, service)?);
            if let Some(backends) = service.backends.clone() {
                objects.extend(self.slice(name, &Slice { service: name.clone(), backends, ports: None })?);
            }
        }
        for (name, slice) in &self.slices {
            objects.extend(self.slice(name, slice)?);
        }
        for (name, spec) in &self.policies {
            objects.push(self.policy(name, spec.clone())?);
        }
        Ok(objects)
    }

    fn namespace(&self, name: &str) -> Value {
        let labels = self.namespaces.get(name).cloned().unwrap_or_default();
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    }

    fn pod(&self, name: &str, pod: &Pod) -> Value {
        let ports: Vec<_> =
            pod.ports.iter().map(|(name, port)| json!({"name": name, "containerPort": port})).collect();
        let addresses: Vec<_> = self.ips(self.pod_address(name, pod)).map(|ip| json!({"ip": ip})).collect();
        let mut object = object("v1", "Pod", name);
        object["metadata"]["labels"] = json!(pod.labels);
        object["metadata"]["labels"]["name"] = split_name(name).1.into();
        object["spec"] = json!({
            "nodeName": pod.node.name(),
            "hostNetwork": pod.host_network,
            "containers": [{"name": "server", "image": "server", "ports": ports}],
        });
        object["status"] = json!({"phase": "Running", "podIP": addresses[0]["ip"], "podIPs": addresses});
        object
    }

    fn service(&self, name: &str, service: &Service) -> Result<Value> {
        let mut ports = Vec::new();
        for (mut port, numbers) in named_ports(&service.ports) {
            port["port"] = numbers.port.into();
            port["targetPort"] = numbers.target.into();
            if service.kind != "ClusterIP" {
                port["nodePort"] = self.node_port(name, numbers.port)?.into();
            }
            ports.push(port);
        }
        let addresses: Vec<_> = self.ips(self.cluster_ip(name)).collect();
        let mut object = object("v1", "Service", name);
        object["spec"] = json!({
            "type": service.kind,
            "ipFamilyPolicy": if addresses.len() == 1 { "SingleStack" } else { "RequireDualStack" },
            "ipFamilies": self.families.iter().copied().map(family_name).collect::<Vec<_>>(),
            "clusterIP": addresses[0],
            "clusterIPs": addresses,
            "ports": ports,
        });
        if service.kind == "LoadBalancer" {
            let ingress: Vec<_> = self.ips(self.balancer_ip(name)).map(|ip| json!({"ip": ip})).collect();
            object["status"] = json!({"loadBalancer": {"ingress": ingress}});
        }
        Ok(object)
    }

    /// One for each family.
    fn slice(&self, name: &str, slice: &Slice) -> Result<Vec<Value>> {
        let service = self.services.get(&slice.service).with_context(|| format!("{name} has no Service"))?;
        let ports = named_ports(slice.ports.as_ref().unwrap_or(&service.ports)).map(|(mut port, numbers)| {
            port["port"] = numbers.target.into();
            port
        });
        let ports: Vec<_> = ports.collect();
        let of_family = |&family: &Family| {
            let endpoints = slice.backends.iter().map(|backend| {
                let pod = self.pods.get(&backend.pod).with_context(|| format!("no pod {}", backend.pod))?;
                let (ready, terminating) = (backend.ready, backend.terminating);
                Ok(json!({
                    "addresses": [in_family(family, self.pod_address(&backend.pod, pod))],
                    "nodeName": pod.node.name(),
                    "conditions": {"ready": ready, "serving": ready || terminating, "terminating": terminating},
                }))
            });
            let mut object =
                object("discovery.k8s.io/v1", "EndpointSlice", &format!("{name}-v{}", family as u8));
            object["metadata"]["labels"] =
                json!({"kubernetes.io/service-name": split_name(&slice.service).1});
            object["addressType"] = family_name(family).into();
            object["ports"] = ports.clone().into();
            object["endpoints"] = endpoints.collect::<Result<_>>()?;
            Ok(object)
        };
        self.families.iter().map(of_family).collect()
    }

    fn policy(&self, name: &str, mut spec: Value) -> Result<Value> {
        for (direction, side) in [("ingress", "from"), ("egress", "to")] {
            for rule in spec.get_mut(direction).and_then(Value::as_array_mut).into_iter().flatten() {
                if let Some(peers) = rule.get_mut(side).and_then(Value::as_array_mut) {
                    *peers = peers.iter().map(|peer| self.peers(peer)).collect::<Result<Vec<_>>>()?.concat();
                }
            }
        }
        let mut object = object("networking.k8s.io/v1", "NetworkPolicy", name);
        object["spec"] = spec;
        Ok(object)
    }

    /// An `ipBlock` becomes one for each family that the cluster has, a `foreignBlock` for each that it lacks.
    fn peers(&self, peer: &Value) -> Result<Vec<Value>> {
        let Some(block) = peer.get("ipBlock").or(peer.get("foreignBlock")) else {
            return Ok(vec![peer.clone()]);
        };
        let wanted = |family: &Family| self.families.contains(family) == peer.get("ipBlock").is_some();
        let of_family = |family| {
            let except =
                block["except"].as_array().into_iter().flatten().map(|range| self.cidr(range, family));
            let except = except.collect::<Result<Vec<_>>>()?;
            Ok(json!({"ipBlock": {"cidr": self.cidr(&block["cidr"], family)?, "except": except}}))
        };
        Family::ALL.into_iter().filter(wanted).map(of_family).collect()
    }

    /// From an IPv4 range, or the name of a host.
    fn cidr(&self, range: &Value, family: Family) -> Result<String> {
        let text = range.as_str().context("a range is missing")?;
        let range = match (self.address(text), text.split_once('/')) {
            (Err(_), Some((network, length))) => Range(network.parse()?, length.parse()?),
            (address, _) => Range(address?, 32),
        };
        Ok(range.cidr(family))
    }

    fn ips(&self, address: Ipv4Addr) -> impl Iterator<Item = IpAddr> {
        self.families.iter().map(move |&family| in_family(family, address))
    }
}

fn split_name(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or(("default", name))
}

fn object(version: &str, kind: &str, name: &str) -> Value {
    let (namespace, name) = split_name(name);
    json!({"apiVersion": version, "kind": kind, "metadata": {"namespace": namespace, "name": name}})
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
