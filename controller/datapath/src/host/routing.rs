//! What the programs must know of the node's routing to give a packet what the stack would.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use tidegate_common::host_routing::RoutedPod;
use tidegate_common::routing::{Bridge, Covered, hazard};
use tidegate_common::{Family, Interface, InterfaceIndex};

use super::network::{Kind, Network, Routing};
use super::upper::UpperTables;
use super::{Device, Role, ipsec};

/// Beyond this many IPv6 addresses on a device, the rest are no source. Each pair makes an entry.
const MOST_IPV6_SOURCES: usize = 32;

/// The entries of the maps that tell the programs of routing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoutingTables {
    pub(crate) hazards: u32,
    pub(crate) encrypted: BTreeMap<IpNet, Covered>,
    pub(crate) source_addresses: BTreeMap<(InterfaceIndex, IpNet), IpAddr>,
    pub(crate) bridge_ports: BTreeMap<InterfaceIndex, Bridge>,
    pub(crate) first_veths: BTreeMap<InterfaceIndex, Bridge>,
    pub(crate) bridged_pods: BTreeMap<IpAddr, u32>,
    pub(crate) upper: UpperTables,
    pub(crate) routed_pods: BTreeMap<IpAddr, RoutedPod>,
    pub(crate) shaped: BTreeSet<InterfaceIndex>,
}

impl RoutingTables {
    pub fn has_fdbs(&self) -> bool {
        !self.upper.tunnel_ends.is_empty()
    }

    /// Lets the new connections of the pods behind these veths be host-routed, unless they are shaped, and no others.
    pub fn open_pods(&mut self, is_ready: impl Fn(InterfaceIndex) -> bool) {
        for pod in self.routed_pods.values_mut() {
            pod.is_open = (!self.shaped.contains(&pod.veth) && is_ready(pod.veth)).into();
        }
    }
}

impl Routing {
    /// Whether the programs may hand packets to the stack on `lo`.
    pub fn needs_stack(&self) -> bool {
        !self.by_fwmark.is_empty() || !self.ipsec.is_empty() || self.encapsulates
    }

    /// Whether the stack does something to packets that a hook's forwarding would skip.
    pub fn transforms_packets(&self) -> bool {
        !self.ipsec.is_empty() || self.encapsulates
    }

    pub fn problem(&self) -> Option<String> {
        ipsec::in_transport_mode(&self.ipsec).map(|range| {
            format!(
                "IPsec in transport mode covers {range}, and decrypts after Tidegate's hooks: Service connections \
                 between this node's own addresses and that range get no reply. Use tunnel mode"
            )
        })
    }

    /// Only netfilter knows the fwmark of such a packet.
    pub fn selects_by_fwmark(&self, family: Family) -> bool {
        self.by_fwmark.contains(&family)
    }

    pub(super) fn stack_reason(&self) -> Option<&'static str> {
        if !self.by_fwmark.is_empty() {
            Some("a routing rule selects by mark, so connections take the node's stack")
        } else if !self.ipsec.is_empty() {
            Some("connections that an IPsec policy covers take the node's stack")
        } else {
            None
        }
    }

    fn hazards(&self) -> u32 {
        let by_fwmark = self.by_fwmark.iter().map(|&family| hazard::fwmark(family));
        let others = [
            (!self.ipsec.is_empty(), hazard::IPSEC),
            (self.by_port, hazard::FILTER_READS_PORTS),
            (self.by_flow, hazard::ROUTES_READ_PORTS),
            (self.by_source, hazard::ROUTES_READ_SOURCES),
        ];
        let others = others.into_iter().filter_map(|(is_so, bit)| is_so.then_some(bit));
        by_fwmark.chain(others).fold(0, |all, one| all | one)
    }
}

pub(super) fn tables(
    network: &Network,
    devices: &BTreeMap<InterfaceIndex, Device>,
    node_addresses: &BTreeSet<IpAddr>,
    pod_addresses: &BTreeMap<IpAddr, InterfaceIndex>,
) -> RoutingTables {
    let is_ours = |range: IpNet| {
        let range = range.network()..=range.broadcast();
        node_addresses.range(range.clone()).next().is_some() || pod_addresses.range(range).next().is_some()
    };
    let ports = devices.iter().filter(|(_, device)| device.role != Role::Pod);
    let is_on_hooked_bridge = |veth| devices[veth].bridge.is_some_and(|bridge| devices.contains_key(&bridge));
    let bridge = |index| Some(Bridge::new(index, network.links[&index].mac?));
    let in_subnets = devices.iter().filter(|(_, device)| device.entry.flags & Interface::SUBNETS != 0);
    let sources = in_subnets.flat_map(|(&index, _)| {
        sources(&network.links[&index].subnets)
            .into_iter()
            .map(move |(range, source)| ((index, range), source))
    });
    let upper = UpperTables::of(network, devices);
    RoutingTables {
        hazards: network.routing.hazards() | upper.hazards(),
        upper,
        routed_pods: (pod_addresses.iter())
            .filter_map(|(&address, &veth)| Some((address, routed_pod(network, address, veth)?)))
            .collect(),
        shaped: pod_addresses
            .values()
            .copied()
            .filter(|veth| network.links.get(veth).is_some_and(|it| it.is_shaped))
            .collect(),
        encrypted: ipsec::destinations(&network.routing.ipsec, is_ours),
        source_addresses: sources.collect(),
        bridge_ports: ports.filter_map(|(&port, device)| Some((port, bridge(device.bridge?)?))).collect(),
        first_veths: first_veths(network, devices),
        bridged_pods: (pod_addresses.iter().filter(|(_, veth)| is_on_hooked_bridge(veth)))
            .map(|(&address, _)| (address, 0))
            .collect(),
    }
}

/// `None` unless the node routes the address there now, outside any VRF and with no VLAN of its bridge between. A pod
/// may give its own end any address.
fn routed_pod(network: &Network, address: IpAddr, veth: InterfaceIndex) -> Option<RoutedPod> {
    let link = network.links.get(&veth)?;
    let (index, gateway) = network.bridge_of(link).unwrap_or((veth, link));
    let is_on_bridge = index != veth
        && link.peer_addresses.contains(&address)
        && gateway.subnets.iter().any(|it| it.contains(&address));
    let is_plain = (is_on_bridge || link.routed.contains(&address))
        && gateway.controller.is_none()
        && gateway.kind != Kind::Bridge { filters_vlans: true };
    let mtu = link.mtu.min(gateway.mtu);
    Some(RoutedPod::new((veth, link.peer_mac?), (index, gateway.mac?), mtu)).filter(|_| is_plain)
}

/// For each veth outside the pod network, the one in it that leads to the same pod.
fn first_veths(
    network: &Network,
    devices: &BTreeMap<InterfaceIndex, Device>,
) -> BTreeMap<InterfaceIndex, Bridge> {
    let veths = |is_second: bool| {
        let is_wanted =
            move |device: &Device| (device.entry.flags & Interface::ONLY_BRIDGED != 0) == is_second;
        let chosen = devices.iter().filter(move |(_, device)| device.role == Role::Pod && is_wanted(device));
        chosen.filter_map(|(&index, device)| match network.links[&index].kind {
            Kind::Veth(Some(peer)) => Some((peer.namespace, Bridge::new(index, device.entry.mac))),
            _ => None,
        })
    };
    let first = BTreeMap::from_iter(veths(false).rev());
    veths(true).filter_map(|(namespace, second)| Some((second.interface, *first.get(&namespace)?))).collect()
}

/// By the longest match, these give the kernel's choice. In IPv4 that is the first address whose subnet has the
/// next hop. In IPv6 it is the address that shares the most bits with the destination, up to its prefix.
fn sources(subnets: &[IpNet]) -> BTreeMap<IpNet, IpAddr> {
    let mut table = BTreeMap::<IpNet, IpAddr>::new();
    for subnet in subnets.iter().filter(|subnet| subnet.addr().is_ipv4()) {
        let is_covered = |range: IpNet| table.contains_key(&range);
        if !std::iter::successors(Some(subnet.trunc()), IpNet::supernet).any(is_covered) {
            table.insert(subnet.trunc(), subnet.addr());
        }
    }
    let ipv6 = subnets.iter().filter_map(|subnet| if let IpNet::V6(it) = subnet { Some(it) } else { None });
    let ipv6 = Vec::from_iter(ipv6.take(MOST_IPV6_SOURCES));
    for (own, other) in ipv6.iter().flat_map(|own| ipv6.iter().map(move |other| (own, other))) {
        let shared = (own.addr().to_bits() ^ other.addr().to_bits()).leading_zeros() as u8;
        if shared < own.prefix_len() {
            let range = IpNet::new_assert(own.addr().into(), shared + 1).trunc();
            table.entry(range).or_insert(own.addr().into());
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_is_the_kernels_choice() {
        let subnets =
            "10.0.0.1/16 10.0.5.1/24 10.9.0.1/24 10.8.0.1/14 fd00:1::1/64 fd00:2::1/64 2001:db8::1/64";
        let table = sources(&Vec::from_iter(subnets.split(' ').map(|subnet| subnet.parse().unwrap())));
        let source = |to: &str| {
            let matching = table.iter().filter(|(range, _)| range.contains(&to.parse::<IpAddr>().unwrap()));
            matching.max_by_key(|(range, _)| range.prefix_len()).map(|(_, source)| source.to_string())
        };
        for (to, from) in [
            ("10.0.5.9", "10.0.0.1"),
            ("10.9.0.9", "10.9.0.1"),
            ("10.9.1.9", "10.8.0.1"),
            ("fd00:2::9", "fd00:2::1"),
            ("fd00:1:5::9", "fd00:1::1"),
            ("2600::9", "2001:db8::1"),
        ] {
            assert_eq!(source(to).as_deref(), Some(from), "{to}");
        }
        assert_eq!(source("192.0.2.1"), None);
    }
}
