//! Tells uplinks from pods' veths, and finds which address lies behind which veth.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use tidegate_common::{Address, Family, Interface, InterfaceIndex};
use tidegate_core::model::Event;

use super::network::{Kind, Link, Network};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Uplink,
    Tunnel,
    Pod,
    Loopback,
}

/// An interface that gets hooks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub name: String,
    pub role: Role,
    pub is_physical: bool,
    pub is_veth: bool,
    pub carries_vlans: bool,
    entry: Interface,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    pub devices: BTreeMap<InterfaceIndex, Device>,
    pub pod_addresses: BTreeMap<IpAddr, InterfaceIndex>,
    /// The devices that XDP may redirect to. Only attaching shows which they are.
    pub xdp_targets: BTreeSet<InterfaceIndex>,
    pub problems: Vec<String>,
    pub node_addresses: BTreeSet<IpAddr>,
    primary: Option<Interface>,
}

impl Topology {
    /// While its link exists, an uplink stays one and a pod keeps its address. A route that is gone for a
    /// moment must not lift a policy.
    pub fn next(&self, network: &Network, named_uplinks: &[String], status_addresses: &[IpAddr]) -> Self {
        let mut next = Self {
            node_addresses: network.values().flat_map(|link| link.addresses.clone()).collect(),
            ..Self::default()
        };
        let carrier = |link: &Link| if let Kind::Vlan(carrier) = link.kind { Some(carrier) } else { None };
        let vlan_carriers: BTreeSet<InterfaceIndex> = network.values().filter_map(carrier).collect();
        for (&index, link) in network {
            let was_uplink = self.devices.get(&index).is_some_and(|device| device.role == Role::Uplink);
            let leads_out = was_uplink || leads_out(link, status_addresses);
            let is_named = named_uplinks.contains(&link.name);
            let role = match link.kind {
                _ if index == InterfaceIndex::LOOPBACK => Role::Loopback,
                _ if is_named || (leads_out && named_uplinks.is_empty()) => Role::Uplink,
                Kind::Tunnel => Role::Tunnel,
                Kind::Veth(Some(_)) if !leads_out => Role::Pod,
                _ => continue,
            };
            if link.kind == Kind::Foreign {
                next.problems.push(format!(
                    "{} is neither Ethernet nor an IP tunnel, so it serves no Services",
                    link.name
                ));
                continue;
            }
            let flags = match role {
                Role::Pod | Role::Loopback => 0,
                _ if link.mac.is_none() => Interface::UPLINK | Interface::NO_ETHERNET,
                _ => Interface::UPLINK,
            };
            // A bridge's ports have no addresses: packets leave by the bridge.
            let holder = link.controller.and_then(|bridge| network.get(&bridge)).unwrap_or(link);
            let device = Device {
                name: link.name.clone(),
                role,
                is_physical: link.kind == Kind::Physical,
                is_veth: matches!(link.kind, Kind::Veth(_)),
                carries_vlans: vlan_carriers.contains(&index),
                entry: Interface {
                    mac: link.mac.unwrap_or_default(),
                    flags,
                    ..sources(holder.addresses.iter(), status_addresses)
                },
            };
            next.devices.insert(index, device);
        }

        let with_role = |role| {
            next.devices.iter().filter(move |(_, device)| device.role == role).map(|(index, _)| *index)
        };
        let on_uplinks = with_role(Role::Uplink).flat_map(|index| &network[&index].addresses);
        let primary = sources(on_uplinks.chain(&next.node_addresses), status_addresses);
        let pods: BTreeSet<InterfaceIndex> = with_role(Role::Pod).collect();
        let has_uplink = with_role(Role::Uplink).next().is_some();

        next.primary = Some(primary);
        next.pod_addresses = self.pod_addresses_in(network, &pods);
        let absent = named_uplinks.iter().filter(|name| network.values().all(|link| link.name != **name));
        next.problems.extend(absent.map(|name| format!("--uplink {name}: there is no such interface")));
        if !has_uplink && named_uplinks.is_empty() {
            next.problems.push(
                "no interface has a default route or the Node's address: name one with --uplink".into(),
            );
        }
        next
    }

    /// The node's routes have the last word. A pod can add any address to its own end of the veth, so
    /// there the first to have an address keeps it.
    fn pod_addresses_in(
        &self,
        network: &Network,
        pods: &BTreeSet<InterfaceIndex>,
    ) -> BTreeMap<IpAddr, InterfaceIndex> {
        let claims = |of: fn(&Link) -> &Vec<IpAddr>| {
            pods.iter()
                .flat_map(move |&index| of(&network[&index]).iter().map(move |&address| (address, index)))
        };
        let mut addresses = BTreeMap::new();
        addresses.extend(claims(|link| &link.peer_addresses).rev());
        addresses.extend(self.pod_addresses.iter().filter(|(_, index)| pods.contains(index)));
        addresses.extend(claims(|link| &link.routed));
        addresses
    }

    /// What takes the engine from `old` to this.
    pub fn events_since(&self, old: &Self) -> Vec<Event> {
        let mut events = Vec::new();
        events.extend(
            changes(&old.interfaces(), &self.interfaces())
                .map(|(index, entry)| Event::Interface(index, entry)),
        );
        events.extend(
            changes(&old.pod_addresses, &self.pod_addresses)
                .map(|(address, index)| Event::PodAddress(address, index)),
        );
        let moved = old.node_addresses.symmetric_difference(&self.node_addresses);
        events.extend(
            moved.map(|&address| Event::NodeAddress(address, self.node_addresses.contains(&address))),
        );
        events
    }

    pub fn has_family(&self, family: Family) -> bool {
        self.node_addresses.iter().any(|&address| Family::of(address) == family)
    }

    fn interfaces(&self) -> BTreeMap<InterfaceIndex, Interface> {
        let has_address = |entry: &Interface| entry.ipv4 != Address::NONE || entry.ipv6 != Address::NONE;
        let needed =
            self.devices.iter().filter(|(_, device)| device.entry.flags != 0 || has_address(&device.entry));
        let entries = needed.map(|(&index, device)| {
            let xdp = if self.xdp_targets.contains(&index) { Interface::XDP_TRANSMIT } else { 0 };
            (index, Interface { flags: device.entry.flags | xdp, ..device.entry })
        });
        entries.chain(self.primary.map(|primary| (InterfaceIndex::NONE, primary))).collect()
    }
}

fn leads_out(link: &Link, status_addresses: &[IpAddr]) -> bool {
    let has_node_address = link.addresses.iter().any(|address| status_addresses.contains(address));
    match link.kind {
        Kind::Stub => false,
        // Overlays often borrow the node's address.
        Kind::Tunnel => link.has_default_route,
        // Some CNIs put the node's address on every pod's veth.
        Kind::Veth(_) if !link.routed.is_empty() => link.has_default_route,
        _ => link.has_default_route || has_node_address,
    }
}

/// For each family, an address that the Node's status lists, or else the first.
fn sources<'a>(
    addresses: impl Iterator<Item = &'a IpAddr> + Clone,
    status_addresses: &[IpAddr],
) -> Interface {
    let best = |family| {
        let candidates = addresses.clone().filter(|&&address| Family::of(address) == family);
        candidates
            .min_by_key(|address| !status_addresses.contains(address))
            .map_or(Address::NONE, |&address| address.into())
    };
    Interface { ipv4: best(Family::V4), ipv6: best(Family::V6), ..Interface::default() }
}

fn changes<K: Ord + Copy, V: PartialEq + Copy>(
    old: &BTreeMap<K, V>,
    new: &BTreeMap<K, V>,
) -> impl Iterator<Item = (K, Option<V>)> {
    let gone = old.keys().filter(|key| !new.contains_key(key)).map(|&key| (key, None));
    gone.chain(
        new.iter()
            .filter(|(key, value)| old.get(key) != Some(value))
            .map(|(&key, &value)| (key, Some(value))),
    )
}

#[cfg(test)]
mod tests {
    use super::super::network::Peer;
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn index(id: u32) -> InterfaceIndex {
        InterfaceIndex { id }
    }

    fn veth(name: &str) -> Link {
        let kind = Kind::Veth(Some(Peer { namespace: 0, index: 2 }));
        Link { name: name.into(), kind, mac: Some([2; 6]), ..Link::default() }
    }

    fn node() -> Network {
        let uplink = Link { has_default_route: true, addresses: vec![ip("192.0.2.1")], ..veth("eth0") };
        let pod = Link { routed: vec![ip("10.0.0.5")], addresses: vec![ip("192.0.2.1")], ..veth("any-name") };
        [(index(2), uplink), (index(3), pod)].into()
    }

    fn roles(topology: &Topology) -> Vec<(&str, Role)> {
        topology.devices.values().map(|device| (device.name.as_str(), device.role)).collect()
    }

    #[test]
    fn a_pods_veth_is_no_uplink_even_with_the_nodes_address() {
        let topology = Topology::default().next(&node(), &[], &[ip("192.0.2.1")]);
        assert_eq!(roles(&topology), [("eth0", Role::Uplink), ("any-name", Role::Pod)]);
        assert_eq!(topology.pod_addresses, [(ip("10.0.0.5"), index(3))].into());
    }

    #[test]
    fn lost_routes_change_nothing() {
        let before = Topology::default().next(&node(), &[], &[]);
        let mut network = node();
        network.values_mut().for_each(|link| (link.has_default_route, link.routed) = (false, Vec::new()));
        let after = before.next(&network, &[], &[]);
        assert_eq!(roles(&after), roles(&before));
        assert_eq!(after.events_since(&before), []);
    }

    #[test]
    fn a_pod_cannot_take_an_address_by_adding_it_to_its_own_end() {
        let mut network = node();
        network.insert(index(5), Link { peer_addresses: vec![ip("10.0.0.6")], ..veth("bridged") });
        let before = Topology::default().next(&network, &[], &[]);
        network
            .insert(index(4), Link { peer_addresses: vec![ip("10.0.0.5"), ip("10.0.0.6")], ..veth("thief") });
        let after = before.next(&network, &[], &[]);
        assert_eq!(after.pod_addresses, [(ip("10.0.0.5"), index(3)), (ip("10.0.0.6"), index(5))].into());
    }

    #[test]
    fn a_named_uplink_that_is_missing_is_a_problem_and_leaves_the_way_out_alone() {
        let topology = Topology::default().next(&node(), &["eth9".into()], &[]);
        assert_eq!(roles(&topology), [("any-name", Role::Pod)]);
        assert_eq!(topology.problems, ["--uplink eth9: there is no such interface"]);
    }
}
