//! Which of the node's addresses NodePorts and health check ports answer on.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use tidegate_common::{Address, Family};
use tidegate_core::model::Event;

use crate::config::proxy::{NodePortAddresses, ProxySettings};

pub struct NodePortFilter {
    follows_primary: bool,
    primary_override: Option<IpAddr>,
    primary: Vec<IpNet>,
    /// As in kube-proxy, a family with no range and no primary address is not restricted.
    ranges: Vec<IpNet>,
    present: BTreeSet<IpAddr>,
}

impl NodePortFilter {
    pub fn new(settings: &ProxySettings) -> Self {
        let (follows_primary, ranges) = match &settings.node_port_addresses {
            NodePortAddresses::Primary(ranges) => (true, ranges.clone()),
            NodePortAddresses::Within(ranges) => (false, ranges.clone()),
        };
        let primary_override = settings.primary_address.filter(|_| follows_primary);
        let primary = primary_override.into_iter().map(IpNet::from).collect();
        Self { follows_primary, primary_override, primary, ranges, present: BTreeSet::new() }
    }

    /// Whether NodePorts answer on 127.0.0.1. As in kube-proxy's iptables mode, the ranges must allow it.
    pub fn localhost(settings: &ProxySettings) -> Event {
        let (filter, address) = (Self::new(settings), Ipv4Addr::LOCALHOST.into());
        let is_named = filter.ranges.iter().any(|range| range.contains(&address));
        let is_allowed = is_named || !filter.follows_primary && filter.admits(address);
        Event::NodeAddress(address, settings.localhost_node_ports && is_allowed)
    }

    /// Takes an address that came or went, and returns whether NodePorts answer on it.
    pub fn set_present(&mut self, address: IpAddr, is_present: bool) -> bool {
        if is_present {
            self.present.insert(address);
        } else {
            self.present.remove(&address);
        }
        is_present && self.admits(address)
    }

    /// The primary address of a family is the first in the Node's status. If that changes, it returns the events that
    /// must be amended again.
    pub fn set_node_addresses(&mut self, listed: &[IpAddr]) -> Vec<Event> {
        if !self.follows_primary {
            return Vec::new();
        }
        let candidates = || self.primary_override.iter().chain(listed).copied();
        let primary = |family| candidates().find(|&address| Family::of(address) == family).map(IpNet::from);
        let ranges: Vec<_> = Family::ALL.into_iter().filter_map(primary).collect();
        if ranges == self.primary {
            return Vec::new();
        }
        self.primary = ranges;
        self.present.iter().map(|&address| Event::NodeAddress(address, true)).collect()
    }

    /// A family that is not restricted has its wildcard address here.
    pub fn listen_addresses(&self) -> BTreeSet<IpAddr> {
        let open = Family::ALL.into_iter().filter(|&family| self.is_open(family));
        let chosen = (self.present.iter().copied())
            .filter(|&address| !self.is_open(Family::of(address)) && self.admits(address));
        open.map(|family| Address::any(family).ip()).chain(chosen).collect()
    }

    fn admits(&self, address: IpAddr) -> bool {
        self.is_open(Family::of(address)) || self.allowed().any(|range| range.contains(&address))
    }

    fn allowed(&self) -> impl Iterator<Item = &IpNet> {
        self.primary.iter().chain(&self.ranges)
    }

    fn is_open(&self, family: Family) -> bool {
        let of_family = || self.allowed().filter(|range| Family::of(range.addr()) == family);
        of_family().next().is_none() || of_family().any(|range| range.prefix_len() == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn filter(node_port_addresses: NodePortAddresses) -> NodePortFilter {
        let mut settings = ProxySettings::default();
        settings.node_port_addresses = node_port_addresses;
        let mut filter = NodePortFilter::new(&settings);
        for address in ["10.0.0.1", "192.0.2.1"] {
            filter.set_present(ip(address), true);
        }
        filter
    }

    #[test]
    fn ranges_restrict_only_their_own_family() {
        let mut filter = filter(NodePortAddresses::Within(vec!["10.0.0.0/8".parse().unwrap()]));
        for (address, answers) in [("10.0.0.2", true), ("192.0.2.2", false), ("fd00::1", true)] {
            assert_eq!(filter.set_present(ip(address), true), answers);
        }
        assert!(!filter.set_present(ip("10.0.0.1"), false));
        assert_eq!(filter.listen_addresses(), [ip("10.0.0.2"), ip("::")].into());
    }

    #[test]
    fn primary_follows_the_nodes_status() {
        let mut filter = filter(NodePortAddresses::Primary(Vec::new()));
        let (first, second) = (ip("10.0.0.1"), ip("192.0.2.1"));
        for listed in [[first, second], [second, first]] {
            assert_eq!(
                filter.set_node_addresses(&listed),
                [first, second].map(|it| Event::NodeAddress(it, true))
            );
            assert_eq!(listed.map(|address| filter.set_present(address, true)), [true, false]);
            assert_eq!(filter.set_node_addresses(&listed), []);
            assert_eq!(filter.listen_addresses(), [listed[0], ip("::")].into());
        }
    }
}
