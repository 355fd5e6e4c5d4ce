//! The objects that policy depends on, and the addresses and veths that their changes touch.

mod excerpt;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use tidegate_common::{Address, Family, InterfaceIndex, NetworkKey};

use super::nodes::{Nodes, node_addresses};
use super::pods::{Claim, Pods, addresses};
use super::policies::{Policies, Spec, Stored};
use super::tenants::Tenants;
use crate::groups::Groups;
use crate::model::{Direction, Labels, Name, Namespace, PeerNode, Pod, PolicyKind, Text};
use crate::trie::host_key;

#[derive(Clone, Debug, Default)]
pub(crate) struct Index {
    pub pods: Pods,
    pub(super) nodes: Nodes,
    pub policies: Policies,
    pub tenants: Tenants,
    namespaces: BTreeMap<Text, Namespace>,
    routes: BTreeMap<NetworkKey, InterfaceIndex>,
    behind: Groups<InterfaceIndex, NetworkKey>,
    last_pods: BTreeMap<InterfaceIndex, (Name, Pod)>,
    /// Addresses and prefixes whose peer class must be computed again.
    pub(super) dirty_peers: BTreeSet<NetworkKey>,
    /// Veths whose pod and subject classes must be computed again.
    pub(super) dirty_veths: BTreeSet<InterfaceIndex>,
}

impl Index {
    pub(crate) fn set_pod(&mut self, name: Name, pod: Option<Pod>) {
        let old = self.pods.get(&name);
        if old == pod.as_ref() {
            return;
        }
        for address in old.into_iter().chain(&pod).flat_map(addresses) {
            self.dirty_peers.insert(address);
            // Another pod that wins or loses this address may be tied to its veth by its other address.
            let rivals = self.pods.claims(&address).map(|claim| &claim.pod);
            let veths =
                rivals.flat_map(addresses).chain([address]).filter_map(|other| self.routes.get(&other));
            self.dirty_veths.extend(veths);
        }
        self.pods.set(name, pod);
    }

    pub(crate) fn set_namespace(&mut self, name: Text, namespace: Option<Namespace>) {
        let old_labels = self.namespace_labels(&name).into_owned();
        match namespace {
            Some(namespace) => self.namespaces.insert(name.clone(), namespace),
            None => self.namespaces.remove(&name),
        };
        if *self.namespace_labels(&name) != old_labels {
            self.dirty_peers.extend(self.pods.in_namespace(&name).flat_map(addresses));
            self.invalidate_local_pods(|_, pod_name, _| pod_name.namespace == name);
        }
    }

    pub(crate) fn set_node(&mut self, name: Text, node: Option<PeerNode>) {
        let old = self.nodes.get(&name);
        if old != node.as_ref() {
            self.dirty_peers.extend(old.into_iter().chain(&node).flat_map(node_addresses));
            self.nodes.set(name, node);
        }
    }

    pub(super) fn set_policy(&mut self, kind: PolicyKind, name: Name, spec: Option<Spec>) {
        if self.policies.get(kind, &name).map(|old| &*old.spec) != spec.as_ref() {
            self.invalidate_selected(kind, &name);
            self.policies.set(kind, name.clone(), spec);
            self.invalidate_selected(kind, &name);
            self.tenants.note_edit(&name.namespace);
        }
    }

    pub(super) fn is_oversized(&self, policy: &Stored) -> bool {
        self.tenants.refuses(&policy.name)
    }

    fn invalidate_selected(&mut self, kind: PolicyKind, name: &Name) {
        self.invalidate_local_pods(|index, pod_name, pod| {
            (kind != PolicyKind::NetworkPolicy || pod_name.namespace == name.namespace)
                && index.policies.get(kind, name).is_some_and(|policy| {
                    policy.spec.selects(&index.namespace_labels(&pod_name.namespace), &pod.labels)
                })
        });
    }

    fn invalidate_local_pods(&mut self, is_touched: impl Fn(&Self, &Name, &Pod) -> bool) {
        let touched = self.local_pods().filter(|(_, name, pod)| is_touched(self, name, pod));
        let veths: Vec<_> = touched.map(|(interface, ..)| interface).collect();
        self.dirty_veths.extend(veths);
    }

    pub(crate) fn set_route(&mut self, address: IpAddr, interface: Option<InterfaceIndex>) {
        let address = host_key(address);
        if let Some(old) = self.routes.remove(&address) {
            self.behind.remove(&old, &address);
            self.dirty_veths.insert(old);
        }
        if let Some(interface) = interface {
            self.routes.insert(address, interface);
            self.behind.insert(interface, address);
            self.dirty_veths.insert(interface);
        }
    }

    pub(crate) fn set_last_pod(&mut self, interface: InterfaceIndex, pod: Option<(Name, Pod)>) {
        match pod {
            Some(pod) => self.last_pods.insert(interface, pod),
            None => self.last_pods.remove(&interface),
        };
        self.dirty_veths.insert(interface);
    }

    pub(crate) fn dirty_veths(&self) -> impl Iterator<Item = InterfaceIndex> {
        self.dirty_veths.iter().copied()
    }

    pub(crate) fn peer_nodes(&self) -> impl Iterator<Item = (&Text, &PeerNode)> {
        self.nodes.all()
    }

    pub(crate) fn namespace_count(&self) -> usize {
        self.namespaces.len()
    }

    pub(crate) fn local_pods(&self) -> impl Iterator<Item = (InterfaceIndex, &Name, &Pod)> {
        let mut interfaces = Vec::from_iter(self.behind.as_map().keys().chain(self.last_pods.keys()));
        interfaces.sort();
        interfaces.dedup();
        interfaces.into_iter().filter_map(|&veth| self.pod_on(veth).map(|(name, pod)| (veth, name, pod)))
    }

    pub(crate) fn veth_of(&self, name: &Name) -> Option<InterfaceIndex> {
        let mut veths = addresses(self.pods.get(name)?).filter_map(|address| self.routes.get(&address));
        veths.find(|&&veth| self.pod_on(veth).is_some_and(|(found, _)| found == name)).copied()
    }

    pub(super) fn namespace_labels(&self, name: &Text) -> Cow<'_, Labels> {
        match self.namespaces.get(name) {
            Some(namespace) => Cow::Borrowed(&namespace.labels),
            None => Cow::Owned([(Namespace::NAME_LABEL, name.clone())].into_iter().collect()),
        }
    }

    pub(crate) fn pod_on(&self, interface: InterfaceIndex) -> Option<(&Name, &Pod)> {
        self.claimant(interface).or_else(|| self.last_pods.get(&interface).map(|(name, pod)| (name, pod)))
    }

    /// The pod with the best claim to any address behind the veth. A pod may be able to put another pod's address
    /// there. So the veth's last pod is preferred, and a pod of this node is never replaced by one of another node.
    fn claimant(&self, interface: InterfaceIndex) -> Option<(&Name, &Pod)> {
        let last = self.last_pods.get(&interface);
        let is_last = |name: &Name| last.is_some_and(|(last, _)| last == name);
        let was_local = last.is_some_and(|(_, pod)| pod.uid.is_some());
        let claims = self.behind.get(&interface).iter().filter_map(|address| self.best_claim_here(address));
        let claim = (claims.filter(|claim| !was_local || claim.pod.uid.is_some() || is_last(&claim.name)))
            .min_by_key(|&claim| (claim.pod.uid.is_none(), !is_last(&claim.name), claim))?;
        Some((&claim.name, &claim.pod))
    }

    /// For an address behind a veth, a pod of this node beats a newer pod of another node.
    fn best_claim_here(&self, address: &NetworkKey) -> Option<&Claim> {
        self.pods.claims(address).min_by_key(|claim| claim.pod.uid.is_none())
    }

    /// The addresses that the pod may send from: its own, except any that another pod has won. A last pod keeps all of
    /// its own, because an entry with no address would allow any source.
    pub(super) fn source_addresses(&self, interface: InterfaceIndex) -> Option<[Address; 2]> {
        let claimant = self.claimant(interface);
        let (name, pod) = claimant.or_else(|| self.pod_on(interface))?;
        let is_kept = |address: &NetworkKey| {
            claimant.is_none() || self.best_claim_here(address).is_some_and(|claim| claim.name == *name)
        };
        Some(Family::ALL.map(|family| {
            addresses(pod)
                .find(|address| address.data.address.family() == family && is_kept(address))
                .map_or(Address::NONE, |address| address.data.address)
        }))
    }

    /// Whether an enforced policy selects the pod.
    pub(crate) fn is_selected(&self, name: &Name, pod: &Pod) -> bool {
        let is_enforced =
            |spec: &Spec| !spec.audited && Direction::ALL.iter().any(|&it| spec.rules(it).is_some());
        self.selecting(name, pod, is_enforced).next().is_some()
    }

    /// The policies that select the pod behind a veth, and apply to the direction.
    pub(super) fn policies_on(&self, interface: InterfaceIndex, direction: Direction) -> Vec<&Stored> {
        let Some((name, pod)) = self.pod_on(interface) else { return Vec::new() };
        self.selecting(name, pod, |spec| spec.rules(direction).is_some()).collect()
    }

    /// The policies that pass `filter` and select the pod.
    fn selecting(
        &self,
        name: &Name,
        pod: &Pod,
        filter: impl Fn(&Spec) -> bool,
    ) -> impl Iterator<Item = &Stored> {
        let namespace = self.namespace_labels(&name.namespace);
        let reaching = self.policies.reaching(&name.namespace);
        reaching.filter(move |it| filter(&it.spec) && it.spec.selects(&namespace, &pod.labels))
    }
}
