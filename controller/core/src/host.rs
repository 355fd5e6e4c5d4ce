//! The maps that describe the node: its interfaces, its addresses and the pod ranges.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use tidegate_common::{Address, Interface, InterfaceIndex, NetworkKey, Present};

use crate::plan::{Step, Work};
use crate::trie::network_key;
use crate::{Config, Op, Owner, Plan, Tables};

/// Desired entries that are not written yet. `None` deletes the key.
type Pending<K, V> = BTreeMap<K, Option<V>>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Host {
    interfaces: Pending<InterfaceIndex, Interface>,
    addresses: Pending<Address, Present>,
    pod_ranges: Pending<NetworkKey, Present>,
}

impl Host {
    /// Installed entries are deleted, unless an event asks for them before the first plan.
    pub(crate) fn new(config: &Config, tables: &Tables) -> Self {
        let mut host = Self {
            interfaces: all_deleted(&tables.interfaces),
            addresses: all_deleted(&tables.node_addresses),
            pod_ranges: all_deleted(&tables.pod_ranges),
        };
        host.replace_pod_ranges(&[], &config.cluster_cidrs);
        host
    }

    pub(crate) fn replace_pod_ranges(&mut self, old: &[IpNet], new: &[IpNet]) {
        self.pod_ranges.extend(old.iter().map(|&range| (network_key(range), None)));
        self.pod_ranges.extend(new.iter().map(|&range| (network_key(range), Some(Present::default()))));
    }

    pub(crate) fn set_interface(&mut self, index: InterfaceIndex, interface: Option<Interface>) {
        self.interfaces.insert(index, interface);
    }

    pub(crate) fn set_address(&mut self, address: IpAddr, has_node_ports: bool) {
        self.addresses.insert(address.into(), has_node_ports.then(Present::default));
    }

    pub(crate) fn plan(&self, tables: &Tables, plan: &mut Plan) {
        let mut ops: Vec<_> = differences(&self.interfaces, &tables.interfaces, Op::Interface)
            .chain(differences(&self.addresses, &tables.node_addresses, Op::NodeAddress))
            .chain(differences(&self.pod_ranges, &tables.pod_ranges, Op::PodRange))
            .collect();
        // Puts come first, so that a new range is in place before the one it replaces is deleted.
        ops.sort_by_key(Op::is_delete);
        for op in ops {
            plan.push(Step::new(Owner::Node, Work::Host, [op]));
        }
    }

    pub(crate) fn settle(&mut self, unfinished: &BTreeSet<Work>) {
        if !unfinished.contains(&Work::Host) {
            *self = Self::default();
        }
    }
}

fn all_deleted<K: Copy + Ord, V>(installed: &BTreeMap<K, V>) -> Pending<K, V> {
    installed.keys().map(|&key| (key, None)).collect()
}

fn differences<K: Copy + Ord, V: Copy + Eq>(
    pending: &Pending<K, V>,
    installed: &BTreeMap<K, V>,
    op: fn(K, Option<V>) -> Op,
) -> impl Iterator<Item = Op> {
    let differing = pending.iter().filter(|(key, desired)| installed.get(key) != desired.as_ref());
    differing.map(move |(&key, &desired)| op(key, desired))
}
