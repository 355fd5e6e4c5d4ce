//! What the routing tables say of each device. Of the routes themselves only the direct ones to one address are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use tidegate_common::InterfaceIndex;

use super::route::{HostKey, Route};
use crate::host::network::{Kind, Link};

const LEAST_KEY: HostKey = HostKey { address: IpAddr::V4(Ipv4Addr::UNSPECIFIED), table: 0, metric: 0 };

#[derive(Default)]
pub(super) struct Routes {
    pub encapsulates: bool,
    with_routes: BTreeSet<InterfaceIndex>,
    with_default: BTreeSet<InterfaceIndex>,
    sources: BTreeMap<InterfaceIndex, BTreeSet<Ipv4Addr>>,
    by_exit: BTreeSet<(InterfaceIndex, HostKey)>,
    by_key: BTreeSet<(HostKey, InterfaceIndex)>,
}

impl Routes {
    /// Adds to `changed` the devices of which it says something new.
    pub(super) fn add(&mut self, route: &Route, changed: &mut BTreeSet<InterfaceIndex>) {
        self.encapsulates |= route.encapsulates;
        for &exit in &route.exits {
            let mut is_new = route.leads_on && self.with_routes.insert(exit);
            is_new |= route.leads_on && route.is_default && self.with_default.insert(exit);
            is_new |= route.source.is_some_and(|source| self.sources.entry(exit).or_default().insert(source));
            if let Some(key) = route.host.filter(|_| route.is_direct) {
                self.by_key.insert((key, exit));
                is_new |= self.by_exit.insert((exit, key));
            }
            changed.extend(is_new.then_some(exit));
        }
    }

    /// The exits of the routes that a new one with this key replaces.
    pub(super) fn exits(&self, key: HostKey) -> Vec<InterfaceIndex> {
        let from_key = self.by_key.range((key, InterfaceIndex::NONE)..);
        from_key.take_while(|found| found.0 == key).map(|found| found.1).collect()
    }

    /// Returns whether there was such a route.
    pub(super) fn remove(&mut self, key: HostKey, exit: InterfaceIndex) -> bool {
        self.by_key.remove(&(key, exit));
        self.by_exit.remove(&(exit, key))
    }

    pub(super) fn clear(&mut self, exit: InterfaceIndex) {
        self.with_routes.remove(&exit);
        self.with_default.remove(&exit);
        self.sources.remove(&exit);
        for key in Vec::from_iter(self.keys(exit)) {
            self.remove(key, exit);
        }
    }

    /// Replaces what is known of one device.
    pub(super) fn take_from(&mut self, other: &Self, exit: InterfaceIndex) {
        self.clear(exit);
        self.with_routes.extend(other.with_routes.get(&exit));
        self.with_default.extend(other.with_default.get(&exit));
        self.sources.extend(other.sources.get(&exit).map(|sources| (exit, sources.clone())));
        self.by_exit.extend(other.keys(exit).map(|key| (exit, key)));
        self.by_key.extend(other.keys(exit).map(|key| (key, exit)));
    }

    pub(super) fn describe(&self, index: InterfaceIndex, link: &mut Link) {
        link.has_routes = self.with_routes.contains(&index);
        link.has_default_route = self.with_default.contains(&index);
        link.route_sources = self.sources.get(&index).cloned().unwrap_or_default();
        if matches!(link.kind, Kind::Veth(_)) {
            link.routed = self.keys(index).map(|key| key.address).collect();
        }
    }

    fn keys(&self, exit: InterfaceIndex) -> impl Iterator<Item = HostKey> {
        self.by_exit.range((exit, LEAST_KEY)..).take_while(move |found| found.0 == exit).map(|found| found.1)
    }
}
