//! The devices on top of a NIC that XDP stands in for: bonds, VLANs and tunnels. The maps have no pins.

use bytemuck::{Pod, Zeroable};

use crate::{Address, InterfaceIndex};

pub mod kind {
    /// A NIC or a bond, which adds nothing to a frame.
    pub const PLAIN: u8 = 0;
    pub const VLAN: u8 = 1;
    pub const VXLAN: u8 = 2;
    pub const IPIP: u8 = 3;
}

/// The value of `upper_devices`: what a device does to the frames that it sends.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct Upper {
    /// A tunnel's source. Without one it takes that of the device which it leaves by, if that has one here.
    pub local: Address,
    /// Of an IPIP device. Without one, it is each route's next hop.
    pub remote: Address,
    /// A VLAN's carrier, or the device that an IPIP tunnel is bound to.
    pub lower: InterfaceIndex,
    /// The VLAN's id, or the VNI.
    pub id: u32,
    /// A VLAN's EtherType, or VXLAN's destination port.
    pub port: u16,
    pub first_source_port: u16,
    pub source_ports: u16,
    pub kind: u8,
    pub flags: u8,
    /// 0 for that of the packet inside.
    pub ttl: u8,
    pub traffic_class: u8,
    _pad: [u8; 6],
}

impl Upper {
    /// The UDP header has a checksum.
    pub const CHECKSUM: u8 = 1 << 0;
    /// These three set DF: always, if an IPv4 packet inside has it, and around IPv6.
    pub const DONT_FRAGMENT: u8 = 1 << 1;
    pub const COPIES_DONT_FRAGMENT: u8 = 1 << 2;
    pub const DONT_FRAGMENT_IPV6: u8 = 1 << 3;
    pub const COPIES_CLASS: u8 = 1 << 4;

    #[inline(always)]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub fn is_tunnel(&self) -> bool {
        self.kind >= kind::VXLAN
    }
}

/// The key of `arrivals`: what in a frame selects the device that it arrives on.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[non_exhaustive]
pub struct Selector {
    /// The bond's member or the VLAN's carrier. A tunnel's frames may come by any device.
    pub lower: InterfaceIndex,
    /// As in [`Upper`]. For IPIP, the remote address as it lies in the packet, or 0 for any.
    pub id: u32,
    pub port: u16,
    pub kind: u16,
}

impl Selector {
    #[inline(always)]
    pub fn new(kind: u8, lower: InterfaceIndex, id: u32, port: u16) -> Self {
        Self { lower, id, port, kind: kind.into() }
    }

    /// Each family has its own VNIs, and a CNI may use one in both.
    #[inline(always)]
    pub fn vxlan(is_ipv6: bool, vni: u32, port: u16) -> Self {
        Self {
            lower: InterfaceIndex::NONE,
            id: vni,
            port,
            kind: u16::from(is_ipv6) << 8 | u16::from(kind::VXLAN),
        }
    }
}

/// The value of `arrivals` and of `tunnel_ends`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[non_exhaustive]
pub struct End {
    /// The device that a frame arrives on; none if it must be left to the kernel. For a far end, the device that it
    /// must be reached by, if any.
    pub device: InterfaceIndex,
    /// As [`Upper::local`]. For a far end, its address; none if its frames must be left to the kernel.
    pub address: Address,
}

impl End {
    pub fn new(device: InterfaceIndex, address: Address) -> Self {
        Self { device, address }
    }
}

/// The key of `tunnel_ends`, the FDBs of VXLAN devices. A MAC address of zeroes stands for all that are not listed.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[non_exhaustive]
pub struct Station {
    pub device: InterfaceIndex,
    pub mac: [u8; 6],
    _pad: [u8; 2],
}

impl Station {
    #[inline(always)]
    pub fn new(device: InterfaceIndex, mac: [u8; 6]) -> Self {
        Self { device, mac, _pad: [0; 2] }
    }
}
