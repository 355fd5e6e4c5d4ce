//! Addresses, ports and prefixes.

use core::fmt;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

/// IP protocol numbers.
pub mod protocol {
    pub const ICMP: u8 = 1;
    pub const IPIP: u8 = 4;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const GRE: u8 = 47;
    pub const ICMPV6: u8 = 58;
    pub const SCTP: u8 = 132;
    /// Reserved by IANA, so only a rule without ports allows it.
    pub const UNKNOWN: u8 = 255;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Family {
    V4 = 4,
    V6 = 6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// An address of either family, in network order. IPv4 is stored as `::ffff:a.b.c.d`.
#[repr(C, align(4))]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Address {
    pub octets: [u8; 16],
}

impl Address {
    /// Stands for an address that is missing.
    pub const NONE: Self = Self { octets: [0; 16] };
    const V4_MARKER: u32 = 0xffff_u32.to_be();

    /// From the four bytes of an IPv4 address as they lie in a packet.
    #[inline(always)]
    pub fn from_v4_word(word: u32) -> Self {
        bytemuck::cast([0, 0, Self::V4_MARKER, word])
    }

    /// `0.0.0.0` or `::`. In a frontend it stands for every address in `node_addresses`.
    #[inline(always)]
    pub fn any(family: Family) -> Self {
        match family {
            Family::V4 => Self::from_v4_word(0),
            Family::V6 => Self::NONE,
        }
    }

    #[inline(always)]
    pub fn words(&self) -> &[u32; 4] {
        bytemuck::cast_ref(self)
    }

    #[inline(always)]
    pub fn family(&self) -> Family {
        let [a, b, c, _] = *self.words();
        if a | b | (c ^ Self::V4_MARKER) == 0 { Family::V4 } else { Family::V6 }
    }

    /// `==` without branches or byte loops, which cost the verifier dearly.
    #[inline(always)]
    pub fn is(&self, other: &Self) -> bool {
        let (a, b) = (self.words(), other.words());
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
    }

    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.octets).to_canonical()
    }

    /// How many of the 128 stored bits a prefix of `length` in this address's family covers.
    pub fn stored_bits(&self, length: u8) -> u32 {
        u32::from(length) + if self.family() == Family::V4 { Ipv6Addr::BITS - Ipv4Addr::BITS } else { 0 }
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let wide = match address {
            IpAddr::V4(narrow) => narrow.to_ipv6_mapped(),
            IpAddr::V6(wide) => wide,
        };
        Self { octets: wide.octets() }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.ip(), f)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Port {
    pub number: u16,
}

impl From<u16> for Port {
    #[inline(always)]
    fn from(number: u16) -> Self {
        Self { number }
    }
}

/// What an address trie matches. The family comes first, so that `::/0` covers no IPv4 address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Network {
    pub family: u32,
    /// A trie stores its value right after the key, and a staged value needs 8-byte alignment.
    pub _pad: u32,
    pub address: Address,
}

impl Network {
    pub const BITS: u32 = 8 * size_of::<Self>() as u32;
    /// The bits before the address.
    pub const HEAD_BITS: u32 = Self::BITS - Ipv6Addr::BITS;

    #[inline(always)]
    pub fn of(address: &Address) -> Self {
        Self { family: address.family() as u32, _pad: 0, address: *address }
    }
}

/// The key of `policy_peers` and `pod_ranges`. Bits past the prefix are zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct NetworkKey {
    pub prefix_len: u32,
    pub data: Network,
}

impl NetworkKey {
    pub fn new(network: IpAddr, length: u8) -> Self {
        let address = Address::from(network);
        Self { prefix_len: Network::HEAD_BITS + address.stored_bits(length), data: Network::of(&address) }
    }
}

/// The value of a map that is only a set.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Present {
    pub _pad: u32,
}

/// Sorts trie keys by their data, then by length, so that what a prefix covers is one range.
macro_rules! order_by_data {
    ($key:ty) => {
        impl Ord for $key {
            fn cmp(&self, other: &Self) -> core::cmp::Ordering {
                (&self.data, self.prefix_len).cmp(&(&other.data, other.prefix_len))
            }
        }

        impl PartialOrd for $key {
            fn partial_cmp(&self, other: &Self) -> Option<core::cmp::Ordering> {
                Some(self.cmp(other))
            }
        }
    };
}
pub(crate) use order_by_data;

order_by_data!(NetworkKey);
