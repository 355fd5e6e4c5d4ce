//! The devices that get hooks, and which address lies behind which veth.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::{IpNet, Ipv6Net};
use tidegate_common::{Address, Family, Interface, InterfaceIndex, upper};
use tidegate_core::model::Event;

use super::device::{Device, Role, RoleContext, Sides, Stacking};
use super::network::{Kind, Link, Network, Routing};
use super::routing::{self, RoutingTables};
use super::{Origin, pod_addresses};

/// IPv6 takes no less, and the kernel keeps no more in a route.
const LEAST_MTU: u32 = 1280;
const LARGEST_MTU: u32 = 65_520;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    pub devices: BTreeMap<InterfaceIndex, Device>,
    pub pod_addresses: BTreeMap<IpAddr, InterfaceIndex>,
    /// The devices that XDP may redirect to, with their flags. Only attaching shows which they are.
    pub xdp_targets: BTreeMap<InterfaceIndex, u16>,
    /// The names of devices that pods' packets may arrive on, and that `--uplink` leaves without hooks.
    pub unhooked: Vec<String>,
    pub problems: Vec<String>,
    pub node_addresses: BTreeSet<IpAddr>,
    pub routing: Routing,
    pub routing_tables: RoutingTables,
    pub origin: Origin,
    primary: Option<Interface>,
    /// Bridges that have no hooks. The node's connections to their pods take an address from them.
    pod_bridges: BTreeMap<InterfaceIndex, Interface>,
}

/// What is known of the devices beyond what they show now.
#[derive(Default)]
pub struct Past {
    /// Indexes that belong to another device than before.
    pub replaced: BTreeSet<InterfaceIndex>,
    /// While its veth exists, a pod keeps its address. A route that is gone for a moment must not lift a policy.
    pub pod_addresses: BTreeMap<IpAddr, InterfaceIndex>,
    /// The veths behind which a pod of this node has been seen.
    pub known_pods: BTreeSet<InterfaceIndex>,
}

impl Topology {
    /// As [`Self::next_after`], with this topology as the only history.
    pub fn next(&self, network: &Network, named_uplinks: &[String], status_addresses: &[IpAddr]) -> Self {
        let past = Past { pod_addresses: self.pod_addresses.clone(), ..Past::default() };
        self.next_after(&past, network, named_uplinks, status_addresses)
    }

    pub fn next_after(
        &self,
        past: &Past,
        network: &Network,
        named_uplinks: &[String],
        status_addresses: &[IpAddr],
    ) -> Self {
        let links = &network.links;
        let mut next = Self {
            node_addresses: links.values().flat_map(|link| link.addresses.clone()).collect(),
            ..Self::default()
        };
        let before = |index| self.devices.get(&index).filter(|_| !past.replaced.contains(&index));
        let known_pods = &past.known_pods;
        let context = RoleContext { network, named_uplinks, status_addresses, before: &before, known_pods };
        for (&index, link) in links {
            let Some((role, sides)) = context.role(index, link) else { continue };
            if link.kind == Kind::Foreign {
                next.problems.push(format!(
                    "{} is neither Ethernet nor an IP tunnel, so it serves no Services",
                    link.name
                ));
                continue;
            }
            let device = Device {
                name: link.name.clone(),
                identity: link.identity(),
                role,
                sides,
                is_primary: role == Role::Uplink
                    && sides != Sides::Ingress
                    && context.is_primary(index, link),
                is_veth: matches!(link.kind, Kind::Veth(_)),
                stacking: if role == Role::Uplink {
                    context.stacking(index, link)
                } else {
                    Stacking::default()
                },
                mtu: link.mtu,
                bridge: network.bridge_of(link).map(|(bridge, _)| bridge),
                stack_reason: network.routing.stack_reason().filter(|_| role == Role::Uplink),
                entry: entry(network, link, role, status_addresses),
            };
            next.devices.insert(index, device);
        }

        let with_role = |role| next.devices.iter().filter(move |(_, device)| device.role == role);
        let mut uplinks = Vec::from_iter(with_role(Role::Uplink));
        uplinks.sort_by_key(|(_, device)| !device.is_primary);
        let on_uplinks = uplinks.iter().flat_map(|(index, _)| &links[index].addresses);
        let primary = sources(on_uplinks.chain(&next.node_addresses), status_addresses);
        let pods: BTreeSet<InterfaceIndex> = with_role(Role::Pod).map(|(index, _)| *index).collect();
        let has_way_out = uplinks.iter().any(|(index, device)| device.is_primary || links[index].has_routes);

        next.primary = Some(primary);
        next.pod_addresses = pod_addresses::assign(network, &pods, &past.pod_addresses);
        next.choose_pod_sources(network, primary);
        let bridges = next.devices.values().filter_map(|device| device.bridge);
        next.pod_bridges = (bridges
            .filter(|bridge| !next.devices.contains_key(bridge) && links[bridge].is_routed()))
        .map(|bridge| (bridge, sources(links[&bridge].addresses.iter(), status_addresses)))
        .collect();
        let is_unhooked = |(index, link): &(&InterfaceIndex, &Link)| {
            let is_way_in = !matches!(
                link.kind,
                Kind::Bridge { .. } | Kind::Stub | Kind::Vrf { .. } | Kind::Alias | Kind::Foreign
            );
            is_way_in
                && link.is_up
                && link.is_routed()
                && !named_uplinks.is_empty()
                && !next.devices.contains_key(index)
        };
        next.unhooked = links.iter().filter(is_unhooked).map(|(_, link)| link.name.clone()).collect();
        next.routing = network.routing.clone();
        next.routing_tables =
            routing::tables(network, &next.devices, &next.node_addresses, &next.pod_addresses);
        next.origin = next.origin(network, primary);
        next.problems.extend(network.problem.clone());
        let absent = named_uplinks.iter().filter(|name| links.values().all(|link| link.name != **name));
        next.problems.extend(absent.map(|name| format!("--uplink {name}: there is no such interface")));
        if !has_way_out && named_uplinks.is_empty() {
            next.problems.push(
                "no interface has a default route or the Node's address: name one with --uplink".into(),
            );
        }
        next
    }

    /// On a bridge, the kernel takes the address in the pod's subnet. Where a veth has no IPv6 address, it takes
    /// that of any device which is most like the pod's.
    fn choose_pod_sources(&mut self, network: &Network, primary: Interface) {
        let subnets = network.links.values().flat_map(|link| &link.subnets);
        let subnets = BTreeSet::from_iter(
            subnets.filter_map(|it| if let IpNet::V6(it) = it { Some(it) } else { None }),
        );
        for (pod, veth) in &self.pod_addresses {
            let Some(device) = self.devices.get_mut(veth) else { continue };
            let mut on_bridge = device.bridge.iter().flat_map(|bridge| &network.links[bridge].subnets);
            if let Some(own) = on_bridge.find(|subnet| subnet.contains(pod)) {
                let entry = &mut device.entry;
                *if pod.is_ipv4() { &mut entry.ipv4 } else { &mut entry.ipv6 } = own.addr().into();
            }
            let IpAddr::V6(pod) = pod else { continue };
            let likeness = |subnet: &Ipv6Net| {
                let shared = (subnet.addr().to_bits() ^ pod.to_bits()).leading_zeros();
                (shared.min(subnet.prefix_len().into()), primary.ipv6.ip() == subnet.addr())
            };
            let best =
                subnets.iter().max_by_key(|subnet| likeness(subnet)).map(|it| IpAddr::V6(it.addr()).into());
            if let Some(best) =
                best.filter(|&best| best != primary.ipv6 && device.entry.ipv6 == Address::NONE)
            {
                device.entry.ipv6 = best;
            }
        }
    }

    /// Which way a connection will leave is not known until it has a backend, so its packets must fit them all.
    fn origin(&self, network: &Network, primary: Interface) -> Origin {
        let ways_out = self.devices.iter().filter(|(index, device)| {
            let link = &network.links[index];
            matches!(device.role, Role::Uplink | Role::Tunnel) && link.is_up && link.is_routed()
        });
        let sources = [primary.ipv4, primary.ipv6].into_iter().filter(|&address| address != Address::NONE);
        Origin {
            sources: sources.map(|address| address.ip()).collect(),
            mtu: ways_out.map(|(_, device)| device.mtu).min().unwrap_or(0).clamp(LEAST_MTU, LARGEST_MTU),
        }
    }

    /// The events that take the engine from `old` to this topology.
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

    /// The device that runs XDP for this one.
    pub fn nic_of(&self, index: InterfaceIndex) -> InterfaceIndex {
        let upper = self.routing_tables.upper.devices.get(&index);
        upper.filter(|it| it.kind == upper::kind::VLAN).map_or(index, |vlan| vlan.lower)
    }

    /// Whether XDP can do the work of this tunnel, if it leaves by that device.
    pub fn is_known_tunnel(&self, index: InterfaceIndex, underlay: InterfaceIndex) -> bool {
        let devices = &self.routing_tables.upper.devices;
        let has_source = |device| devices.get(&device).is_some_and(|it| it.local != Address::NONE);
        devices.get(&index).is_some_and(upper::Upper::is_tunnel)
            && (has_source(index) || has_source(underlay))
    }

    pub fn has_family(&self, family: Family) -> bool {
        self.node_addresses.iter().any(|&address| Family::of(address) == family)
    }

    fn interfaces(&self) -> BTreeMap<InterfaceIndex, Interface> {
        let has_address = |entry: &Interface| entry.ipv4 != Address::NONE || entry.ipv6 != Address::NONE;
        let needed =
            self.devices.iter().filter(|(_, device)| device.entry.flags != 0 || has_address(&device.entry));
        let entries = needed.map(|(&index, device)| {
            let xdp = self.xdp_targets.get(&index).unwrap_or(&0);
            (index, Interface { flags: device.entry.flags | xdp, ..device.entry })
        });
        let primary = self.primary.map(|primary| (InterfaceIndex::NONE, primary));
        entries.chain(self.pod_bridges.clone()).chain(primary).collect()
    }
}

fn entry(network: &Network, link: &Link, role: Role, status_addresses: &[IpAddr]) -> Interface {
    let flag = |is_so: bool, flag: u16| if is_so { flag } else { 0 };
    let bridge = network.bridge_of(link).map(|(_, bridge)| bridge);
    // A port has no addresses: packets leave by its bridge.
    let holder = link.controller.and_then(|index| network.links.get(&index));
    let holder = holder.filter(|holder| !matches!(holder.kind, Kind::Vrf { .. })).unwrap_or(link);
    let has_subnets =
        |family| holder.subnets.iter().filter(|subnet| Family::of(subnet.addr()) == family).count() > 1;
    let flags = match role {
        Role::Loopback => 0,
        Role::Pod => flag(bridge.is_some_and(|it| !it.is_routed()), Interface::ONLY_BRIDGED),
        Role::Uplink | Role::Tunnel => {
            Interface::UPLINK
                | flag(link.mac.is_none(), Interface::NO_ETHERNET)
                | flag(link.kind == Kind::Tunnel, Interface::TUNNEL)
                | flag(matches!(link.kind, Kind::Bridge { .. }), Interface::BRIDGE)
                | flag(bridge.is_some(), Interface::BRIDGE_PORT)
                | flag(bridge.is_none() && Family::ALL.into_iter().any(has_subnets), Interface::SUBNETS)
        }
    };
    Interface {
        mac: link.mac.unwrap_or_default(),
        flags,
        ..sources(holder.addresses.iter(), status_addresses)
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
        Network { links: [(index(2), uplink), (index(3), pod)].into(), ..Network::default() }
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
        network
            .links
            .values_mut()
            .for_each(|link| (link.has_default_route, link.routed) = (false, Vec::new()));
        let after = before.next(&network, &[], &[]);
        assert_eq!(roles(&after), roles(&before));
        assert_eq!(after.events_since(&before), []);
    }

    #[test]
    fn a_pod_cannot_take_an_address_by_adding_it_to_its_own_end() {
        let mut network = node();
        network.links.insert(index(5), Link { peer_addresses: vec![ip("10.0.0.6")], ..veth("bridged") });
        let before = Topology::default().next(&network, &[], &[]);
        network
            .links
            .insert(index(4), Link { peer_addresses: vec![ip("10.0.0.5"), ip("10.0.0.6")], ..veth("thief") });
        let after = before.next(&network, &[], &[]);
        assert_eq!(after.pod_addresses, [(ip("10.0.0.5"), index(3)), (ip("10.0.0.6"), index(5))].into());
    }

    #[test]
    fn a_new_pod_gets_its_address_from_one_that_added_it_beforehand() {
        let mut network = node();
        network
            .links
            .insert(index(4), Link { peer_addresses: vec![ip("10.0.0.6"), ip("10.0.0.7")], ..veth("thief") });
        let before = Topology::default().next(&network, &[], &[]);
        network.links.insert(index(5), Link { peer_addresses: vec![ip("10.0.0.6")], ..veth("new") });
        let after = before.next(&network, &[], &[]);
        assert_eq!(after.pod_addresses[&ip("10.0.0.6")], index(5));

        // Nor does it get it back once the new pod has handed it to a virtual machine.
        network.links.insert(index(4), Link { peer_addresses: vec![ip("10.0.0.6")], ..veth("thief") });
        network.links.insert(index(5), veth("new"));
        assert_eq!(after.next(&network, &[], &[]).pod_addresses, after.pod_addresses);
    }

    #[test]
    fn every_way_in_is_hooked_once() {
        let link = |name: &str, kind, controller: u32| Link {
            kind,
            is_up: true,
            controller: (controller != 0).then(|| index(controller)),
            ..veth(name)
        };
        let routed = |link| Link { has_routes: true, ..link };
        let (bridge, pod) = (Kind::Bridge { filters_vlans: false }, veth("").kind);
        let mut network = node();
        network.links.extend((10..).map(index).zip([
            routed(link("br0", bridge, 0)),
            link("bond0", Kind::Bond, 10),
            link("slave", Kind::Physical, 11),
            routed(link("cni0", bridge, 0)),
            link("pod", pod, 13),
            link("secondary", bridge, 0),
            link("its-card", Kind::Physical, 15),
            link("its-pod", pod, 15),
            link("no-address", Kind::Physical, 0),
            Link { is_up: false, ..link("down", Kind::Physical, 0) },
            link("ifb0", Kind::Stub, 0),
        ]));
        let topology = Topology::default().next(&network, &[], &[]);
        let is_only_bridged = |device: &Device| device.entry.flags & Interface::ONLY_BRIDGED != 0;
        let hooked = topology.devices.values().map(|it| (&*it.name, it.role, it.sides, is_only_bridged(it)));
        assert_eq!(
            Vec::from_iter(hooked.skip(2)),
            [
                ("br0", Role::Uplink, Sides::Egress, false),
                ("bond0", Role::Uplink, Sides::Ingress, false),
                ("pod", Role::Pod, Sides::Both, false),
                ("its-pod", Role::Pod, Sides::Both, true),
                ("no-address", Role::Uplink, Sides::Both, false),
            ]
        );
        let primary = topology.devices.values().filter(|it| it.is_primary).map(|it| &*it.name);
        assert_eq!(Vec::from_iter(primary), ["eth0"]);
    }

    #[test]
    fn a_veth_uplink_that_joins_a_bridge_stays_an_uplink() {
        let mut network = node();
        let mut topology = Topology::default().next(&network, &[], &[]);
        let port = Link { controller: Some(index(4)), ..veth("eth0") };
        let former = network.links.insert(index(2), port).unwrap();
        let bridge = Link { name: "br0".into(), kind: Kind::Bridge { filters_vlans: false }, ..former };
        network.links.insert(index(4), bridge);
        for _ in 0..3 {
            topology = topology.next(&network, &[], &[]);
            assert_eq!(
                roles(&topology),
                [("eth0", Role::Uplink), ("any-name", Role::Pod), ("br0", Role::Uplink)]
            );
        }
    }

    #[test]
    fn to_name_a_bridges_port_is_to_name_the_bridge() {
        let mut network = node();
        let bridge = Link { kind: Kind::Bridge { filters_vlans: false }, has_routes: true, ..veth("br0") };
        let port = Link { kind: Kind::Physical, controller: Some(index(4)), ..veth("eth1") };
        network.links.extend([(index(4), bridge), (index(5), port)]);
        let topology = Topology::default().next(&network, &["eth1".into()], &[]);
        assert_eq!(roles(&topology)[1..], [("br0", Role::Uplink), ("eth1", Role::Uplink)]);
    }

    #[test]
    fn a_named_uplink_that_is_missing_is_a_problem_and_leaves_the_way_out_alone() {
        let topology = Topology::default().next(&node(), &["eth9".into()], &[]);
        assert_eq!(roles(&topology), [("any-name", Role::Pod)]);
        assert_eq!(topology.problems, ["--uplink eth9: there is no such interface"]);
    }
}
