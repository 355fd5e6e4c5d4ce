//! Interfaces, addresses and routes, reduced to what the agent uses.

use std::collections::BTreeMap;
use std::net::IpAddr;

use tidegate_common::InterfaceIndex;

pub type Network = BTreeMap<InterfaceIndex, Link>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub name: String,
    pub kind: Kind,
    /// `None` if frames have no Ethernet header.
    pub mac: Option<[u8; 6]>,
    /// The bridge or bond that it is a port of.
    pub controller: Option<InterfaceIndex>,
    /// Without loopback and link-local ones. Those that the kernel prefers as a source come first.
    pub addresses: Vec<IpAddr>,
    pub has_default_route: bool,
    /// Single addresses that are routed straight to this link.
    pub routed: Vec<IpAddr>,
    /// Those of a veth's far end. They are looked up only if nothing is `routed`.
    pub peer_addresses: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    /// Its frames are neither Ethernet nor bare IP.
    Foreign,
    /// Loopback or dummy: it holds addresses, and leads nowhere.
    Stub,
    /// A bridge, a bond or the like.
    Stacked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub namespace: i32,
    pub index: u32,
}
