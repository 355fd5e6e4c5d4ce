//! What a Service does with a connection: which node takes it, among which backends, and whether with SNAT.
//! It follows `serve` in the kernel programs.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use tidegate_common::{Address, Frontend, FrontendKey};
use tidegate_core::model::{Family, Name, Text, TrafficPolicy};
use tidegate_core::{Engine, LocalDetection};

use crate::passage::{Gateway, Passage};
use crate::route::{Host, Places, Route};
use crate::stand_ins::unknown_node;

/// What the client is to the node that takes its connection.
#[derive(Clone, Copy, PartialEq)]
enum Client {
    Pod,
    Node,
    Other,
}

impl Places {
    /// If the route is to a Service, replaces its target with the backends.
    pub(crate) fn balance(&self, engine: &Engine, route: &mut Route) {
        let Some((key, frontend)) = self.frontend(engine, route) else { return };
        route.service = engine.service_of(&key).cloned();
        route.targets.clear();
        let (address, family) = (route.source.address, Family::of(route.destination));
        if !engine.tables().admits(&key, address) {
            return route.notes.push(format!("{address} is outside the Service's loadBalancerSourceRanges."));
        }

        let (origin, home) = self.origin(engine, &route.source);
        let asked_node = self.nodes.at(route.destination).filter(|_| key.address == Address::any(family));
        let is_relayed = asked_node.is_some() && asked_node != home.as_ref();
        let client = if is_relayed { Client::Other } else { origin };
        let chosen = Some(&engine.config().node_name).filter(|name| !self.is_live && !name.is_empty());
        let entry = asked_node.or(home.as_ref()).or(chosen);

        // Most CNIs give a pod its node's address on the way to another node.
        let in_pod_range =
            !(is_relayed && origin == Client::Pod) && self.is_in_pod_range(engine, &route.source);
        let is_outsider = client == Client::Other && !in_pod_range;
        let (scope, mut backends) = engine.backends_anywhere(&key, is_outsider);
        let is_local = scope == TrafficPolicy::Local;
        if entry == Some(&engine.config().node_name) && !is_local {
            let set = if is_outsider { frontend.external_set } else { frontend.internal_set };
            let hinted = BTreeSet::from_iter(engine.tables().backends(set));
            backends.retain(|(backend, _)| hinted.contains(backend));
        }
        let is_draft = |pod: &Name| self.stand_ins.contains(pod);
        let is_served = |(backend, node): &(SocketAddr, Text)| match node.is_empty() {
            true => engine.pod_at(backend.ip()).is_some_and(is_draft),
            false => entry.is_none_or(|entry| entry == node),
        };
        backends.retain(|backend| !is_local || is_served(backend));
        for (backend, node) in backends {
            let host = Host::at(engine, backend.ip());
            let mut target = self.target(&route.source, host, backend.port());
            target.node = target.node.or((!node.is_empty()).then_some(node));
            target.is_on_clients_node |= origin == Client::Node && home.is_some() && home == target.node;
            route.targets.push(target);
        }

        let gateways = |node: Option<&Text>| match node {
            Some(node) => vec![self.gateway(engine, Some(node), family)],
            None => self.nodes.all().map(|node| self.gateway(engine, node, family)).collect(),
        };
        let mut exits =
            if is_relayed && origin == Client::Pod { gateways(home.as_ref()) } else { Vec::new() };
        exits.retain(|exit| exit.node.as_ref() != asked_node && (home.is_some() || !exit.is_here));
        let mut entries = gateways(entry);
        let is_direct = frontend.flags & Frontend::DSR != 0 && origin == Client::Other && !in_pod_range;
        if is_direct {
            route.notes.push(
                "The Service has direct server return, so its backends see the client's address.".into(),
            );
        }
        let masquerades = !is_direct && masquerades(frontend.flags, client, in_pod_range);
        if entry.is_none() && origin == Client::Pod {
            entries.retain(|entry| !entry.is_here);
        }
        let has_any_entry = entry.is_none() && masquerades && !is_local;
        let has_any_exit = !exits.is_empty() && home.is_none();
        route.lacks_nodes = !self.nodes.are_listed && (has_any_entry || has_any_exit);
        route.passage = Passage { entries, is_local, masquerades, is_relayed, exits };
        route.note_passage(entry, origin == Client::Pod && home.is_none());
    }

    /// The frontend at this node, or else the NodePort of another.
    fn frontend(&self, engine: &Engine, route: &mut Route) -> Option<(FrontendKey, Frontend)> {
        let at = |address| engine.tables().frontend(address, route.port, route.protocol);
        if let Some(found) = at(route.destination) {
            return Some(found);
        }
        let node_port = at(Address::any(Family::of(route.destination)).ip())?;
        match self.nodes.at(route.destination) {
            Some(node) => (*node != engine.config().node_name).then_some(node_port),
            None => {
                route.lacks_nodes = !self.nodes.are_listed && engine.pod_at(route.destination).is_none();
                None
            }
        }
    }

    /// What the client is on its own node, and that node if it is known.
    fn origin(&self, engine: &Engine, client: &Host) -> (Client, Option<Text>) {
        match (&client.pod, self.nodes.at(client.address)) {
            (Some(pod), _) if engine.pod(pod).is_some() => (Client::Pod, self.node_of(pod)),
            (Some(pod), node) => (Client::Node, self.node_of(pod).or(node.cloned())),
            (None, Some(node)) => (Client::Node, Some(node.clone())),
            (None, None) => (Client::Other, None),
        }
    }

    /// Manifests need not give the pod range, and another node's own range is not known.
    fn is_in_pod_range(&self, engine: &Engine, client: &Host) -> bool {
        let config = engine.config();
        let is_pod = client.pod.as_ref().is_some_and(|pod| engine.pod(pod).is_some());
        config.cluster_cidrs.iter().any(|range| range.contains(&client.address))
            || is_pod && (!self.is_live || config.local_detection == LocalDetection::NodeCidr)
    }

    fn gateway(&self, engine: &Engine, node: Option<&Text>, family: Family) -> Gateway {
        let address: Option<IpAddr> = node.and_then(|node| self.nodes.address(node, family));
        Gateway {
            node: node.cloned(),
            address: address.unwrap_or_else(|| unknown_node(family)),
            is_made_up: address.is_none(),
            is_here: self.is_live && node == Some(&engine.config().node_name),
        }
    }
}

fn masquerades(flags: u32, client: Client, in_pod_range: bool) -> bool {
    let has = |flag| flags & flag != 0;
    let is_inside = in_pod_range || client == Client::Pod && has(Frontend::PODS_ARE_INSIDE);
    has(Frontend::MASQUERADE_ALL)
        || has(Frontend::MASQUERADE_OUTSIDE) && !is_inside
        || has(Frontend::MASQUERADE_NODE) && client == Client::Node
}

impl Route {
    fn note_passage(&mut self, entry: Option<&Text>, is_unplaced_pod: bool) {
        let Passage { is_local, masquerades, is_relayed, exits, .. } = &self.passage;
        let mut note = |text: &str| self.notes.push(text.into());
        match entry {
            Some(node) if *is_local => {
                note(&format!("The traffic policy is Local: only backends on {node} count."))
            }
            None if *is_local => {
                note("The traffic policy is Local: a node without a backend drops the connection.")
            }
            None if *masquerades => {
                note("Any node may take the connection, so every way in must be allowed.")
            }
            _ => {}
        }
        if *is_relayed && is_unplaced_pod {
            note("The client's node is not known. It is taken to be another than the NodePort's.");
        }
        if !exits.is_empty() {
            note(
                "This is another node's NodePort, so egress policy sees that node's address and port. Most CNIs \
                 masquerade a pod on its way there: a backend on that node must allow both the pod and its node.",
            );
        }
        if self.targets.is_empty() {
            note("The Service has no endpoint for this client.");
        }
    }
}
