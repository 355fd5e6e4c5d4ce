//! Lists pods and Nodes, and keeps the few fields that say where things run.

use std::net::IpAddr;

use anyhow::Result;
use kube::api::ListParams;
use serde::Deserialize;
use serde_json::Value;

use super::User;
use crate::{Kind, parse_address};

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    /// Empty until it is scheduled.
    pub node: String,
    pub phase: String,
    pub has_address: bool,
    pub host_network: bool,
    pub containers: Vec<String>,
    /// In RFC 3339 and UTC, so it sorts by time.
    pub created: String,
    pub is_terminating: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
pub struct Node {
    pub name: String,
    pub is_linux: bool,
    pub addresses: Vec<IpAddr>,
}

impl User {
    /// `labels` is a selector as kubectl takes it. No `namespace` means all.
    pub async fn pods(&self, namespace: Option<&str>, labels: &str) -> Result<Vec<Pod>> {
        self.list(Kind::Pod, namespace, ListParams::default().labels(labels)).await
    }

    pub async fn nodes(&self) -> Result<Vec<Node>> {
        self.list(Kind::Node, None, ListParams::default()).await
    }
}

impl Pod {
    pub fn is_running(&self) -> bool {
        self.phase == "Running"
    }

    /// `NAMESPACE/NAME`, as the agents write it.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

impl From<Value> for Pod {
    fn from(pod: Value) -> Self {
        let (metadata, spec) = (&pod["metadata"], &pod["spec"]);
        Self {
            namespace: text(&metadata["namespace"]),
            name: text(&metadata["name"]),
            node: text(&spec["nodeName"]),
            phase: text(&pod["status"]["phase"]),
            has_address: !text(&pod["status"]["podIP"]).is_empty(),
            host_network: spec["hostNetwork"] == true,
            containers: each(&spec["containers"], "name").collect(),
            created: text(&metadata["creationTimestamp"]),
            is_terminating: metadata["deletionTimestamp"].is_string(),
        }
    }
}

impl From<Value> for Node {
    fn from(node: Value) -> Self {
        let addresses = each(&node["status"]["addresses"], "address");
        Self {
            name: text(&node["metadata"]["name"]),
            is_linux: node["metadata"]["labels"]["kubernetes.io/os"].as_str().is_none_or(|os| os == "linux"),
            addresses: addresses.filter_map(|address| parse_address(&address)).collect(),
        }
    }
}

pub(super) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn each(list: &Value, field: &str) -> impl Iterator<Item = String> {
    list.as_array().into_iter().flatten().map(move |item| text(&item[field]))
}
