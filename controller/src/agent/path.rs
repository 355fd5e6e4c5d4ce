//! The path that a connection takes from an uplink to a backend on another node.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tidegate_common::InterfaceIndex;

use tidegate_datapath::host::{Role, Sides, Topology};

/// How many devices the text names.
const EXAMPLES: usize = 4;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Path {
    pub interface: String,
    /// The devices by which XDP sends on what arrives here.
    pub xdp_to: Vec<String>,
    /// Those for which it leaves the packet to tc.
    pub tc_to: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Path {
    /// XDP sends a frame back out of the device that it came in by, or out of one of `xdp_targets`.
    pub fn of(
        topology: &Topology,
        index: InterfaceIndex,
        has_xdp: bool,
        xdp_targets: &BTreeSet<InterfaceIndex>,
    ) -> Self {
        let device = &topology.devices[&index];
        let notes = device.stack_reason().into_iter().map(String::from).collect();
        let mut path = Self { interface: device.name.clone(), xdp_to: Vec::new(), tc_to: Vec::new(), notes };
        for (other, exit) in &topology.devices {
            if matches!(exit.role, Role::Uplink | Role::Tunnel) && exit.sides != Sides::Ingress {
                let is_in_xdp = has_xdp && (*other == index || xdp_targets.contains(other));
                if is_in_xdp { &mut path.xdp_to } else { &mut path.tc_to }.push(exit.name.clone());
            }
        }
        path
    }

    /// What a reader would not expect from the device's hooks.
    pub fn remarks(&self) -> Vec<String> {
        let some = |names: &[String]| {
            let more = if names.len() > EXAMPLES { " and more" } else { "" };
            format!("{}{more}", names[..names.len().min(EXAMPLES)].join(", "))
        };
        let is_split = !self.xdp_to.is_empty() && !self.tc_to.is_empty();
        let split = is_split.then(|| {
            format!(
                "XDP forwards only what leaves by {}, and tc what leaves by {}",
                some(&self.xdp_to),
                some(&self.tc_to)
            )
        });
        split.into_iter().chain(self.notes.iter().cloned()).collect()
    }
}
