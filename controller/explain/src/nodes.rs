//! The cluster's nodes, as places where a Service's connection comes in and is masqueraded.

use std::collections::BTreeMap;
use std::net::IpAddr;

use tidegate_core::model::{Family, Text};

#[derive(Clone, Default)]
pub struct Nodes {
    addresses: BTreeMap<Text, Vec<IpAddr>>,
    /// Whether they come from Node objects, and so are all that there are.
    pub(crate) are_listed: bool,
}

impl Nodes {
    /// Adds a node, or further addresses of one.
    pub fn add(&mut self, name: &Text, addresses: &[IpAddr]) {
        let known = self.addresses.entry(name.clone()).or_default();
        known.extend(Vec::from_iter(addresses.iter().filter(|it| !known.contains(it))));
    }

    /// Adds every Node object of the cluster.
    pub fn add_listed<'a>(&mut self, nodes: impl IntoIterator<Item = (&'a Text, &'a [IpAddr])>) {
        for (name, addresses) in nodes {
            self.add(name, addresses);
            self.are_listed = true;
        }
    }

    pub(crate) fn at(&self, address: IpAddr) -> Option<&Text> {
        self.addresses.iter().find(|(_, addresses)| addresses.contains(&address)).map(|(name, _)| name)
    }

    pub(crate) fn address(&self, name: &Text, family: Family) -> Option<IpAddr> {
        self.addresses.get(name)?.iter().copied().find(|address| Family::of(*address) == family)
    }

    /// `None` stands for the other nodes of a cluster of which one at most is known.
    pub(crate) fn all(&self) -> impl Iterator<Item = Option<&Text>> {
        let has_more = !self.are_listed && self.addresses.len() < 2;
        self.addresses.keys().map(Some).chain(has_more.then_some(None))
    }
}
