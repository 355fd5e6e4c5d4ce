//! The objects that policy depends on, and the addresses and veths that their changes touch.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use tidegate_common::{Address, Family, InterfaceIndex, NetworkKey};

use super::pods::{Pods, addresses};
use super::rule::{PolicySerial, selects};
use crate::groups::Groups;
use crate::model::{Direction, Labels, Name, Namespace, NetworkPolicy, Pod, Rule, Text};
use crate::trie::host_key;

#[derive(Clone, Debug, Default)]
pub struct Index {
    pub pods: Pods,
    namespaces: BTreeMap<Text, Namespace>,
    policies: BTreeMap<Name, (PolicySerial, NetworkPolicy)>,
    last_serial: PolicySerial,
    routes: BTreeMap<NetworkKey, InterfaceIndex>,
    behind: Groups<InterfaceIndex, NetworkKey>,
    /// Addresses and prefixes whose peer class must be worked out again.
    pub(super) stale_peers: BTreeSet<NetworkKey>,
    /// Veths whose pod and subject classes must be.
    pub(super) stale_interfaces: BTreeSet<InterfaceIndex>,
}

impl Index {
    pub fn set_pod(&mut self, name: Name, pod: Option<Pod>) {
        let old = self.pods.get(&name);
        if old == pod.as_ref() {
            return;
        }
        for address in old.into_iter().chain(&pod).flat_map(addresses) {
            self.stale_peers.insert(address);
            // A rival that wins or loses the address may have its veth by way of its other address.
            let rivals = self.pods.claims(&address).iter().filter_map(|claim| self.pods.get(&claim.pod));
            let veths =
                rivals.flat_map(addresses).chain([address]).filter_map(|other| self.routes.get(&other));
            self.stale_interfaces.extend(veths);
        }
        self.pods.set(name, pod);
    }

    pub fn set_namespace(&mut self, name: Text, namespace: Option<Namespace>) {
        let old_labels = self.namespace_labels(&name).into_owned();
        match namespace {
            Some(namespace) => self.namespaces.insert(name.clone(), namespace),
            None => self.namespaces.remove(&name),
        };
        if *self.namespace_labels(&name) != old_labels {
            self.stale_peers.extend(self.pods.in_namespace(&name).flat_map(addresses));
        }
    }

    pub fn set_policy(&mut self, name: Name, policy: Option<NetworkPolicy>) {
        let old = self.policies.get(&name);
        if old.map(|(_, old)| old) == policy.as_ref() {
            return;
        }
        let versions = || old.map(|(_, old)| old).into_iter().chain(&policy);
        let selected: Vec<_> = (self.local_pods())
            .filter(|(_, pod_name, _)| pod_name.namespace == name.namespace)
            .filter(|(_, _, pod)| versions().any(|version| selects(&version.pods, &pod.labels)))
            .map(|(interface, ..)| interface)
            .collect();
        self.stale_interfaces.extend(selected);

        let serial = old.map_or(self.last_serial + 1, |(serial, _)| *serial);
        self.last_serial = self.last_serial.max(serial);
        match policy {
            Some(policy) => self.policies.insert(name, (serial, policy)),
            None => self.policies.remove(&name),
        };
    }

    pub fn set_route(&mut self, address: IpAddr, interface: Option<InterfaceIndex>) {
        let address = host_key(address);
        if let Some(old) = self.routes.remove(&address) {
            self.behind.remove(&old, &address);
            self.stale_interfaces.insert(old);
        }
        if let Some(interface) = interface {
            self.routes.insert(address, interface);
            self.behind.insert(interface, address);
            self.stale_interfaces.insert(interface);
        }
    }

    pub fn namespace_count(&self) -> usize {
        self.namespaces.len()
    }

    pub fn policy_count(&self) -> usize {
        self.policies.len()
    }

    pub fn local_pods(&self) -> impl Iterator<Item = (InterfaceIndex, &Name, &Pod)> {
        let interfaces = self.behind.as_map().keys();
        interfaces.filter_map(|&interface| self.pod_on(interface).map(|(name, pod)| (interface, name, pod)))
    }

    pub fn isolating_policies(&self, interface: InterfaceIndex, direction: Direction) -> Vec<Name> {
        let Some((name, pod)) = self.pod_on(interface) else { return Vec::new() };
        self.policies_selecting(name, pod, direction).map(|(policy, ..)| policy.clone()).collect()
    }

    pub(super) fn namespace_labels(&self, name: &Text) -> Cow<'_, Labels> {
        match self.namespaces.get(name) {
            Some(namespace) => Cow::Borrowed(&namespace.labels),
            None => Cow::Owned([(Namespace::NAME_LABEL, name.clone())].into_iter().collect()),
        }
    }

    /// The pod with the best claim to any address behind the veth.
    pub(super) fn pod_on(&self, interface: InterfaceIndex) -> Option<(&Name, &Pod)> {
        let claim = self
            .behind
            .get(&interface)
            .iter()
            .filter_map(|address| self.pods.claims(address).first())
            .min()?;
        Some((&claim.pod, self.pods.get(&claim.pod)?))
    }

    /// A pod may not send from an address that it has lost to another.
    pub(super) fn source_address(&self, name: &Name, pod: &Pod, family: Family) -> Address {
        addresses(pod)
            .find(|address| address.data.address.family() == family && self.pods.owner(address) == Some(name))
            .map_or(Address::NONE, |address| address.data.address)
    }

    /// The policies that isolate the pod in a direction, each with its rules for that direction.
    pub(super) fn policies_selecting<'a>(
        &'a self,
        name: &'a Name,
        pod: &'a Pod,
        direction: Direction,
    ) -> impl Iterator<Item = (&'a Name, PolicySerial, &'a [Rule])> {
        let first = Name { namespace: name.namespace.clone(), name: Text::default() };
        let neighbours =
            self.policies.range(first..).take_while(|(policy, _)| policy.namespace == name.namespace);
        neighbours.filter_map(move |(policy_name, (serial, policy))| {
            let rules = match direction {
                Direction::Ingress => policy.ingress.as_deref()?,
                Direction::Egress => policy.egress.as_deref()?,
            };
            selects(&policy.pods, &pod.labels).then_some((policy_name, *serial, rules))
        })
    }
}
