//! Random events, drawn from pools so small that names, addresses, labels and ports collide.

mod policy;
mod service;
mod tiers;

use std::net::IpAddr;

use fastrand::Rng;
use ipnet::IpNet;
use tidegate_core::Config;
use tidegate_core::model::*;

use crate::Cluster;

pub const NODE: &str = "here";

/// An IPv4 and an IPv6 address for each of a few pods.
pub const POD_ADDRESSES: [[&str; 2]; 5] = [
    ["10.0.0.1", "fd00::1"],
    ["10.0.0.2", "fd00::2"],
    ["10.0.1.0", "fd00:0:0:1::"],
    ["10.0.1.255", "fd00:0:0:1::ff"],
    ["10.1.0.1", "fd00:1::1"],
];
/// With the pods' addresses, they reach every region that `BLOCKS` can carve out.
pub const OTHER_ADDRESSES: [[&str; 2]; 5] = [
    ["10.0.0.3", "fd00::3"],
    ["10.0.1.7", "fd00:0:0:1::7"],
    ["10.0.2.0", "fd00:0:0:2::"],
    ["10.255.255.255", "fdff::1"],
    ["192.0.2.1", "2001:db8::1"],
];
pub const BLOCKS: [[&str; 2]; 8] = [
    ["0.0.0.0/0", "::/0"],
    ["10.0.0.0/8", "fd00::/8"],
    ["10.0.0.0/16", "fd00::/32"],
    ["10.0.0.0/24", "fd00::/64"],
    ["10.0.1.0/24", "fd00:0:0:1::/64"],
    ["10.0.0.1/32", "fd00::1/128"],
    ["10.0.1.0/32", "fd00:0:0:1::/128"],
    ["10.0.0.3/32", "fd00::3/128"],
];
const SERVICE_ADDRESSES: [[&str; 2]; 4] = [
    ["10.96.0.1", "fd96::1"],
    ["10.96.0.2", "fd96::2"],
    ["10.96.0.3", "fd96::3"],
    ["192.0.2.9", "2001:db8::9"],
];

pub const CONTAINER_PORTS: [u16; 3] = [80, 81, 8080];
const PORT_RANGES: [(u16, u16); 7] =
    [(80, 80), (81, 81), (80, 83), (79, 1024), (1000, 8080), (8080, 65535), (0, 65535)];
const PORT_NAMES: [&str; 2] = ["http", "dns"];
/// The first is the most likely.
const NAMESPACES: [&str; 5] = ["a", "a", "a", "b", "c"];
const KEYS: [&str; 2] = ["app", "tier"];
const VALUES: [&str; 2] = ["x", "y"];
const ZONES: [&str; 2] = ["east", "west"];

/// One in twenty is in audit mode.
pub fn empty_cluster(seed: u64) -> Cluster {
    Cluster { audit: seed % 20 == 19, ..Cluster::new(NODE) }
}

/// For the engine on that cluster's node.
pub fn config(cluster: &Cluster) -> Config {
    let cluster_cidrs = ["10.0.0.0/15", "fd00::/31"].map(|range| range.parse().unwrap()).into();
    Config { node_name: NODE.into(), cluster_cidrs, audit: cluster.audit, ..Config::default() }
}

/// Which objects a run is about.
#[derive(Clone, Copy, Debug)]
pub enum Topic {
    /// NetworkPolicy alone, all enforced.
    Policy,
    /// That, with cluster policies, nodes and audit mode.
    Tiers,
    Services,
    /// Services and tiers.
    Both,
}

pub struct Generator {
    rng: Rng,
    topic: Topic,
    /// What the events so far add up to, so that the next can be a small edit.
    cluster: Cluster,
}

impl Generator {
    pub fn new(seed: u64, topic: Topic) -> Self {
        Self { rng: Rng::with_seed(seed), topic, cluster: Cluster::new(NODE) }
    }

    /// The events of each sync: a whole cluster, then changes alone and in batches.
    pub fn batches(&mut self, syncs: usize) -> Vec<Vec<Event>> {
        let whole = if matches!(self.topic, Topic::Tiers) { 32 } else { 24 };
        let sizes: Vec<usize> =
            (0..syncs).map(|sync| if sync == 0 { whole } else { self.pick(&[1, 1, 2, 3, 6]) }).collect();
        sizes.into_iter().map(|size| (0..size).map(|_| self.event()).collect()).collect()
    }

    fn event(&mut self) -> Event {
        let topic = self.topic;
        let event = match topic {
            Topic::Policy => self.policy_event(),
            Topic::Tiers => self.tier_event(),
            Topic::Both if self.chance(55) => self.tier_event(),
            Topic::Services | Topic::Both => self.service_event(),
        };
        self.cluster.observe(event.clone());
        event
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    fn pick<T: Clone>(&mut self, pool: &[T]) -> T {
        pool[self.rng.usize(..pool.len())].clone()
    }

    fn text(&mut self, pool: &[&str]) -> Text {
        self.pick(pool).into()
    }

    fn maybe<T>(&mut self, percent: u8, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.chance(percent).then(|| make(self))
    }

    /// A list whose length is one of `lengths`.
    fn list<T>(&mut self, lengths: &[usize], mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.pick(lengths)).map(|_| make(self)).collect()
    }

    fn name(&mut self, namespaces: &[&str], names: &[&str]) -> Name {
        Name { namespace: self.text(namespaces), name: self.text(names) }
    }

    fn families(&mut self) -> Vec<Family> {
        self.pick(&[&[Family::V4][..], &[Family::V6], &Family::ALL, &Family::ALL]).to_vec()
    }

    fn address(&mut self, pool: &[[&str; 2]], family: Family) -> IpAddr {
        of_family(self.pick(pool), family)
    }

    fn any_address(&mut self, pool: &[[&str; 2]]) -> IpAddr {
        let family = self.pick(&Family::ALL);
        self.address(pool, family)
    }

    fn block(&mut self) -> IpNet {
        of_family(self.pick(&BLOCKS), self.pick(&Family::ALL))
    }

    fn protocol(&mut self) -> Protocol {
        self.pick(&[
            Protocol::Tcp,
            Protocol::Tcp,
            Protocol::Tcp,
            Protocol::Tcp,
            Protocol::Udp,
            Protocol::Sctp,
        ])
    }

    /// At most one for each name.
    fn named_ports(&mut self) -> Vec<NamedPort> {
        let port = |it: &mut Self, name: &str| NamedPort {
            name: name.into(),
            protocol: it.protocol(),
            port: it.pick(&CONTAINER_PORTS),
        };
        PORT_NAMES.iter().filter_map(|name| self.maybe(80, |it| port(it, name))).collect()
    }
}

pub fn of_family<T: std::str::FromStr>(pair: [&str; 2], family: Family) -> T {
    pair[usize::from(family == Family::V6)].parse().ok().expect("the pools are well formed")
}

/// Each range's bounds, and the ports just outside them.
pub fn telling_ports() -> Vec<u16> {
    PORT_RANGES
        .iter()
        .flat_map(|&(low, high)| [low.saturating_sub(1), low, high, high.saturating_add(1)])
        .collect()
}
