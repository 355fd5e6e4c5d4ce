//! Where pods and nodes are, as far as this agent knows.

use tidegate_explain::Places;
use tidegate_kube::Placement;

use crate::agent::sync::Syncer;

pub(super) fn places(syncer: &Syncer) -> Places {
    let engine = syncer.index.engine();
    let here = Placement {
        node: engine.config().node_name.clone(),
        node_addresses: syncer.devices.topology().node_addresses.iter().copied().collect(),
        ..Placement::default()
    };
    let pods = engine.local_pods().map(|(_, name, _)| (name.clone(), here.clone()));
    let mut places = Places {
        pods: pods.collect(),
        is_live: true,
        dns: Some(syncer.resolvers.dns.clone()),
        ..Places::default()
    };
    places.nodes.add(&here.node, syncer.index.node_addresses());
    places.nodes.add(&here.node, &here.node_addresses);
    places.nodes.add_listed(engine.peer_nodes().map(|(name, node)| (name, &node.addresses[..])));
    places
}
