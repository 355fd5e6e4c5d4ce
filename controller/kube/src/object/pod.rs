//! Pod.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;
use tidegate_core::model::{NamedPort, Pod, Text};

use super::decode::{Fault, Unknown, decode};
use super::field::{self, Address, OptionalAddress, Port, PortProtocol};
use super::metadata::Metadata;
use super::scope::Scope;
use super::tree::Tree;

/// An internal label for a starting pod with an egress limit. No selector can name it, because of the space.
const SHAPED: &str = "egress bandwidth";

/// Whether the `bandwidth` plugin may have yet to limit the pod's egress.
pub fn awaits_shaping(pod: &Pod) -> bool {
    pod.addresses.is_empty() && pod.labels.get(SHAPED).is_some()
}

/// Where a pod runs. The model has no use for it, but `explain` is asked about pods that the model leaves out.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// Empty if the pod does not say.
    pub node: Text,
    pub node_addresses: Vec<IpAddr>,
    pub host_network: bool,
    pub finished: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: Vec<ContainerPort>,
    restart_policy: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerPort {
    #[serde(default)]
    name: String,
    #[serde(default)]
    protocol: PortProtocol,
    container_port: Port,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    #[serde(rename = "podIP")]
    pod_ip: OptionalAddress,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<Entry>,
    #[serde(rename = "hostIP")]
    host_ip: OptionalAddress,
    #[serde(rename = "hostIPs")]
    host_ips: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    ip: Address,
}

pub(super) fn convert(
    metadata: Metadata,
    object: Tree,
    scope: Scope,
) -> Result<(Option<Pod>, Placement), Fault> {
    let spec: Spec = object.part("spec")?;
    let status: Status = object.part("status")?;
    let addresses = merge(status.pod_ip, &status.pod_ips);
    field::one_of_each_family(&addresses).map_err(|reason| Fault::new("status.podIPs", reason))?;

    let placement = Placement {
        node: spec.node_name.as_str().into(),
        node_addresses: if spec.host_network && !addresses.is_empty() {
            addresses.clone()
        } else {
            merge(status.host_ip, &status.host_ips)
        },
        host_network: spec.host_network,
        finished: matches!(status.phase.as_str(), "Succeeded" | "Failed"),
    };
    let is_local = !spec.node_name.is_empty() && spec.node_name == scope.node_name;
    if placement.host_network || placement.finished || (addresses.is_empty() && !is_local && !scope.drafts) {
        return Ok((None, placement));
    }

    let sidecars = spec.init_containers.iter().filter(|container| container.restart_policy == "Always");
    let ports = (spec.containers.iter().chain(sidecars))
        .flat_map(|container| &container.ports)
        .filter(|port| !port.name.is_empty())
        .map(|port| NamedPort {
            name: Text::new(&port.name),
            protocol: port.protocol.0,
            port: port.container_port.0,
        });
    let owner = metadata.workload().map(|(kind, name)| (kind.to_owned(), name.to_owned()));
    // The runtime knows a static pod by kubelet's own uid, not by that of its mirror in the API.
    let uid = [metadata.annotations.mirror_of, metadata.uid].into_iter().find(|uid| !uid.is_empty());
    let mut labels = metadata.labels;
    if is_local && addresses.is_empty() && !scope.drafts && !metadata.annotations.egress_bandwidth.is_null() {
        labels.insert(SHAPED.into(), String::new());
    }
    let mut pod = Pod {
        uid: is_local.then(|| uid.unwrap_or_default().into()),
        created: metadata.creation_timestamp.0,
        terminating: metadata.deletion_timestamp.is_some(),
        labels: labels.into_iter().collect(),
        addresses,
        ports: ports.collect(),
    };
    pod.ports.shrink_to_fit();
    if let Some((kind, name)) = owner {
        pod.set_owner(&kind, &name);
    }
    Ok((Some(pod), placement))
}

/// A newer server may know a protocol that we do not. A pod that was left out for that would have no policy.
pub(super) fn without_bad_ports(object: Tree, scope: Scope) -> Option<Pod> {
    let mut object = object.json().ok()?.into_owned();
    for list in ["/spec/containers", "/spec/initContainers"] {
        for container in object.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(ports) = container.get_mut("ports").and_then(Value::as_array_mut) {
                ports.retain(|port| decode::<ContainerPort>("", port, Unknown::Ignore).is_ok());
            }
        }
    }
    let object = Tree::Json(&object);
    convert(object.part("metadata").ok()?, object, scope).ok()?.0
}

/// Where the two fields disagree, the API server uses the older, single one.
fn merge(single: OptionalAddress, list: &[Entry]) -> Vec<IpAddr> {
    match single.0 {
        Some(address) if list.first().is_none_or(|first| first.ip.0 != address) => vec![address],
        _ => list.iter().map(|entry| entry.ip.0).collect(),
    }
}
