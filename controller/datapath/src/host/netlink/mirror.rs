//! A copy of the kernel's devices and routes, and the parts of it that are dirty.
//!
//! A notification about a device says only which one to ask about. One about a route is applied as it is, since
//! every question about routes makes the kernel walk a whole table. What cannot be read stays as it was, and dirty.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::{io, mem};

use anyhow::{Context, Result};
use nix::libc::{
    AF_UNSPEC, EINVAL, ENODEV, NLM_F_REPLACE, RTM_DELADDR, RTM_DELLINK, RTM_DELQDISC, RTM_DELROUTE,
    RTM_DELRULE, RTM_DELTFILTER, RTM_NEWADDR, RTM_NEWLINK, RTM_NEWQDISC, RTM_NEWROUTE, RTM_NEWRULE,
    RTM_NEWTFILTER,
};
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use tidegate_common::InterfaceIndex;
use tidegate_common::upper::kind::VXLAN;

use super::link::{self, AddressHeader, Assigned, Holder, LinkHeader};
use super::listener::Notification;
use super::route::{self, Route};
use super::routes::Routes;
use super::upper;
use crate::host::call::split;
use crate::host::network::{Kind, Link, Network, Peer, Routing};
use crate::host::request::Connection;
use crate::host::tc::filter::{self, Filter, Side};
use crate::host::{ipsec, xdp_support};

const RTM_DELNEXTHOP: u16 = 105;

#[derive(Default)]
struct Dirty {
    /// Which devices there are.
    list: bool,
    /// The routing rules and IPsec's policies.
    rules: bool,
    all_routes: bool,
    routes_of: BTreeSet<InterfaceIndex>,
    links: BTreeSet<InterfaceIndex>,
    /// Indexes that another device may have taken.
    deleted: BTreeSet<InterfaceIndex>,
    /// Devices with a new name or MAC address. They wait one round, since the deletion that explains it may be on its way.
    altered: BTreeSet<InterfaceIndex>,
    /// The altered devices that have waited their round.
    waited: BTreeSet<InterfaceIndex>,
    namespaces: BTreeSet<i32>,
    /// Veths whose far ends' addresses are to be read.
    far_ends: BTreeSet<InterfaceIndex>,
}

#[derive(Default)]
pub(super) struct Mirror {
    network: Network,
    routes: Routes,
    rule_tables: BTreeSet<u32>,
    /// The tables that `routes` covers.
    tables: BTreeSet<u32>,
    last_serial: u64,
    reads_pods: bool,
    dirty: Dirty,
}

impl Mirror {
    /// It fails unless it has every device, since a missing one would count as deleted.
    pub(super) fn read(reads_pods: bool) -> Result<Self> {
        let dirty = Dirty { list: true, rules: true, ..Dirty::default() };
        let mut mirror = Self { dirty, reads_pods, ..Self::default() };
        mirror.read_node().context("cannot read interfaces, addresses and routes by netlink")?;
        mirror.refresh();
        Ok(mirror)
    }

    pub(super) fn network(&self) -> &Network {
        &self.network
    }

    /// Whether the next round is due at once.
    pub(super) fn is_unsettled(&self) -> bool {
        !self.dirty.altered.is_empty()
    }

    pub(super) fn invalidate_everything(&mut self) {
        self.network.overruns += 1;
        (self.dirty.list, self.dirty.rules, self.dirty.all_routes) = (true, true, true);
    }

    pub(super) fn invalidate_rules(&mut self) {
        self.dirty.rules = true;
    }

    /// The devices whose FDB it has.
    pub(super) fn vxlans(&self) -> impl Iterator<Item = InterfaceIndex> {
        self.network.links.iter().filter(|(_, link)| is_vxlan(link)).map(|(&index, _)| index)
    }

    /// Of one device, or of all.
    pub(super) fn invalidate_fdb(&mut self, only: Option<InterfaceIndex>) {
        let stale = match only {
            Some(index) => {
                Vec::from_iter(self.network.links.get(&index).is_some_and(is_vxlan).then_some(index))
            }
            None => self.vxlans().collect(),
        };
        self.dirty.links.extend(stale);
    }

    pub(super) fn invalidate_namespace(&mut self, id: i32) {
        self.dirty.namespaces.insert(id);
    }

    pub(super) fn invalidate_far_ends(&mut self) {
        let unrouted = self.network.links.values().filter(|link| link.routed.is_empty());
        self.dirty.namespaces.extend(unrouted.filter_map(Link::peer).map(|peer| peer.namespace));
    }

    /// For a notification from the node's own namespace.
    pub(super) fn hear(&mut self, &Notification { kind, flags, body, .. }: &Notification) {
        match kind {
            RTM_NEWLINK | RTM_DELLINK => match split(body) {
                Some((header, attributes)) => self.hear_of_link(header, attributes, kind == RTM_DELLINK),
                None => self.invalidate_everything(),
            },
            RTM_NEWADDR | RTM_DELADDR => match split::<AddressHeader>(body) {
                Some((header, _)) => {
                    self.dirty.links.insert(header.index);
                    // IPv4 drops the routes that depended on it, with no notification.
                    self.dirty.routes_of.extend((kind == RTM_DELADDR).then_some(header.index));
                }
                None => self.invalidate_everything(),
            },
            RTM_NEWROUTE | RTM_DELROUTE => match Route::read(body) {
                Some(route) if !self.tables.contains(&route.table) => {}
                Some(route) if kind == RTM_DELROUTE => self.remove_route(&route),
                Some(route) => self.add_route(&route, i32::from(flags) & NLM_F_REPLACE != 0),
                None => {}
            },
            // The routes that used it go with no notification.
            RTM_DELNEXTHOP => self.dirty.all_routes = true,
            RTM_NEWRULE | RTM_DELRULE => self.invalidate_rules(),
            // Their header has the index where a link's has.
            RTM_NEWQDISC | RTM_DELQDISC | RTM_NEWTFILTER | RTM_DELTFILTER => {
                let index = split::<LinkHeader>(body).map(|(header, _)| header.index);
                self.dirty.links.extend(index.filter(|index| self.network.links.contains_key(index)));
            }
            _ => {}
        }
    }

    fn hear_of_link(&mut self, header: LinkHeader, attributes: &[u8], is_deletion: bool) {
        let index = header.index;
        // When one end of a veth moves to another namespace, nothing is said of the end that stays.
        self.dirty.links.extend([index].into_iter().chain(link::twin(attributes)));
        // A bridge says in its own family that a port has left it.
        if i32::from(header.family) != AF_UNSPEC {
            return;
        }
        self.dirty.deleted.extend(is_deletion.then_some(index));
        if is_deletion || !header.is_up() {
            // IPv4 drops its routes with no notification, and keeps those with several next hops.
            let link = self.network.links.get(&index);
            let had_more =
                |it: &Link| it.has_default_route || it.is_up && it.has_routes && it.peer().is_none();
            self.dirty.routes_of.extend(link.is_some_and(had_more).then_some(index));
            self.routes.clear(index);
        }
    }

    fn add_route(&mut self, route: &Route, replaces: bool) {
        if replaces {
            self.dirty.all_routes |= route.is_default;
            if let Some(key) = route.host {
                self.routes.exits(key).into_iter().for_each(|exit| self.remove_host_route(key, exit));
            }
        }
        self.routes.add(route, &mut self.dirty.links);
    }

    /// A device goes on counting as one with routes, except where that alone decides about its hooks.
    fn remove_route(&mut self, route: &Route) {
        self.dirty.all_routes |= route.is_default || route.encapsulates;
        let is_bare_bridge =
            |link: &Link| matches!(link.kind, Kind::Bridge { .. }) && link.addresses.is_empty();
        for &exit in &route.exits {
            if let Some(key) = route.host.filter(|_| route.is_direct) {
                self.remove_host_route(key, exit);
            }
            self.dirty
                .routes_of
                .extend(self.network.links.get(&exit).is_some_and(is_bare_bridge).then_some(exit));
        }
    }

    fn remove_host_route(&mut self, key: route::HostKey, exit: InterfaceIndex) {
        self.dirty.links.extend(self.routes.remove(key, exit).then_some(exit));
    }

    /// Reads what is dirty.
    pub(super) fn refresh(&mut self) {
        self.dirty.waited = mem::take(&mut self.dirty.altered);
        self.dirty.links.extend(&self.dirty.waited);
        let failure = self.read_node().and(self.read_far_ends()).err();
        self.network.problem = failure.map(|error| {
            format!(
                "cannot read the node's network by netlink ({error:#}); what was last read stays in force"
            )
        });
    }

    fn read_node(&mut self) -> Result<()> {
        let connection = &Connection::open(NETLINK_ROUTE)?;
        // Each goes ahead whatever became of the others. A VRF brings a table, and routes make devices dirty.
        let outcomes = [
            self.read_list(connection).context("the list of interfaces"),
            self.read_links(connection),
            self.read_rules(connection).context("rules"),
            self.read_routes(connection).context("routes"),
            self.read_links(connection),
        ];
        self.network.routing.encapsulates = self.routes.encapsulates;
        outcomes.into_iter().collect()
    }

    fn read_list(&mut self, connection: &Connection) -> io::Result<()> {
        let namespaces = mem::take(&mut self.dirty.namespaces);
        let leads_there = |link: &Link| link.peer().is_some_and(|peer| namespaces.contains(&peer.namespace));
        let stale = self.network.links.iter().filter(|(_, link)| self.dirty.list || leads_there(link));
        self.dirty.links.extend(stale.map(|(&index, _)| index));
        if self.dirty.list {
            link::list(connection, &mut self.dirty.links)?;
            self.dirty.list = false;
        }
        Ok(())
    }

    fn read_links(&mut self, connection: &Connection) -> Result<()> {
        let mut outcome = Ok(());
        for index in mem::take(&mut self.dirty.links) {
            if let Err(error) = self.read_link(connection, index) {
                self.dirty.links.insert(index);
                outcome = Err(error).with_context(|| format!("interface {}", index.id));
            }
        }
        outcome
    }

    fn read_link(&mut self, connection: &Connection, index: InterfaceIndex) -> io::Result<()> {
        let read = |mut link| {
            self.add_details(connection, index, &mut link)?;
            io::Result::Ok((link, link::addresses(connection, Holder::Device(index))?))
        };
        let found = match link::query(connection, index)?.map(read).transpose() {
            Err(error) if error.raw_os_error() == Some(ENODEV) => None,
            found => found?,
        };
        let was_deleted = self.dirty.deleted.remove(&index);
        if let Some(((new, _), old)) = found.as_ref().zip(self.network.links.get(&index))
            && !(was_deleted || self.dirty.waited.contains(&index))
            && !new.identity().has_name_and_mac_of(&old.identity())
        {
            self.dirty.altered.insert(index);
            return Ok(());
        }
        let old = self.network.links.remove(&index).filter(|_| !was_deleted);
        let Some((mut link, addresses)) = found else {
            self.routes.clear(index);
            return Ok(());
        };
        link.addresses = addresses.iter().map(|it| it.address).collect();
        link.subnets = addresses.iter().filter_map(Assigned::subnet).collect();
        self.routes.describe(index, &mut link);

        // Which parked addresses count depends on the bridge's subnets.
        if old.as_ref().is_none_or(|old| old.subnets != link.subnets)
            && matches!(link.kind, Kind::Bridge { .. })
        {
            let ports = self.network.links.iter().filter(|(_, port)| port.controller == Some(index));
            self.dirty.far_ends.extend(ports.map(|(&port, _)| port));
        }
        self.dirty.far_ends.insert(index);
        link.serial = old.as_ref().map_or(self.last_serial + 1, |old| old.serial);
        self.last_serial = self.last_serial.max(link.serial);
        link.peer_addresses = old
            .filter(|old| old.identity() == link.identity())
            .map(|old| old.peer_addresses)
            .unwrap_or_default();
        self.network.links.insert(index, link);
        Ok(())
    }

    /// What takes a further question.
    fn add_details(&self, connection: &Connection, index: InterfaceIndex, link: &mut Link) -> io::Result<()> {
        if is_vxlan(link) {
            link.fdb = upper::fdb(connection, index)?.into();
        }
        link.hides_tags = link.kind != Kind::Physical || xdp_support::strips_tags(index).unwrap_or(true);
        if let Some(peer) = link.peer().filter(|_| self.reads_pods) {
            link.peer_mac = link::peer_mac(connection, peer)?;
            for side in [Side::Ingress, Side::Egress] {
                link.is_shaped |= filter::list(index, side)?.iter().any(Filter::is_foreign);
            }
        }
        Ok(())
    }

    fn read_rules(&mut self, connection: &Connection) -> io::Result<()> {
        if self.dirty.rules {
            let mut routing = Routing { ipsec: ipsec::read_policies()?, ..Routing::default() };
            self.rule_tables = route::read_rules(connection, &mut routing)?;
            (self.network.routing, self.dirty.rules) = (routing, false);
        }
        Ok(())
    }

    fn read_routes(&mut self, connection: &Connection) -> io::Result<()> {
        let of_vrf = |link: &Link| if let Kind::Vrf { table } = link.kind { Some(table) } else { None };
        let mut tables = self.rule_tables.clone();
        tables.extend(self.network.links.values().filter_map(of_vrf));
        if self.dirty.all_routes || tables != self.tables {
            let (mut routes, links) = (Routes::default(), &mut self.dirty.links);
            for &table in &tables {
                route::dump(connection, table, None, |route| routes.add(&route, links))?;
            }
            links.extend(self.network.links.keys());
            (self.routes, self.tables, self.dirty.all_routes) = (routes, tables, false);
            self.dirty.routes_of.clear();
        }
        while let Some(&index) = self.dirty.routes_of.first() {
            // A pod's veth that is down or gone has none.
            if self.network.links.get(&index).is_some_and(|link| link.is_up || link.peer().is_none()) {
                self.read_routes_of(connection, index)?;
            }
            self.dirty.routes_of.remove(&index);
        }
        Ok(())
    }

    fn read_routes_of(&mut self, connection: &Connection, index: InterfaceIndex) -> io::Result<()> {
        let mut found = Routes::default();
        for &table in &self.tables {
            route::dump(connection, table, Some(index), |route| found.add(&route, &mut self.dirty.links))?;
        }
        self.routes.take_from(&found, index);
        self.dirty.links.insert(index);
        Ok(())
    }

    fn read_far_ends(&mut self) -> Result<()> {
        let (connection, mut outcome) = (Connection::open(NETLINK_ROUTE)?, Ok(()));
        let mut namespaces = BTreeMap::new();
        for index in mem::take(&mut self.dirty.far_ends) {
            let Some(link) = self.network.links.get(&index) else { continue };
            let read = |id| link::addresses(&connection, Holder::Namespace(id));
            let own = match link.peer().filter(|_| link.routed.is_empty() && !link.has_default_route) {
                None => Vec::new(),
                Some(peer) => {
                    match namespaces.entry(peer.namespace).or_insert_with(|| read(peer.namespace)) {
                        Ok(found) => self.addresses_behind(link, peer, found),
                        // The namespace is on its way out.
                        Err(error) if error.raw_os_error() == Some(EINVAL) => continue,
                        Err(error) => {
                            outcome = Err(anyhow::anyhow!("the far end of {}: {error}", link.name));
                            self.dirty.far_ends.insert(index);
                            continue;
                        }
                    }
                }
            };
            self.network.links.entry(index).and_modify(|link| link.peer_addresses = own);
        }
        outcome
    }

    /// `found` are those of the peer's whole namespace.
    fn addresses_behind(&self, link: &Link, peer: Peer, found: &[Assigned]) -> Vec<IpAddr> {
        let own = Vec::from_iter(found.iter().filter(|it| it.device() == peer.index).map(|it| it.address));
        let Some((_, bridge)) = self.network.bridge_of(link).filter(|_| own.is_empty()) else { return own };
        // KubeVirt gives the veth to a VM, and parks the pod's address on a dummy device.
        let peers = self.network.links.values().filter_map(Link::peer);
        let far_ends = Vec::from_iter(peers.filter(|it| it.namespace == peer.namespace).map(|it| it.index));
        let parked = found.iter().filter(|it| !far_ends.contains(&it.device())).map(|it| it.address);
        parked.filter(|it| bridge.subnets.iter().any(|subnet| subnet.contains(it))).collect()
    }
}

fn is_vxlan(link: &Link) -> bool {
    link.upper.is_some_and(|upper| upper.kind == VXLAN)
}
