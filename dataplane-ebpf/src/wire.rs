//! Headers as they lie in a packet. Fields are aligned, so that each is one load.

use bytemuck::{Pod, Zeroable};
use tidegate_common::{Address, Port, Tuple};

/// A big-endian number.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
pub struct Be16(u16);

impl Be16 {
    #[inline(always)]
    pub const fn new(number: u16) -> Self {
        Self(number.to_be())
    }

    #[inline(always)]
    pub fn get(self) -> u16 {
        u16::from_be(self.0)
    }
}

impl From<Port> for Be16 {
    #[inline(always)]
    fn from(port: Port) -> Self {
        Self::new(port.number)
    }
}

pub mod ethernet {
    pub const TYPE_OFFSET: u32 = 12;
    pub const LENGTH: u32 = 14;
    pub const TAG_LENGTH: u32 = 4;

    pub const IPV4: u16 = 0x0800;
    pub const ARP: u16 = 0x0806;
    pub const VLAN: u16 = 0x8100;
    pub const IPV6: u16 = 0x86dd;
    pub const PROVIDER_VLAN: u16 = 0x88a8;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Macs {
    pub destination: [u16; 3],
    pub source: [u16; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv4 {
    pub version_and_length: u8,
    pub traffic_class: u8,
    pub total_length: Be16,
    pub id: u16,
    pub fragment: Be16,
    pub ttl: u8,
    pub protocol: u8,
    pub checksum: u16,
    pub source: u32,
    pub destination: u32,
}

impl Ipv4 {
    /// A value of `version_and_length`.
    pub const WITHOUT_OPTIONS: u8 = 0x45;
    pub const DONT_FRAGMENT: u16 = 0x4000;
    pub const MORE_FRAGMENTS: u16 = 0x2000;
    pub const FRAGMENT_OFFSET: u16 = 0x1fff;

    #[inline(always)]
    pub fn is_fragment(&self) -> bool {
        self.fragment.get() & (Self::MORE_FRAGMENTS | Self::FRAGMENT_OFFSET) != 0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv6 {
    pub version_and_class: u8,
    pub flow_label: [u8; 3],
    pub payload_length: Be16,
    pub next_header: u8,
    pub hop_limit: u8,
    pub source: Address,
    pub destination: Address,
}

/// From the first two bytes of an IP header.
#[inline(always)]
pub fn traffic_class([first, second]: [u8; 2]) -> u8 {
    if first >> 4 == 6 { first << 4 | second >> 4 } else { second }
}

/// The first eight bytes of an IPv6 extension header.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Extension {
    pub next_header: u8,
    /// In units of eight bytes, not counting the first.
    pub length: u8,
    /// A fragment's offset and flags, or a routing header's type and segments left.
    pub detail: Be16,
    pub fragment_id: u32,
}

impl Extension {
    pub const HOP_BY_HOP: u8 = 0;
    pub const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    pub const DESTINATION: u8 = 60;
}

/// With a key, which is two halves to us.
#[repr(C, align(4))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Gre {
    pub flags: Be16,
    pub ether_type: Be16,
    pub tag: Be16,
    pub port: Be16,
}

impl Gre {
    pub const HAS_KEY: u16 = 0x2000;
}

/// With the UDP header before it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Vxlan {
    pub udp: Udp,
    pub flags: u32,
    /// Big-endian, above a reserved byte.
    pub vni: u32,
}

impl Vxlan {
    /// The only value of `flags` without an extension.
    pub const HAS_VNI: u32 = (1_u32 << 27).to_be();
}

/// The bits of a traffic class that tell of congestion.
pub mod ecn {
    pub const MASK: u8 = 0b11;
    pub const CAPABLE_0: u8 = 0b10;
    pub const CONGESTED: u8 = 0b11;
}

/// How TCP, UDP and SCTP headers start.
#[repr(C, align(4))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ports {
    pub source: Be16,
    pub destination: Be16,
}

impl Ports {
    #[inline(always)]
    pub fn of(tuple: &Tuple) -> Self {
        Self { source: tuple.source_port.into(), destination: tuple.destination_port.into() }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tcp {
    pub ports: Ports,
    /// Big-endian, like the next.
    pub sequence: u32,
    pub acknowledgement: u32,
    pub data_offset: u8,
    pub flags: u8,
    pub window: u16,
    pub checksum: u16,
    pub urgent: u16,
}

impl Tcp {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;

    #[inline(always)]
    pub fn header_length(&self) -> u32 {
        u32::from(self.data_offset >> 4) * 4
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Udp {
    pub ports: Ports,
    pub length: Be16,
    pub checksum: u16,
}

/// The common header and the start of the first chunk.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Sctp {
    pub ports: Ports,
    pub tag: u32,
    pub checksum: u32,
    pub chunk_type: u8,
    pub chunk_flags: u8,
    pub chunk_length: Be16,
}

impl Sctp {
    pub const INIT: u8 = 1;
    pub const ABORT: u8 = 6;
}

#[repr(C, align(4))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Icmp {
    pub kind: u8,
    pub code: u8,
    pub checksum: u16,
    pub echo_id: Be16,
    /// Or an echo's sequence number.
    pub mtu: Be16,
}

pub mod icmp4 {
    pub const ECHO_REPLY: u8 = 0;
    pub const UNREACHABLE: u8 = 3;
    pub const ECHO_REQUEST: u8 = 8;
    pub const TIME_EXCEEDED: u8 = 11;
    pub const PARAMETER_PROBLEM: u8 = 12;

    pub const CODE_PORT: u8 = 3;
    pub const CODE_FRAGMENTATION_NEEDED: u8 = 4;
}

pub mod icmp6 {
    pub const UNREACHABLE: u8 = 1;
    pub const TOO_BIG: u8 = 2;
    pub const TIME_EXCEEDED: u8 = 3;
    pub const PARAMETER_PROBLEM: u8 = 4;
    pub const ECHO_REQUEST: u8 = 128;
    pub const ECHO_REPLY: u8 = 129;
    pub const LISTENER_QUERY: u8 = 130;
    pub const LISTENER_DONE: u8 = 132;
    pub const ROUTER_SOLICITATION: u8 = 133;
    pub const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
    pub const LISTENER_REPORT_V2: u8 = 143;

    pub const CODE_PORT: u8 = 4;
}
