//! Version 1 of the snapshot's lines. Every later release must read these, so they share no type with the
//! rest of the program. A new field with a default may be added; any other change needs a new version.

use std::net::IpAddr;
use std::num::NonZeroU16;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    /// Seconds since 1970.
    pub written_at: u64,
    pub node: String,
    pub host_name: String,
    pub boot_id: String,
    /// The sysctls that Services need and that were on.
    pub sysctls: Vec<String>,
    pub settings: Settings,
    pub local_pods: Vec<LocalPod>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub uplinks: Vec<String>,
    pub xdp: Xdp,
    /// The first and the last.
    pub source_ports: Option<[NonZeroU16; 2]>,
    pub cluster_cidrs: Vec<IpNet>,
    pub pod_detection: PodDetection,
    pub masquerade_all: bool,
    /// `None` is the primary address.
    pub node_port_ranges: Option<Vec<IpNet>>,
    pub primary_address: Option<IpAddr>,
    /// Each is `MAP=ENTRIES`, or `FLAG=ENTRIES` for a quota of Services. A reader skips those that it does not know.
    #[serde(default, skip_serializing_if = "is_default")]
    pub capacities: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub maglev: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Xdp {
    #[default]
    Auto,
    Native,
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PodDetection {
    #[default]
    ClusterCidr,
    NodeCidr,
    Interface,
}

/// An address behind a veth of this node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LocalPod {
    pub address: IpAddr,
    pub veth: String,
    pub index: u32,
    /// A policy applied to the connections to it.
    pub guarded: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Record {
    Node(Node),
    Service(Service),
    Slice(Slice),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub zone: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Service {
    pub namespace: String,
    pub name: String,
    pub created: i64,
    pub families: Vec<Family>,
    pub cluster_ips: Vec<IpAddr>,
    pub ports: Vec<Port>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub external_ips: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub load_balancer_ips: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub source_ranges: Vec<IpNet>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub internal_local: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub external_local: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub affinity_seconds: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub maglev: Option<bool>,
    /// As in the annotations. A reader skips a value that it does not know.
    #[serde(default, skip_serializing_if = "is_default")]
    pub algorithm: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub forwarding: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Family {
    IPv4,
    IPv6,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_port: Option<u16>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Slice {
    pub namespace: String,
    pub name: String,
    pub service: String,
    pub ports: Vec<Port>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    pub ip: IpAddr,
    /// It is on this node. Which other node it is on makes no difference.
    #[serde(default, skip_serializing_if = "is_default")]
    pub local: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub unready: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_serving: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub terminating: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub for_zones: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub for_nodes: Vec<String>,
}
