//! What the programs know of the node's routing. These maps have no pins: each agent fills its own.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Family, InterfaceIndex};

/// The bits of `routing`. Each names something that the stack does, and that a program's route lookup misses.
pub mod hazard {
    use super::Family;

    /// The node has outgoing IPsec policies.
    pub const IPSEC: u32 = 1 << 0;

    /// Another program's IPv4 rule selects by protocol or port. Only then does the reverse path filter read ports,
    /// and so meet the agent's own rules.
    pub const FILTER_READS_PORTS: u32 = 1 << 3;

    /// Another program's rule selects by port, or multipath routes hash ports.
    pub const ROUTES_READ_PORTS: u32 = 1 << 4;

    /// A rule selects by source.
    pub const ROUTES_READ_SOURCES: u32 = 1 << 5;

    /// XDP may have to take off a VLAN tag or a tunnel's headers.
    pub const UPPER_DEVICES: u32 = 1 << 6;

    /// XDP may run on a bond's members.
    pub const BONDS: u32 = 1 << 7;

    /// A routing rule selects by fwmark.
    pub const fn fwmark(family: Family) -> u32 {
        if matches!(family, Family::V4) { 1 << 1 } else { 1 << 2 }
    }
}

/// The metrics by which the programs know the agent's routes to `lo`. An address of the node's own beats them.
pub mod metric {
    /// Every port of a ClusterIP.
    pub const WHOLE_ADDRESS: u32 = 29_800;
    /// One port of a load balancer's or external address, for the node's own connections.
    pub const ONE_PORT: u32 = 29_801;
}

/// The source of a frame that a program hands to the stack on `lo`, to be routed and encrypted. netfilter would
/// see one direction of its connection, so the agent's rule keeps it from tracking these.
pub const UNTRACKED_MAC: [u8; 6] = *b"\x02tideg";

/// The value of `encrypted`: what IPsec policies cover of the traffic to a destination. Zero stands for any.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct Covered {
    pub protocol: u16,
    pub port: u16,
    pub source: Address,
    /// The bits of `source` that count.
    pub source_mask: Address,
}

impl Covered {
    pub fn new(protocol: u8, port: u16) -> Self {
        Self { protocol: protocol.into(), port, ..Self::zeroed() }
    }

    pub fn only_from(self, source: Address, source_mask: Address) -> Self {
        Self { source, source_mask, ..self }
    }

    /// The narrowest value that covers both.
    pub fn and(self, other: Self) -> Self {
        let common = |own, others| if own == others { own } else { 0 };
        let shared = |it: usize| {
            let differing = self.source.octets[it] ^ other.source.octets[it];
            self.source_mask.octets[it] & other.source_mask.octets[it] & !differing
        };
        Self {
            protocol: common(self.protocol, other.protocol),
            port: common(self.port, other.port),
            source: self.source,
            source_mask: Address { octets: core::array::from_fn(shared) },
        }
    }

    #[inline(always)]
    pub fn has(&self, protocol: u8, port: u16, source: &Address) -> bool {
        let differing =
            |it: usize| (source.words()[it] ^ self.source.words()[it]) & self.source_mask.words()[it];
        (self.protocol == 0 || self.protocol == u16::from(protocol))
            && (self.port == 0 || self.port == port)
            && differing(0) | differing(1) | differing(2) | differing(3) == 0
    }
}

/// The value of `bridge_ports` and `first_veths`: the device by which the key's frames enter the node.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct Bridge {
    pub interface: InterfaceIndex,
    pub mac: [u8; 6],
    _pad: [u8; 2],
}

impl Bridge {
    pub fn new(interface: InterfaceIndex, mac: [u8; 6]) -> Self {
        Self { interface, mac, _pad: [0; 2] }
    }
}

/// What `source_addresses` matches, and the key of `next_hops`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[non_exhaustive]
pub struct NextHop {
    pub interface: InterfaceIndex,
    /// A [`Family`].
    pub family: u32,
    pub address: Address,
}

impl NextHop {
    /// The bits before the address.
    pub const HEAD_BITS: u32 = 8 * (size_of::<Self>() - size_of::<Address>()) as u32;

    #[inline(always)]
    pub fn new(interface: InterfaceIndex, address: Address) -> Self {
        Self { interface, family: address.family() as u32, address }
    }
}
