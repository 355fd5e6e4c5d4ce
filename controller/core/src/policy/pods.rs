//! Every pod of the cluster, and which of them holds each address.

use std::borrow::Borrow;
use std::cmp::{Ordering, Reverse};
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use tidegate_common::NetworkKey;

use crate::groups::Groups;
use crate::model::{Name, Pod, Text};
use crate::trie::{host_key, within};

/// A pod, as a claim to its addresses. The one that sorts first wins, so the order of events does not matter.
#[derive(Debug)]
pub(super) struct Claim {
    pub name: Name,
    pub pod: Pod,
}

/// Sorts the pods of one namespace by name.
#[derive(Clone, Debug)]
struct ByName(Arc<Claim>);

macro_rules! order_by {
    ($type:ty, |$it:ident| $key:expr) => {
        impl Ord for $type {
            fn cmp(&self, other: &Self) -> Ordering {
                let [one, other] = [self, other].map(|$it| $key);
                one.cmp(&other)
            }
        }

        impl PartialOrd for $type {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl PartialEq for $type {
            fn eq(&self, other: &Self) -> bool {
                self.cmp(other).is_eq()
            }
        }

        impl Eq for $type {}
    };
}

order_by!(Claim, |it| (it.pod.terminating, Reverse(it.pod.created), &it.name));
order_by!(ByName, |it| &it.0.name.name);

impl Borrow<Text> for ByName {
    fn borrow(&self) -> &Text {
        &self.0.name.name
    }
}

/// Each pod is stored once, and the collections hold pointers: there may be 150,000.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pods {
    by_namespace: BTreeMap<Text, BTreeSet<ByName>>,
    owners: BTreeMap<NetworkKey, Arc<Claim>>,
    /// The claims that have lost.
    rivals: Groups<NetworkKey, Arc<Claim>>,
    /// The pods on this node.
    scheduled: BTreeSet<Name>,
    count: usize,
}

pub(super) fn addresses(pod: &Pod) -> impl Iterator<Item = NetworkKey> {
    pod.addresses.iter().copied().map(host_key)
}

impl Pods {
    pub(crate) fn get(&self, name: &Name) -> Option<&Pod> {
        self.by_namespace.get(&name.namespace)?.get(&name.name).map(|found| &found.0.pod)
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn count_in(&self, namespace: &Text) -> usize {
        self.by_namespace.get(namespace).map_or(0, BTreeSet::len)
    }

    pub(super) fn set(&mut self, name: Name, pod: Option<Pod>) {
        self.remove(&name);
        let Some(mut pod) = pod else { return };
        let neighbours = self.by_namespace.entry(name.namespace.clone()).or_default();
        // The replicas of a workload sort together, and most have the same labels.
        let before = neighbours.range::<Text, _>(..&name.name).next_back();
        let after = neighbours.range::<Text, _>((Excluded(&name.name), Unbounded)).next();
        if let Some(twin) = before.into_iter().chain(after).find(|other| other.0.pod.labels == pod.labels) {
            pod.labels = twin.0.pod.labels.clone();
        }
        self.scheduled.extend(pod.uid.as_ref().map(|_| name.clone()));
        let claim = Arc::new(Claim { name, pod });
        neighbours.insert(ByName(claim.clone()));
        addresses(&claim.pod).for_each(|address| self.claim(address, claim.clone()));
        self.count += 1;
    }

    fn remove(&mut self, name: &Name) {
        let Some(neighbours) = self.by_namespace.get_mut(&name.namespace) else { return };
        let Some(ByName(old)) = neighbours.take(&name.name) else { return };
        if neighbours.is_empty() {
            self.by_namespace.remove(&name.namespace);
        }
        addresses(&old.pod).for_each(|address| self.withdraw(address, &old));
        self.scheduled.remove(name);
        self.count -= 1;
    }

    fn claim(&mut self, address: NetworkKey, claim: Arc<Claim>) {
        match self.owners.entry(address) {
            Entry::Vacant(free) => _ = free.insert(claim),
            Entry::Occupied(mut owner) => match claim.cmp(owner.get()) {
                Ordering::Less => self.rivals.insert(address, owner.insert(claim)),
                Ordering::Greater => self.rivals.insert(address, claim),
                Ordering::Equal => {}
            },
        }
    }

    fn withdraw(&mut self, address: NetworkKey, claim: &Arc<Claim>) {
        if self.owners.get(&address) != Some(claim) {
            self.rivals.remove(&address, claim);
        } else if let Some(heir) = self.rivals.get(&address).first().cloned() {
            self.rivals.remove(&address, &heir);
            self.owners.insert(address, heir);
        } else {
            self.owners.remove(&address);
        }
    }

    pub(crate) fn scheduled(&self) -> impl Iterator<Item = (&Name, &Pod)> {
        self.scheduled.iter().filter_map(|name| Some((name, self.get(name)?)))
    }

    /// Best first.
    pub(super) fn claims(&self, address: &NetworkKey) -> impl Iterator<Item = &Claim> + use<'_> {
        self.owners.get(address).into_iter().chain(self.rivals.get(address)).map(Arc::as_ref)
    }

    pub(crate) fn owner(&self, address: &NetworkKey) -> Option<&Name> {
        self.owners.get(address).map(|claim| &claim.name)
    }

    pub(super) fn addresses_within(&self, prefix: NetworkKey) -> impl Iterator<Item = NetworkKey> {
        within(&self.owners, prefix)
    }

    /// The namespaces that have a pod.
    pub(super) fn namespaces(&self) -> impl Iterator<Item = &Text> {
        self.by_namespace.keys()
    }

    pub(crate) fn named_in(&self, namespace: &Text) -> impl Iterator<Item = (&Text, &Pod)> + use<'_> {
        self.by_namespace.get(namespace).into_iter().flatten().map(|ByName(it)| (&it.name.name, &it.pod))
    }

    pub(super) fn in_namespace(&self, namespace: &Text) -> impl Iterator<Item = &Pod> + use<'_> {
        self.named_in(namespace).map(|(_, pod)| pod)
    }
}
