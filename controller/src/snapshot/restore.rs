//! Reads the snapshot, and leaves out what may no longer be true.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use tidegate_core::model::{Event, Node};
use tidegate_core::text::printable;
use tidegate_datapath::host::{Network, Topology};

use super::{boot_id, now, settings};
use crate::config::Options;
use crate::snapshot::file::{self, LocalPod, Snapshot};

/// Also gives `options` the snapshot's settings. One that cannot be used is named and set aside.
pub fn read(options: &mut Options, max_age: Duration) -> Option<Snapshot> {
    let state_dir = &options.folders.state_dir;
    let check =
        |found: Snapshot| found.check(&options.proxy.node_name, now(), max_age.as_secs()).map(|()| found);
    match Snapshot::read(state_dir).transpose()?.and_then(check) {
        Ok(snapshot) => {
            options.proxy.node_name = snapshot.header.node.clone();
            settings::restore(options, snapshot.header.settings.clone());
            Some(snapshot)
        }
        Err(flaw) => {
            let place = match file::set_aside(state_dir) {
                Ok(aside) => format!("it is set aside as {}", aside.display()),
                Err(error) => format!("it cannot be set aside: {error}"),
            };
            tracing::warn!("{}", printable(&format!("{} {flaw}; {place}", file::path(state_dir).display())));
            None
        }
    }
}

/// After a reboot, a pod's address may belong to another pod. So an endpoint on this node stays only if it is the node
/// itself, or is provably the same pod and needs no policy, which a snapshot lacks. Returns how many were dropped.
pub fn drop_doubtful_endpoints(snapshot: &mut Snapshot, network: &Network, uplinks: &[String]) -> usize {
    let Snapshot { header, events } = snapshot;
    let node =
        events.iter().find_map(|event| if let Event::Node(node) = event { node.clone() } else { None });
    let Node { addresses, pod_ranges, .. } = node.unwrap_or_default();
    let present = Topology::default().next(network, uplinks, &addresses);

    let is_same_boot = !header.boot_id.is_empty() && header.boot_id == boot_id();
    let is_still_there = |pod: &LocalPod| {
        let veth = present.pod_addresses.get(&pod.address);
        is_same_boot
            && veth.is_some_and(|veth| veth.id == pod.index && present.devices[veth].name == pod.veth)
    };
    let same_pods = header.local_pods.iter().filter(|pod| !pod.guarded && is_still_there(pod));
    let certain: BTreeSet<IpAddr> =
        same_pods.map(|pod| pod.address).chain(addresses).chain(present.node_addresses.clone()).collect();
    // A slice need not say which node an endpoint is on.
    let of_pods: BTreeSet<IpAddr> = header
        .local_pods
        .iter()
        .map(|pod| pod.address)
        .chain(present.pod_addresses.keys().copied())
        .collect();
    let is_for_pods =
        |address| of_pods.contains(&address) || pod_ranges.iter().any(|range| range.contains(&address));

    let mut dropped = 0;
    for event in events {
        if let Event::EndpointSlice(_, Some(slice)) = event {
            let doubtful = slice.endpoints.extract_if(.., |endpoint| {
                (endpoint.node == header.node || is_for_pods(endpoint.address))
                    && !certain.contains(&endpoint.address)
            });
            dropped += doubtful.count();
        }
    }
    dropped
}
