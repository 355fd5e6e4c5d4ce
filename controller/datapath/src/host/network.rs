//! Interfaces, addresses, routes and rules, reduced to what the agent uses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tidegate_common::upper::{End, Upper};
use tidegate_common::{Family, InterfaceIndex};

use super::ipsec::Policy;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub links: BTreeMap<InterfaceIndex, Link>,
    pub routing: Routing,
    /// How often notifications were lost. Each time a device may have taken another's index unseen.
    pub overruns: u64,
    /// Why it may be out of date.
    pub problem: Option<String>,
}

/// What the stack does to a packet that a route lookup from a program does not show.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routing {
    /// The families with a rule that selects by fwmark.
    pub(crate) by_fwmark: BTreeSet<Family>,
    /// Some route has an `encap`.
    pub(crate) encapsulates: bool,
    /// An IPv4 rule selects by protocol or port, and not only among the node's own packets.
    pub(crate) by_port: bool,
    /// Such a rule of either family, or a hash for multipath routes, can send flows between two addresses apart.
    pub(crate) by_flow: bool,
    /// A rule selects by source address.
    pub(super) by_source: bool,
    /// The outgoing IPsec policies, from the widest destination to the narrowest.
    pub(super) ipsec: Vec<Policy>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// Changes when the kernel reports the deletion of the device with this index.
    pub serial: u64,
    pub name: String,
    pub kind: Kind,
    pub is_up: bool,
    pub mtu: u32,
    /// `None` if frames have no Ethernet header.
    pub mac: Option<[u8; 6]>,
    /// The bridge, bond or VRF that it is a port of.
    pub controller: Option<InterfaceIndex>,
    /// Without loopback and link-local ones. Those that the kernel prefers as a source come first.
    pub addresses: Vec<IpAddr>,
    /// The addresses that the kernel would pick as a source, each with its prefix length.
    pub subnets: Vec<IpNet>,
    pub has_default_route: bool,
    /// Apart from link-local ones.
    pub has_routes: bool,
    /// Single addresses that are routed straight to this veth.
    pub routed: Vec<IpAddr>,
    /// Those of a veth's far end. They are looked up only if nothing is `routed`.
    pub peer_addresses: Vec<IpAddr>,
    /// The sources that its IPv4 routes name.
    pub(super) route_sources: BTreeSet<Ipv4Addr>,
    /// Of a VLAN or a tunnel, if XDP can do all that the device would.
    pub(super) upper: Option<Upper>,
    /// Of such a VXLAN device.
    pub(super) fdb: Arc<BTreeMap<[u8; 6], End>>,
    /// A member of a bond, which drops what arrives here.
    pub(super) is_backup: bool,
    /// A NIC that takes VLAN tags off before XDP runs.
    pub(super) hides_tags: bool,
    /// That of a veth's far end, if the pod itself has it. Like the next, it is read only for host routing.
    pub(super) peer_mac: Option<[u8; 6]>,
    /// A qdisc, or another owner's filter, may shape or drop a veth's packets.
    pub(super) is_shaped: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A device with a driver of its own.
    #[default]
    Physical,
    /// One end of a pair, with the other end if that is in another namespace.
    Veth(Option<Peer>),
    /// With an Ethernet header or, like WireGuard, without.
    Tunnel,
    /// With the device that carries it.
    Vlan(InterfaceIndex),
    Bridge {
        filters_vlans: bool,
    },
    /// Its ports are routed like any other device.
    Vrf {
        table: u32,
    },
    /// Its frames are neither Ethernet nor bare IP.
    Foreign,
    /// Loopback, dummy, ifb or a virtual machine's macvtap: it may hold addresses, and takes the node nowhere.
    Stub,
    /// An ipvlan on a device of this node, whose hooks take its frames for their own.
    Alias,
    Bond,
    /// A macvlan or the like.
    Stacked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Peer {
    pub namespace: i32,
    pub index: u32,
}

/// Tells a device from an earlier one with its index. Each part can also change while the device stays.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// It means nothing to another process.
    #[serde(skip)]
    serial: u64,
    name: String,
    mac: Option<[u8; 6]>,
    peer: Option<Peer>,
}

impl Identity {
    /// For identities of which one has no serial number.
    pub fn looks_like(&self, other: &Self) -> bool {
        self.has_name_and_mac_of(other) && self.peer == other.peer
    }

    pub(crate) fn has_peer_of(&self, link: &Link) -> bool {
        self.peer == link.peer()
    }

    /// Every change of these two comes with a notification.
    pub fn has_name_and_mac_of(&self, other: &Self) -> bool {
        (&self.name, self.mac) == (&other.name, other.mac)
    }
}

impl Network {
    /// The links that have this bridge, bond or VRF as their controller.
    pub(super) fn members(
        &self,
        index: InterfaceIndex,
    ) -> impl Iterator<Item = (&InterfaceIndex, &Link)> + Clone {
        self.links.iter().filter(move |(_, link)| link.controller == Some(index))
    }

    /// The bridge that `link` is a port of.
    pub(crate) fn bridge_of(&self, link: &Link) -> Option<(InterfaceIndex, &Link)> {
        let (index, controller) = self.links.get_key_value(&link.controller?)?;
        matches!(controller.kind, Kind::Bridge { .. }).then_some((*index, controller))
    }
}

impl Link {
    pub fn identity(&self) -> Identity {
        Identity { serial: self.serial, name: self.name.clone(), mac: self.mac, peer: self.peer() }
    }

    pub fn peer(&self) -> Option<Peer> {
        if let Kind::Veth(peer) = self.kind { peer } else { None }
    }

    /// Whether the node's own stack has a part in what crosses it.
    pub(crate) fn is_routed(&self) -> bool {
        self.has_routes || !self.addresses.is_empty()
    }
}
