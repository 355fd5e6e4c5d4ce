//! The objects that a sequence of events leaves behind.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use tidegate_common::{Interface, InterfaceIndex};
use tidegate_core::model::{
    ClusterPolicy, EndpointSlice, Event, Name, Namespace, NetworkPolicy, Node, PeerNode, Pod, PolicyKind,
    Service, Text,
};

/// A cluster as one node sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cluster {
    pub node_name: Text,
    /// Whether the node audits every policy.
    pub audit: bool,
    pub node: Option<Node>,
    pub services: BTreeMap<Name, Service>,
    pub slices: BTreeMap<Name, EndpointSlice>,
    pub pods: BTreeMap<Name, Pod>,
    pub namespaces: BTreeMap<Text, Namespace>,
    pub policies: BTreeMap<Name, NetworkPolicy>,
    pub cluster_policies: BTreeMap<(PolicyKind, Text), ClusterPolicy>,
    pub peer_nodes: BTreeMap<Text, PeerNode>,
    pub interfaces: BTreeMap<InterfaceIndex, Interface>,
    pub pod_addresses: BTreeMap<IpAddr, InterfaceIndex>,
    pub node_addresses: BTreeSet<IpAddr>,
}

impl Cluster {
    pub fn new(node_name: &str) -> Self {
        Self { node_name: node_name.into(), ..Self::default() }
    }

    pub fn observe(&mut self, event: Event) {
        match event {
            Event::Service(name, service) => set(&mut self.services, name, service),
            Event::EndpointSlice(name, slice) => set(&mut self.slices, name, slice),
            Event::Pod(name, pod) => set(&mut self.pods, name, pod),
            Event::Namespace(name, namespace) => set(&mut self.namespaces, name, namespace),
            Event::NetworkPolicy(name, policy) => set(&mut self.policies, name, policy),
            Event::ClusterPolicy(kind, name, policy) => set(&mut self.cluster_policies, (kind, name), policy),
            Event::PeerNode(name, node) => set(&mut self.peer_nodes, name, node),
            Event::Node(node) => self.node = node,
            Event::Interface(index, interface) => set(&mut self.interfaces, index, interface),
            Event::PodAddress(address, veth) => set(&mut self.pod_addresses, address, veth),
            Event::NodeAddress(address, true) => _ = self.node_addresses.insert(address),
            Event::NodeAddress(address, false) => _ = self.node_addresses.remove(&address),
        }
    }

    /// What a starting agent would list.
    pub fn listing(&self) -> Vec<Event> {
        self.events(true)
    }

    /// What deletes everything.
    pub fn deletions(&self) -> Vec<Event> {
        self.events(false)
    }

    fn events(&self, present: bool) -> Vec<Event> {
        fn each<K: Clone, V: Clone>(
            objects: &BTreeMap<K, V>,
            present: bool,
            event: fn(K, Option<V>) -> Event,
        ) -> impl Iterator<Item = Event> {
            objects.iter().map(move |(key, object)| event(key.clone(), present.then(|| object.clone())))
        }
        each(&self.services, present, Event::Service)
            .chain(each(&self.slices, present, Event::EndpointSlice))
            .chain(each(&self.pods, present, Event::Pod))
            .chain(each(&self.namespaces, present, Event::Namespace))
            .chain(each(&self.policies, present, Event::NetworkPolicy))
            .chain(each(&self.cluster_policies, present, |(kind, name), it| {
                Event::ClusterPolicy(kind, name, it)
            }))
            .chain(each(&self.peer_nodes, present, Event::PeerNode))
            .chain(each(&self.interfaces, present, Event::Interface))
            .chain(each(&self.pod_addresses, present, Event::PodAddress))
            .chain(self.node_addresses.iter().map(|address| Event::NodeAddress(*address, present)))
            .chain(self.node.iter().map(|node| Event::Node(present.then(|| node.clone()))))
            .collect()
    }

    /// The pod that holds an address.
    pub fn pod_at(&self, address: IpAddr) -> Option<(&Name, &Pod)> {
        winner(self.pods.iter().filter(|(_, pod)| pod.addresses.contains(&address)))
    }

    /// A pod is local if an address that it holds lies behind a veth of this node.
    pub fn pod_behind(&self, veth: InterfaceIndex) -> Option<(&Name, &Pod)> {
        let addresses = self.pod_addresses.iter().filter(|(_, behind)| **behind == veth);
        winner(addresses.filter_map(|(address, _)| self.pod_at(*address)))
    }
}

/// The spec is silent on pods that claim one address or one veth. It goes to a pod that is not terminating,
/// then to the newest, then to the first by name.
fn winner<'a>(claimants: impl Iterator<Item = (&'a Name, &'a Pod)>) -> Option<(&'a Name, &'a Pod)> {
    claimants.min_by_key(|(name, pod)| (pod.terminating, Reverse(pod.created), *name))
}

fn set<K: Ord, V>(objects: &mut BTreeMap<K, V>, key: K, object: Option<V>) {
    match object {
        Some(object) => objects.insert(key, object),
        None => objects.remove(&key),
    };
}
