//! Every node of the cluster, as a peer.

use std::collections::BTreeMap;

use tidegate_common::NetworkKey;

use crate::groups::Groups;
use crate::model::{Labels, PeerNode, Text};
use crate::trie::{host_key, within};

#[derive(Clone, Debug, Default)]
pub(super) struct Nodes {
    by_name: BTreeMap<Text, PeerNode>,
    by_address: Groups<NetworkKey, Text>,
}

pub(super) fn node_addresses(node: &PeerNode) -> impl Iterator<Item = NetworkKey> {
    node.addresses.iter().copied().map(host_key)
}

impl Nodes {
    pub(super) fn get(&self, name: &Text) -> Option<&PeerNode> {
        self.by_name.get(name)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&Text, &PeerNode)> {
        self.by_name.iter()
    }

    pub(super) fn set(&mut self, name: Text, node: Option<PeerNode>) {
        if let Some(old) = self.by_name.remove(&name) {
            node_addresses(&old).for_each(|address| self.by_address.remove(&address, &name));
        }
        if let Some(node) = node {
            node_addresses(&node).for_each(|address| self.by_address.insert(address, name.clone()));
            self.by_name.insert(name, node);
        }
    }

    /// The labels of each node that lists the address. Nodes behind a NAT can share one.
    pub(super) fn labels_at(&self, address: &NetworkKey) -> impl Iterator<Item = &Labels> {
        self.by_address.get(address).iter().map(|name| &self.by_name[name].labels)
    }

    pub(super) fn addresses_within(&self, prefix: NetworkKey) -> impl Iterator<Item = NetworkKey> {
        within(self.by_address.as_map(), prefix)
    }
}
