//! Whether XDP or tc takes a connection from an uplink to a backend on another node, for `status` and `doctor`.

use std::collections::BTreeMap;

use tidegate_api::status::Path;
use tidegate_common::InterfaceIndex;
use tidegate_datapath::host::{Role, Sides, Topology};

/// How many devices the text names.
const EXAMPLES: usize = 4;

/// XDP sends a frame back out of the NIC that it came in by, or out of one of `xdp_targets`. A tunnel is taken to leave by
/// a primary uplink. `has_xdp` says which devices forward in XDP.
pub fn of(
    topology: &Topology,
    index: InterfaceIndex,
    has_xdp: impl Fn(InterfaceIndex) -> bool,
    xdp_targets: &BTreeMap<InterfaceIndex, u16>,
) -> Path {
    let (device, nic) = (&topology.devices[&index], topology.nic_of(index));
    let notes = device.stack_reason().into_iter().map(String::from).collect();
    let mut path = Path { interface: device.name.clone(), xdp_to: Vec::new(), tc_to: Vec::new(), notes };
    let reaches = |exit| {
        let exit = topology.nic_of(exit);
        has_xdp(nic) && (exit == nic && !topology.devices[&nic].is_bond() || xdp_targets.contains_key(&exit))
    };
    let underlays =
        Vec::from_iter(topology.devices.iter().filter(|&(&other, it)| it.is_primary && reaches(other)));
    for (&other, exit) in &topology.devices {
        if matches!(exit.role, Role::Uplink | Role::Tunnel) && exit.sides != Sides::Ingress {
            let is_in_xdp =
                reaches(other) || underlays.iter().any(|&(&by, _)| topology.is_known_tunnel(other, by));
            if is_in_xdp { &mut path.xdp_to } else { &mut path.tc_to }.push(exit.name.clone());
        }
    }
    path
}

/// What a reader would not expect from the device's hooks.
pub fn remarks(path: &Path) -> Vec<String> {
    let some = |names: &[String]| {
        let more = if names.len() > EXAMPLES { " and more" } else { "" };
        format!("{}{more}", names[..names.len().min(EXAMPLES)].join(", "))
    };
    let is_split = !path.xdp_to.is_empty() && !path.tc_to.is_empty();
    let split = is_split.then(|| {
        format!(
            "XDP forwards only what leaves by {}, and tc what leaves by {}",
            some(&path.xdp_to),
            some(&path.tc_to)
        )
    });
    split.into_iter().chain(path.notes.iter().cloned()).collect()
}
