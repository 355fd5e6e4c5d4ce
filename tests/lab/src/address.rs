//! The lab's address plan. It is written in IPv4, and each address has an IPv6 twin.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tidegate_common::Family;

pub const WIRE: Range = Range(Ipv4Addr::new(192, 168, 100, 0), 24);
/// The outside client, which is also the nodes' default gateway. It forwards nothing.
pub const OUTSIDE: Ipv4Addr = WIRE.host(100);
pub const API_SERVER: Ipv4Addr = WIRE.host(200);
pub const PODS: Range = Range(Ipv4Addr::new(10, 244, 0, 0), 16);
pub const SERVICES: Range = Range(Ipv4Addr::new(10, 96, 0, 0), 24);
/// The outside client reaches these through [`Node::A`].
pub const LOAD_BALANCERS: Range = Range(Ipv4Addr::new(203, 0, 113, 0), 24);

/// The address itself, or its twin. Each octet goes to a 32-bit word of its own, so that code which
/// handles only part of an IPv6 address fails.
pub fn in_family(family: Family, address: Ipv4Addr) -> IpAddr {
    let [a, b, c, d] = address.octets().map(u16::from);
    match family {
        Family::V4 => address.into(),
        Family::V6 => Ipv6Addr::new(0xfd00, a, 0, b, 0, c, 0, d).into(),
    }
}

/// The address and its twin.
pub fn twins(address: Ipv4Addr) -> [IpAddr; 2] {
    Family::ALL.map(|family| in_family(family, address))
}

/// A network and its prefix length.
#[derive(Clone, Copy, Debug)]
pub struct Range(pub Ipv4Addr, pub u8);

impl Range {
    pub const fn host(self, number: u8) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.0.to_bits() + number as u32)
    }

    /// In IPv6 it covers the twins of the same addresses.
    pub fn cidr(self, family: Family) -> String {
        let (octets, bits) = (self.1 / 8, self.1 % 8);
        match family {
            Family::V4 => format!("{}/{}", self.0, self.1),
            Family::V6 if self.1 == 0 => "::/0".into(),
            Family::V6 => {
                let length = 32 * octets + if bits == 0 { 0 } else { 24 + bits };
                format!("{}/{length}", in_family(family, self.0))
            }
        }
    }

    /// As the flags of Kubernetes take it.
    pub fn dual_stack(self) -> String {
        Family::ALL.map(|family| self.cidr(family)).join(",")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    A,
    B,
}

impl Node {
    pub const ALL: [Self; 2] = [Self::A, Self::B];

    pub fn name(self) -> &'static str {
        ["node-a", "node-b"][self as usize]
    }

    pub fn address(self) -> Ipv4Addr {
        WIRE.host(1 + self as u8)
    }

    pub fn pods(self) -> Range {
        Range(Ipv4Addr::new(10, 244, 1 + self as u8, 0), 24)
    }

    /// The address of the host side of each pod's veth.
    pub fn gateway(self) -> Ipv4Addr {
        self.pods().host(1)
    }
}
