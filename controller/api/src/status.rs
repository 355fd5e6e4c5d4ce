//! The answer to `status`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tidegate_core::model::FlowControlClass;
use tidegate_core::model::Role;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    pub node: String,
    pub source: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_server: Option<ApiStatus>,
    /// Every resource has listed once.
    pub listed: bool,
    pub ready: bool,
    pub objects: BTreeMap<String, usize>,
    pub interfaces: Vec<InterfaceStatus>,
    pub maps: Vec<MapStatus>,
    pub problems: Vec<String>,
}

/// The whole answer to `status`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    #[serde(flatten)]
    pub status: Status,
    /// One for each uplink that takes packets in. An older agent sends none.
    #[serde(default)]
    pub paths: Vec<Path>,
    /// The local pods that a policy selects, and for which it is not in force.
    #[serde(default, rename = "unenforcedPods")]
    pub unenforced: BTreeSet<Unenforced>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ApiStatus {
    /// The one in use.
    pub address: String,
    pub staleness_seconds: f64,
    pub stale_resources: BTreeSet<String>,
    pub flow_control: BTreeSet<FlowControlClass>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InterfaceStatus {
    pub name: String,
    pub role: Role,
    pub hooks: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub without_xdp: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MapStatus {
    pub name: String,
    pub entries: usize,
    pub last_sync_written: usize,
    pub last_sync_deleted: usize,
}

/// A pod whose policy is not in force, or cannot be shown to be.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Unenforced {
    pub pod: String,
    pub reason: String,
}

/// The way from an uplink to a backend on another node.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Path {
    pub interface: String,
    /// The devices by which XDP sends on what arrives here.
    pub xdp_to: Vec<String>,
    /// Those for which it leaves the packet to tc.
    pub tc_to: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}
