//! Routes Service addresses to `lo`, where a hook translates them.
//!
//! The node's own connections are routed, and their next hop is resolved, before any hook sees them. These
//! routes cannot fail. A ClusterIP is ours on every port. A load balancer's or external address may be another
//! host's too, so only the Service's ports go to `lo`, by a rule and a table for each.

pub(super) mod message;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::{io, mem};

use message::{LOCAL_TABLE, PORT_TABLES, Route, Rule};
use nix::libc::{EEXIST, ENOENT, ESRCH};
use rtnetlink::packet_core::Parseable;
use rtnetlink::packet_route::route::RouteMessage;
use rtnetlink::packet_route::rule::RuleMessage;
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use tidegate_common::Family;
use tidegate_core::model::Service;

use super::request::{Connection, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Port {
    family: Family,
    protocol: u8,
    number: u16,
}

/// What is routed: one port of an address, or all of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    port: Option<Port>,
    address: IpAddr,
}

impl Target {
    pub fn all_of(service: &Service) -> impl Iterator<Item = Self> {
        let is_served = |address: &IpAddr| {
            service.families.contains(&Family::of(*address))
                && !(address.is_unspecified() || address.is_loopback() || address.is_multicast())
        };
        let whole = service.cluster_ips.iter().map(IpAddr::to_canonical).filter(is_served);
        let shared = service.load_balancer_ips.iter().chain(&service.external_ips);
        let ports = shared.map(IpAddr::to_canonical).filter(is_served).flat_map(|address| {
            let family = Family::of(address);
            let port =
                move |protocol, number| Self { port: Some(Port { family, protocol, number }), address };
            // No rule can name the last port.
            let named = service.ports.iter().filter(|it| it.port != u16::MAX);
            named.map(move |it| port(it.protocol as u8, it.port))
        });
        whole.map(|address| Self { port: None, address }).chain(ports)
    }
}

/// What the node's connections would have had from its other routes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// At most one of each family. A family with none gets no routes.
    pub sources: Vec<IpAddr>,
    pub mtu: u32,
}

impl Origin {
    fn via(&self, address: IpAddr) -> Option<(IpAddr, u32)> {
        let source = self.sources.iter().find(|source| source.is_ipv4() == address.is_ipv4())?;
        Some((*source, self.mtu))
    }
}

pub struct ServiceRoutes {
    connection: Connection,
    origin: Origin,
    /// With the number of Services that ask for each.
    desired: BTreeMap<Target, u32>,
    dirty: BTreeSet<Target>,
    tables: BTreeMap<Port, u32>,
    /// The ports that found no table.
    left_out: BTreeSet<Port>,
    /// What the kernel holds must be read before the next write.
    is_unknown: bool,
}

impl ServiceRoutes {
    pub fn new() -> io::Result<Self> {
        let (connection, (origin, desired, dirty, tables, left_out)) =
            (Connection::open(NETLINK_ROUTE)?, Default::default());
        Ok(Self { connection, origin, desired, dirty, tables, left_out, is_unknown: true })
    }

    pub fn add(&mut self, target: Target) {
        let count = self.desired.entry(target).or_default();
        *count += 1;
        if *count == 1 && !self.is_unknown {
            self.dirty.insert(target);
        }
    }

    pub fn remove(&mut self, target: Target) {
        match self.desired.get_mut(&target) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                self.desired.remove(&target);
                self.dirty.insert(target);
            }
        }
    }

    pub fn set_origin(&mut self, origin: Origin) {
        self.is_unknown |= mem::replace(&mut self.origin, origin) != self.origin;
    }

    /// Has the next write put back what something else has changed.
    pub fn doubt(&mut self) {
        self.is_unknown = true;
    }

    /// Names the ports whose connections from the node need a route and a neighbour of their own.
    pub fn shortfall(&self) -> Option<String> {
        let first = self.left_out.first()?;
        Some(format!(
            "load balancer and external addresses use more than {} ports: on {} others, such as {}, the node's own \
             connections need a live next hop for the address",
            PORT_TABLES.len(),
            self.left_out.len(),
            first.number
        ))
    }

    pub fn write(&mut self) -> io::Result<()> {
        let mut requests = if self.is_unknown { self.compare()? } else { Vec::new() };
        self.is_unknown = true;
        while !self.dirty.is_empty() {
            self.plan(&mut requests);
        }
        let is_as_desired = |error: &io::Error| matches!(error.raw_os_error(), Some(EEXIST | ENOENT | ESRCH));
        self.connection.change(&requests)?.into_iter().find(|it| !is_as_desired(it)).map_or(Ok(()), Err)?;
        self.is_unknown = false;
        Ok(())
    }

    /// Removes the routes of any agent.
    pub fn remove_all() -> io::Result<()> {
        let mut routes = Self::new()?;
        routes.write()?;
        routes.connection.change(&[message::delete_next_hop()]).map(drop)
    }

    /// Makes what the kernel lacks dirty, and returns the deletions of what it should not have.
    fn compare(&mut self) -> io::Result<Vec<Request>> {
        let (mut rules, mut deletions, mut right) = (Vec::new(), Vec::new(), BTreeSet::new());
        self.connection.dump(&Rule::dump(), |bytes| {
            rules.extend(RuleMessage::parse(bytes).ok().as_ref().and_then(Rule::read));
        })?;
        (self.tables, self.left_out) = Default::default();
        let mut ports = BTreeMap::from([(LOCAL_TABLE, None)]);
        for rule in rules {
            let is_free = !self.tables.contains_key(&rule.port) && !ports.contains_key(&rule.table);
            if is_free && self.targets_on(rule.port).next().is_some() {
                self.tables.insert(rule.port, rule.table);
                ports.insert(rule.table, Some(rule.port));
            } else {
                deletions.push(rule.delete());
            }
        }
        for family in Family::ALL {
            self.connection.dump(&Route::dump(family), |bytes| {
                let Some(route) = RouteMessage::parse(bytes).ok().as_ref().and_then(Route::read) else {
                    return;
                };
                let (address, via) = (route.address, self.origin.via(route.address));
                let target = ports.get(&route.table).map(|&port| Target { port, address });
                match target.filter(|target| self.desired.contains_key(target) && via.is_some()) {
                    None => deletions.push(Route { via: None, ..route }.request()),
                    Some(target) => right.extend((route.via == via).then_some(target)),
                }
            })?;
        }
        self.dirty = self.desired.keys().filter(|target| !right.contains(target)).copied().collect();
        Ok(deletions)
    }

    /// A table that falls free makes the targets of a port that had none dirty.
    fn plan(&mut self, requests: &mut Vec<Request>) {
        let dirty = mem::take(&mut self.dirty);
        if dirty.iter().any(|target| target.address.is_ipv6() && self.origin.via(target.address).is_some()) {
            requests.push(message::add_next_hop());
        }
        for target @ &Target { port, address } in &dirty {
            let Some(via) = self.origin.via(address) else { continue };
            let is_desired = self.desired.contains_key(target);
            let table = match port {
                None => Some(LOCAL_TABLE),
                Some(port) if is_desired => self.table_for(port, requests),
                Some(port) => self.tables.get(&port).copied(),
            };
            requests.extend(
                table.map(|table| Route { table, address, via: is_desired.then_some(via) }.request()),
            );
        }
        for port in dirty.iter().filter_map(|target| target.port) {
            if self.targets_on(port).next().is_none() {
                self.left_out.remove(&port);
                if let Some(table) = self.tables.remove(&port) {
                    requests.push(Rule { port, table }.delete());
                    let waiting = self.left_out.pop_first().map(|next| Vec::from_iter(self.targets_on(next)));
                    self.dirty.extend(waiting.into_iter().flatten());
                }
            }
        }
    }

    fn table_for(&mut self, port: Port, requests: &mut Vec<Request>) -> Option<u32> {
        if self.tables.len() == PORT_TABLES.len() && !self.tables.contains_key(&port) {
            self.left_out.insert(port);
        } else if !self.tables.contains_key(&port) {
            let table = PORT_TABLES.clone().find(|table| self.tables.values().all(|taken| taken != table))?;
            requests.push(Rule { port, table }.add());
            self.tables.insert(port, table);
        }
        self.tables.get(&port).copied()
    }

    fn targets_on(&self, port: Port) -> impl Iterator<Item = Target> {
        let first = Target { port: Some(port), address: Ipv4Addr::UNSPECIFIED.into() };
        self.desired.range(first..).map(|(target, _)| *target).take_while(move |it| it.port == first.port)
    }
}
