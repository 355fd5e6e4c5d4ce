//! Every pod of the cluster, and which of them holds each address.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use tidegate_common::NetworkKey;

use crate::groups::Groups;
use crate::model::{Name, Pod, Text, Timestamp};
use crate::trie::{host_key, within};

/// A pod's claim to an address. The one that sorts first wins, so the order of events does not matter.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Claim {
    terminating: bool,
    created: Reverse<Timestamp>,
    pub pod: Name,
}

impl Claim {
    fn of(name: &Name, pod: &Pod) -> Self {
        Self { terminating: pod.terminating, created: Reverse(pod.created), pod: name.clone() }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Pods {
    by_namespace: BTreeMap<Text, BTreeMap<Text, Box<Pod>>>,
    claims: Groups<NetworkKey, Claim>,
    /// The pods on this node.
    scheduled: BTreeSet<Name>,
    count: usize,
}

pub(super) fn addresses(pod: &Pod) -> impl Iterator<Item = NetworkKey> {
    pod.addresses.iter().copied().map(host_key)
}

impl Pods {
    pub(crate) fn get(&self, name: &Name) -> Option<&Pod> {
        self.by_namespace.get(&name.namespace)?.get(&name.name).map(Box::as_ref)
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn count_in(&self, namespace: &Text) -> usize {
        self.by_namespace.get(namespace).map_or(0, BTreeMap::len)
    }

    pub(super) fn set(&mut self, name: Name, pod: Option<Pod>) {
        let neighbours = self.by_namespace.entry(name.namespace.clone()).or_default();
        if let Some(old) = neighbours.remove(&name.name) {
            addresses(&old).for_each(|address| self.claims.remove(&address, &Claim::of(&name, &old)));
            self.scheduled.remove(&name);
            self.count -= 1;
        }
        if let Some(pod) = pod {
            addresses(&pod).for_each(|address| self.claims.insert(address, Claim::of(&name, &pod)));
            self.scheduled.extend(pod.uid.as_ref().map(|_| name.clone()));
            neighbours.insert(name.name, Box::new(pod));
            self.count += 1;
        }
        if neighbours.is_empty() {
            self.by_namespace.remove(&name.namespace);
        }
    }

    pub(crate) fn scheduled(&self) -> impl Iterator<Item = (&Name, &Pod)> {
        self.scheduled.iter().filter_map(|name| Some((name, self.get(name)?)))
    }

    /// Best first.
    pub(super) fn claims(&self, address: &NetworkKey) -> &[Claim] {
        self.claims.get(address)
    }

    pub(crate) fn owner(&self, address: &NetworkKey) -> Option<&Name> {
        self.claims(address).first().map(|claim| &claim.pod)
    }

    pub(super) fn addresses_within(&self, prefix: NetworkKey) -> impl Iterator<Item = NetworkKey> {
        within(self.claims.as_map(), prefix)
    }

    /// The namespaces that have a pod.
    pub(super) fn namespaces(&self) -> impl Iterator<Item = &Text> {
        self.by_namespace.keys()
    }

    pub(crate) fn named_in(&self, namespace: &Text) -> impl Iterator<Item = (&Text, &Pod)> + use<'_> {
        self.by_namespace.get(namespace).into_iter().flatten().map(|(name, pod)| (name, pod.as_ref()))
    }

    pub(super) fn in_namespace(&self, namespace: &Text) -> impl Iterator<Item = &Pod> + use<'_> {
        self.by_namespace.get(namespace).into_iter().flat_map(BTreeMap::values).map(Box::as_ref)
    }
}
