//! Builds the Kubernetes objects of every test and benchmark.
//!
//! Each function gives the least that an API server accepts, and [`Edit`] adds the rest. A name is `NAME`, in the
//! namespace `default`, or `NAMESPACE/NAME`.

use std::borrow::Borrow;
use std::net::IpAddr;

use serde::Serialize;
use serde_json::{Value, json};
use tidegate_common::Family;

/// Changes to an object, which can be chained.
pub trait Edit: Sized {
    /// Sets the field at a path with dots, such as `spec.type`.
    fn with(self, path: &str, value: impl Serialize) -> Value;

    fn label(self, key: &str, value: &str) -> Value;

    fn annotation(self, key: &str, value: &str) -> Value;

    /// For a pod.
    fn on_node(self, node: &str) -> Value {
        self.with("spec.nodeName", node)
    }

    /// For a Service: all the fields that an API server fills in for these ClusterIPs.
    fn allocated(self, cluster_ips: &[IpAddr]) -> Value {
        let families = cluster_ips.iter().map(|&ip| family_name(Family::of(ip)));
        self.with("spec.clusterIP", cluster_ips.first())
            .with("spec.clusterIPs", cluster_ips)
            .with("spec.ipFamilies", Value::from_iter(families))
            .with(
                "spec.ipFamilyPolicy",
                if cluster_ips.len() == 1 { "SingleStack" } else { "RequireDualStack" },
            )
    }

    /// For a Service: its type, and the addresses that its load balancer has got.
    fn load_balancer(self, addresses: impl IntoIterator<Item: Into<IpAddr>>, mode: &str) -> Value {
        let ingress = addresses.into_iter().map(|ip| json!({"ip": ip.into(), "ipMode": mode}));
        self.with("spec.type", "LoadBalancer").with("status.loadBalancer.ingress", Value::from_iter(ingress))
    }
}

impl Edit for Value {
    fn with(mut self, path: &str, value: impl Serialize) -> Value {
        *path.split('.').fold(&mut self, |parent, field| &mut parent[field]) = json!(value);
        self
    }

    fn label(mut self, key: &str, value: &str) -> Value {
        self["metadata"]["labels"][key] = value.into();
        self
    }

    fn annotation(mut self, key: &str, value: &str) -> Value {
        self["metadata"]["annotations"][key] = value.into();
        self
    }
}

/// One port, for both a Service and its slices.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    protocol: &'static str,
    port: u16,
    target_port: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_port: Option<u16>,
}

impl Port {
    pub fn new(protocol: &'static str, port: u16) -> Self {
        Self { name: None, protocol, port, target_port: port, node_port: None }
    }

    pub fn tcp(port: u16) -> Self {
        Self::new("TCP", port)
    }

    pub fn udp(port: u16) -> Self {
        Self::new("UDP", port)
    }

    /// TCP ports with these numbers, named `p80` and so on.
    pub fn numbered(ports: impl IntoIterator<Item = u16>) -> Vec<Self> {
        ports.into_iter().map(|port| Self::tcp(port).named(&format!("p{port}"))).collect()
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// The backends' port.
    pub fn to(self, target_port: u16) -> Self {
        Self { target_port, ..self }
    }

    pub fn node_port(self, port: u16) -> Self {
        Self { node_port: Some(port), ..self }
    }

    /// A copy for each protocol, named after it.
    pub fn in_each<const N: usize>(self, protocols: [&'static str; N]) -> [Self; N] {
        protocols.map(|protocol| Self { protocol, ..self.clone().named(&protocol.to_lowercase()) })
    }

    pub fn and_udp(self) -> [Self; 2] {
        self.in_each(["TCP", "UDP"])
    }
}

/// Of the type NodePort if a port has a node port.
pub fn service(name: &str, cluster_ips: impl IntoIterator<Item: Into<IpAddr>>, ports: &[Port]) -> Value {
    let cluster_ips = Vec::from_iter(cluster_ips.into_iter().map(Into::<IpAddr>::into));
    let service = namespaced("v1", "Service", name).with("spec.ports", ports);
    let service = match cluster_ips[..] {
        [] => service,
        [only] => service.with("spec.clusterIP", only),
        _ => service.allocated(&cluster_ips),
    };
    match ports.iter().any(|port| port.node_port.is_some()) {
        true => service.with("spec.type", "NodePort"),
        false => service,
    }
}

/// A slice of the Service `service`, named after it and the family.
pub fn slice(
    service: &str,
    family: Family,
    ports: &[Port],
    endpoints: impl IntoIterator<Item = Value>,
) -> Value {
    let port = |port: &Port| {
        let name = port.name.as_deref().unwrap_or_default();
        json!({"name": name, "protocol": port.protocol, "port": port.target_port})
    };
    namespaced("discovery.k8s.io/v1", "EndpointSlice", &format!("{service}-v{}", family as u8))
        .label("kubernetes.io/service-name", split_name(service).1)
        .with("addressType", family_name(family))
        .with("ports", Value::from_iter(ports.iter().map(port)))
        .with("endpoints", Value::from_iter(endpoints))
}

/// A ready one, for a slice.
pub fn endpoint(address: impl Into<IpAddr>, node: Option<&str>) -> Value {
    let endpoint = json!({"addresses": [address.into()]});
    node.into_iter().fold(endpoint, |endpoint, node| endpoint.with("nodeName", node))
}

/// With no address it has no status, as before it has started.
pub fn pod(name: &str, addresses: impl IntoIterator<Item: Into<IpAddr>>) -> Value {
    let pod =
        namespaced("v1", "Pod", name).with("spec.containers", [json!({"name": "main", "image": "main"})]);
    let addresses = Vec::from_iter(addresses.into_iter().map(|ip| json!({"ip": ip.into()})));
    match addresses.first() {
        Some(first) => {
            pod.with("status", json!({"phase": "Running", "podIP": first["ip"], "podIPs": addresses}))
        }
        None => pod,
    }
}

/// For a pod or a Service that has none yet.
pub const NO_ADDRESS: [IpAddr; 0] = [];

/// A NetworkPolicy. It selects every pod of its namespace, unless `spec` has a `podSelector`.
pub fn policy(name: &str, spec: Value) -> Value {
    let mut policy = namespaced("networking.k8s.io/v1", "NetworkPolicy", name).with("spec", spec);
    if policy["spec"].get("podSelector").is_none() {
        policy["spec"]["podSelector"] = json!({});
    }
    policy
}

/// A selector of the label `app`.
pub fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

pub fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

pub fn node(name: &str, addresses: impl IntoIterator<Item: Into<IpAddr>>, pod_ranges: &[String]) -> Value {
    let addresses = addresses.into_iter().map(|ip| json!({"type": "InternalIP", "address": ip.into()}));
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
        .with("status.addresses", Value::from_iter(addresses));
    match pod_ranges.first() {
        Some(first) => node.with("spec.podCIDR", first).with("spec.podCIDRs", pod_ranges),
        None => node,
    }
}

/// A YAML stream with one document for each object.
pub fn manifest(objects: impl IntoIterator<Item: Borrow<Value>>) -> String {
    objects.into_iter().map(|object| format!("---\n{}\n", object.borrow())).collect()
}

/// One JSON document.
pub fn list(objects: impl IntoIterator<Item = Value>) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": Value::from_iter(objects)}).to_string()
}

/// The namespace, and the name within it.
pub fn split_name(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or(("default", name))
}

fn namespaced(version: &str, kind: &str, name: &str) -> Value {
    let (namespace, name) = split_name(name);
    json!({"apiVersion": version, "kind": kind, "metadata": {"namespace": namespace, "name": name}})
}

fn family_name(family: Family) -> String {
    format!("IPv{}", family as u8)
}
