//! Service.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use tidegate_core::model::{Family, Service, ServicePort, TrafficPolicy};
use tidegate_core::{Algorithm, Balancing};

use super::decode::Fault;
use super::field::{self, OptionalAddress, OptionalPort, Port, PortProtocol, RoutableAddress, choose};
use super::metadata::{Metadata, PROXY_NAME_LABEL};
use super::tree::Tree;

const DEFAULT_AFFINITY_SECONDS: i64 = 10_800;
const LONGEST_AFFINITY_SECONDS: i64 = 86_400;

#[derive(Clone, Copy, PartialEq)]
enum Type {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalName,
}

const TYPES: [(&str, Type); 4] = [
    ("ClusterIP", Type::ClusterIp),
    ("NodePort", Type::NodePort),
    ("LoadBalancer", Type::LoadBalancer),
    ("ExternalName", Type::ExternalName),
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    r#type: String,
    #[serde(rename = "clusterIP")]
    cluster_ip: String,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs")]
    external_ips: Vec<RoutableAddress>,
    ip_families: Vec<String>,
    ip_family_policy: String,
    ports: Vec<SpecPort>,
    load_balancer_source_ranges: Vec<String>,
    internal_traffic_policy: String,
    external_traffic_policy: String,
    session_affinity: String,
    session_affinity_config: AffinityConfig,
    health_check_node_port: OptionalPort,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SpecPort {
    #[serde(default)]
    name: String,
    #[serde(default)]
    protocol: PortProtocol,
    port: Port,
    #[serde(default)]
    node_port: OptionalPort,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: ClientIpConfig,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClientIpConfig {
    timeout_seconds: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    load_balancer: LoadBalancer,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct LoadBalancer {
    ingress: Vec<Ingress>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Ingress {
    ip: OptionalAddress,
    ip_mode: String,
}

pub(super) fn convert(metadata: &Metadata, object: Tree) -> Result<Option<Service>, Fault> {
    if metadata.labels.contains_key(PROXY_NAME_LABEL) {
        return Ok(None);
    }
    let spec: Spec = object.part("spec")?;
    let r#type = choose(&spec.r#type, &TYPES).map_err(|reason| Fault::new("spec.type", reason))?;
    let headless = spec.cluster_ips.first().unwrap_or(&spec.cluster_ip) == "None";
    if headless && matches!(r#type, Type::NodePort | Type::LoadBalancer) {
        return Err(Fault::new("spec.clusterIP", "may not be None for a NodePort or LoadBalancer Service"));
    }
    if headless || r#type == Type::ExternalName {
        return Ok(None);
    }

    let external_policy = traffic_policy("spec.externalTrafficPolicy", &spec.external_traffic_policy)?;
    let balanced = r#type == Type::LoadBalancer;
    let annotations = &metadata.annotations;
    let algorithm = annotations.algorithm().unwrap_or(None);
    let mut service = Service {
        created: metadata.creation_timestamp.0,
        families: Vec::new(),
        cluster_ips: cluster_ips(&spec)?,
        external_ips: spec.external_ips.iter().map(|address| address.0).collect(),
        load_balancer_ips: if balanced { load_balancer_ips(&object.part("status")?)? } else { Vec::new() },
        source_ranges: source_ranges(metadata, &spec, r#type)?,
        ports: ports(&spec, r#type)?,
        internal_policy: traffic_policy("spec.internalTrafficPolicy", &spec.internal_traffic_policy)?,
        external_policy,
        affinity_seconds: affinity_seconds(&spec)?,
        health_check_node_port: (spec.health_check_node_port.0)
            .filter(|_| balanced && external_policy == TrafficPolicy::Local),
        maglev: algorithm.map(|it| it == Algorithm::Maglev).or(annotations.maglev().unwrap_or(None)),
    };
    service.set_balancing(Balancing::new(algorithm, annotations.forwarding().unwrap_or(None)));
    service.families = families(&spec, &service)?;
    Ok(Some(service))
}

/// A mistake that does not stop the Service from being served.
pub(super) fn warning(metadata: &Metadata, service: &Service) -> Option<Fault> {
    let annotations = &metadata.annotations;
    let faults = [annotations.algorithm().err(), annotations.forwarding().err(), annotations.maglev().err()];
    nothing_to_serve(service).or(faults.into_iter().flatten().next())
}

/// With no API server, nothing allocates the addresses and ports that a manifest leaves out.
fn nothing_to_serve(service: &Service) -> Option<Fault> {
    let mut addresses =
        service.cluster_ips.iter().chain(&service.external_ips).chain(&service.load_balancer_ips);
    let reachable = addresses.any(|address| service.families.contains(&Family::of(*address)))
        || service.ports.iter().any(|port| port.node_port.is_some());
    let advice = "the Service has nothing to serve; give it a clusterIP, a nodePort or externalIPs";
    (!reachable).then(|| Fault::new("spec.clusterIP", advice))
}

fn traffic_policy(field: &str, text: &str) -> Result<TrafficPolicy, Fault> {
    choose(text, &[("Cluster", TrafficPolicy::Cluster), ("Local", TrafficPolicy::Local)])
        .map_err(|reason| Fault::new(field, reason))
}

fn cluster_ips(spec: &Spec) -> Result<Vec<IpAddr>, Fault> {
    let read = |field: &str, text: &str| match field::address(text) {
        // In the maps, that address stands for every address of the node.
        Ok(address) if address.is_unspecified() => Err(Fault::new(field, format!("may not be {address}"))),
        other => other.map_err(|reason| Fault::new(field, reason)),
    };
    let primary =
        (!spec.cluster_ip.is_empty()).then(|| read("spec.clusterIP", &spec.cluster_ip)).transpose()?;
    let all: Vec<_> =
        spec.cluster_ips.iter().map(|text| read("spec.clusterIPs", text)).collect::<Result<_, _>>()?;
    field::one_of_each_family(&all).map_err(|reason| Fault::new("spec.clusterIPs", reason))?;
    match (primary, all.first()) {
        (_, None) => Ok(primary.into_iter().collect()),
        (Some(primary), Some(first)) if primary != *first => {
            Err(Fault::new("spec.clusterIPs", format!("must start with the clusterIP, {primary}")))
        }
        _ => Ok(all),
    }
}

fn families(spec: &Spec, service: &Service) -> Result<Vec<Family>, Fault> {
    let fault = |reason: String| Fault::new("spec.ipFamilies", reason);
    let mut families = Vec::new();
    for name in &spec.ip_families {
        let family = choose(name, &[("IPv4", Family::V4), ("IPv6", Family::V6)]).map_err(fault)?;
        if families.contains(&family) {
            return Err(fault(format!("{name} is there twice")));
        }
        families.push(family);
    }
    for (position, address) in service.cluster_ips.iter().enumerate() {
        match families.get(position) {
            None => families.push(Family::of(*address)),
            Some(family) if *family == Family::of(*address) => {}
            Some(_) => return Err(fault(format!("does not match the cluster IP {address}"))),
        }
    }
    if families.is_empty() {
        families.push(Family::V4);
        let mut outside = service.external_ips.iter().chain(&service.load_balancer_ips);
        if spec.ip_family_policy.ends_with("DualStack") || outside.any(IpAddr::is_ipv6) {
            families.push(Family::V6);
        }
    }
    Ok(families)
}

fn load_balancer_ips(status: &Status) -> Result<Vec<IpAddr>, Fault> {
    let mut captured = Vec::new();
    for (index, ingress) in status.load_balancer.ingress.iter().enumerate() {
        let is_vip = choose(&ingress.ip_mode, &[("VIP", true), ("Proxy", false)])
            .map_err(|reason| Fault::new(format!("status.loadBalancer.ingress[{index}].ipMode"), reason))?;
        captured.extend(ingress.ip.0.filter(|address| is_vip && !address.is_unspecified()));
    }
    Ok(captured)
}

fn source_ranges(metadata: &Metadata, spec: &Spec, r#type: Type) -> Result<Vec<IpNet>, Fault> {
    let (field, ranges): (_, Vec<&str>) = match metadata.annotations.source_ranges.trim() {
        legacy if spec.load_balancer_source_ranges.is_empty() && !legacy.is_empty() => (
            "metadata.annotations[service.beta.kubernetes.io/load-balancer-source-ranges]",
            legacy.split(',').collect(),
        ),
        _ => (
            "spec.loadBalancerSourceRanges",
            spec.load_balancer_source_ranges.iter().map(String::as_str).collect(),
        ),
    };
    if !ranges.is_empty() && r#type != Type::LoadBalancer {
        return Err(Fault::new(field, "may be used only when the type is LoadBalancer"));
    }
    ranges
        .iter()
        .map(|range| field::network(range.trim()).map_err(|reason| Fault::new(field, reason)))
        .collect()
}

fn ports(spec: &Spec, r#type: Type) -> Result<Vec<ServicePort>, Fault> {
    if spec.ports.is_empty() {
        return Err(Fault::new("spec.ports", "at least one port is required"));
    }
    let (mut names, mut numbers, mut node_ports) = (HashSet::new(), HashSet::new(), HashSet::new());
    let mut ports = Vec::with_capacity(spec.ports.len());
    for (index, entry) in spec.ports.iter().enumerate() {
        let fault =
            |field: &str, reason: &str| Err(Fault::new(format!("spec.ports[{index}].{field}"), reason));
        let (protocol, port, node_port) = (entry.protocol.0, entry.port.0, entry.node_port.0);
        if entry.name.is_empty() && spec.ports.len() > 1 {
            return fault("name", "is required when there are several ports");
        }
        if !names.insert(&entry.name) {
            return fault("name", "another port has this name");
        }
        if !numbers.insert((protocol, port)) {
            return fault("port", "another port has this number and protocol");
        }
        if node_port.is_some() && r#type == Type::ClusterIp {
            return fault("nodePort", "may be used only when the type is NodePort or LoadBalancer");
        }
        if node_port.is_some() && !node_ports.insert((protocol, node_port)) {
            return fault("nodePort", "another port has this nodePort and protocol");
        }
        ports.push(ServicePort { name: entry.name.as_str().into(), protocol, port, node_port });
    }
    Ok(ports)
}

fn affinity_seconds(spec: &Spec) -> Result<Option<u32>, Fault> {
    let sticky = choose(&spec.session_affinity, &[("None", false), ("ClientIP", true)])
        .map_err(|reason| Fault::new("spec.sessionAffinity", reason))?;
    match spec.session_affinity_config.client_ip.timeout_seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS) {
        _ if !sticky => Ok(None),
        seconds @ 1..=LONGEST_AFFINITY_SECONDS => Ok(Some(seconds as u32)),
        seconds => Err(Fault::new(
            "spec.sessionAffinityConfig.clientIP.timeoutSeconds",
            format!("{seconds} is not from 1 to {LONGEST_AFFINITY_SECONDS}"),
        )),
    }
}
