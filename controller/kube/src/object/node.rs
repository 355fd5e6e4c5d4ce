//! Node.

use serde::Deserialize;
use tidegate_core::model::{Node, PeerNode, Text};

use super::decode::Fault;
use super::field::{self, Network, parse_address};
use super::metadata::Metadata;
use super::tree::Tree;

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDR")]
    pod_range: String,
    #[serde(rename = "podCIDRs")]
    pod_ranges: Vec<Network>,
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Taint {
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<NodeAddress>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeAddress {
    r#type: String,
    address: String,
}

pub(super) fn convert_peer(metadata: Metadata, object: Tree) -> Result<PeerNode, Fault> {
    let status: Status = object.part("status")?;
    Ok(PeerNode {
        labels: metadata.labels.into_iter().collect(),
        addresses: status.addresses.iter().filter_map(|entry| parse_address(&entry.address)).collect(),
    })
}

pub(super) fn convert(metadata: &Metadata, object: Tree) -> Result<Node, Fault> {
    let spec: Spec = object.part("spec")?;
    let status: Status = object.part("status")?;
    let mut pod_ranges: Vec<_> = spec.pod_ranges.iter().map(|range| range.0).collect();
    if !spec.pod_range.is_empty() {
        let single = field::network(&spec.pod_range).map_err(|reason| Fault::new("spec.podCIDR", reason))?;
        if pod_ranges.first() != Some(&single) {
            pod_ranges = vec![single];
        }
    }
    // The server does not check these addresses, so a bad one is no reason to refuse the Node.
    let of_type = |wanted| status.addresses.iter().filter(move |entry| entry.r#type == wanted);
    let addresses = of_type("InternalIP").chain(of_type("ExternalIP"));
    Ok(Node {
        zone: metadata.labels.get(ZONE_LABEL).filter(|zone| !zone.is_empty()).map(Text::new),
        addresses: addresses.filter_map(|entry| parse_address(&entry.address)).collect(),
        pod_ranges,
        leaving: metadata.deletion_timestamp.is_some()
            || spec.taints.iter().any(|taint| taint.key == AUTOSCALER_TAINT),
    })
}
