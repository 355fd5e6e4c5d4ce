//! The Kubernetes objects that a story's shorthands stand for.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tidegate_lab::Family;
use tidegate_lab::address::{Node, Range, in_family, twins};
use tidegate_lab::objects::{self, Edit, split_name};

use crate::story::{Pod, Slice};
use crate::world::World;

pub fn nodes() -> [Value; 2] {
    Node::ALL.map(|node| {
        let zone = node.name().replace("node", "zone");
        let ranges = Family::ALL.map(|family| node.pods().cidr(family));
        objects::node(node.name(), twins(node.address()), &ranges).label("topology.kubernetes.io/zone", &zone)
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
    objects::manifest(objects)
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
        objects::namespace(name).with("metadata.labels", labels)
    }

    fn pod(&self, name: &str, pod: &Pod) -> Value {
        let ports: Vec<_> =
            pod.ports.iter().map(|(name, port)| json!({"name": name, "containerPort": port})).collect();
        let ready = json!({"type": "Ready", "status": if pod.unready { "False" } else { "True" }});
        let mut object = objects::pod(name, self.ips(self.pod_address(name, pod)))
            .with("metadata.labels", &pod.labels)
            .label("name", split_name(name).1)
            .on_node(pod.node.name())
            .with("spec.hostNetwork", pod.host_network)
            .with("status.conditions", [ready]);
        object["spec"]["containers"][0]["ports"] = ports.into();
        if pod.terminated {
            object["metadata"]["deletionTimestamp"] = "2025-01-01T00:00:00Z".into();
        }
        object
    }

    fn policy(&self, name: &str, mut spec: Value) -> Result<Value> {
        for (direction, side) in [("ingress", "from"), ("egress", "to")] {
            for rule in spec.get_mut(direction).and_then(Value::as_array_mut).into_iter().flatten() {
                if let Some(peers) = rule.get_mut(side).and_then(Value::as_array_mut) {
                    *peers = peers.iter().map(|peer| self.peers(peer)).collect::<Result<Vec<_>>>()?.concat();
                }
            }
        }
        Ok(objects::policy(name, spec))
    }

    /// An `ipBlock` becomes one for each family that the cluster has, a `foreignBlock` for each that it lacks.
    fn peers(&self, peer: &Value) -> Result<Vec<Value>> {
        let Some(block) = peer.get("ipBlock").or(peer.get("foreignBlock")) else {
            return Ok(vec![peer.clone()]);
        };
        let wanted = |family: &Family| self.families.contains(family) == peer.get("ipBlock").is_some();
        let of_family = |family| {
            let except =
                block["except"].as_array().into_iter().flatten().map(|range| self.block(range, family));
            let except = except.collect::<Result<Vec<_>>>()?;
            Ok(json!({"ipBlock": {"cidr": self.block(&block["cidr"], family)?, "except": except}}))
        };
        Family::ALL.into_iter().filter(wanted).map(of_family).collect()
    }

    fn block(&self, range: &Value, family: Family) -> Result<String> {
        self.cidr(range.as_str().context("a range is missing")?, family)
    }

    /// From an IPv4 range, or the name of a host.
    pub fn cidr(&self, text: &str, family: Family) -> Result<String> {
        let range = match (self.address(text), text.split_once('/')) {
            (Err(_), Some((network, length))) => Range(network.parse()?, length.parse()?),
            (address, _) => Range(address?, 32),
        };
        Ok(range.cidr(family))
    }

    pub fn ips(&self, address: Ipv4Addr) -> impl Iterator<Item = IpAddr> {
        self.families.iter().map(move |&family| in_family(family, address))
    }
}
