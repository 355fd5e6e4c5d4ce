//! Reads what a VLAN or a tunnel does to a frame. A device with a feature that XDP lacks is not described at all.

use std::collections::BTreeMap;
use std::io;

use bytemuck::{Pod, Zeroable};
use nix::libc::{
    AF_BRIDGE, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_INFO_SLAVE_DATA, IFLA_INFO_SLAVE_KIND, IFLA_LINK,
    IFLA_LINK_NETNSID, IFLA_LINKINFO, IFLA_MASTER, NDA_DST, NDA_IFINDEX, NDA_LLADDR, NDA_PORT, NDA_VNI,
    RTM_GETNEIGH,
};
use tidegate_common::upper::{End, Upper, kind};
use tidegate_common::{Address, InterfaceIndex, protocol};

use crate::host::call::{find, find_address, find_text, find_u32, split};
use crate::host::read_sysctl;
use crate::host::request::{Connection, Request};
use crate::host::sysctl::local_ports;

// From linux/if_link.h and linux/if_tunnel.h.
mod vlan {
    pub(super) const ID: u16 = 1;
    pub(super) const EGRESS_QOS: u16 = 3;
    pub(super) const PROTOCOL: u16 = 5;
}

mod vxlan {
    pub(super) const ID: u16 = 1;
    pub(super) const LOCAL: u16 = 4;
    pub(super) const TTL: u16 = 5;
    pub(super) const TOS: u16 = 6;
    pub(super) const PORT_RANGE: u16 = 10;
    pub(super) const RSC: u16 = 12;
    pub(super) const PORT: u16 = 15;
    pub(super) const GROUP6: u16 = 16;
    pub(super) const LOCAL6: u16 = 17;
    pub(super) const UDP_CSUM: u16 = 18;
    pub(super) const UDP_ZERO_CSUM6_TX: u16 = 19;
    pub(super) const REMCSUM_TX: u16 = 21;
    pub(super) const REMCSUM_RX: u16 = 22;
    pub(super) const GBP: u16 = 23;
    pub(super) const COLLECT_METADATA: u16 = 25;
    pub(super) const LABEL: u16 = 26;
    pub(super) const GPE: u16 = 27;
    pub(super) const TTL_INHERIT: u16 = 28;
    pub(super) const DF: u16 = 29;
    pub(super) const LABEL_POLICY: u16 = 32;
}

mod ipip {
    pub(super) const LINK: u16 = 1;
    pub(super) const LOCAL: u16 = 2;
    pub(super) const REMOTE: u16 = 3;
    pub(super) const TTL: u16 = 4;
    pub(super) const TOS: u16 = 5;
    pub(super) const PROTO: u16 = 9;
    pub(super) const PMTUDISC: u16 = 10;
    pub(super) const ENCAP_TYPE: u16 = 15;
    pub(super) const COLLECT_METADATA: u16 = 19;
    pub(super) const FWMARK: u16 = 20;
}

const IFLA_BOND_SLAVE_STATE: u16 = 1;

/// The attributes of one kind of device.
#[derive(Clone, Copy)]
struct Options<'a>(&'a [u8]);

impl Options<'_> {
    /// A flag has no value.
    fn is_set(self, option: u16) -> bool {
        find(self.0, option).is_some_and(|value| value.is_empty() || value.iter().any(|&byte| byte != 0))
    }

    fn bytes<const N: usize>(self, option: u16) -> Option<[u8; N]> {
        find(self.0, option)?.try_into().ok()
    }

    fn byte(self, option: u16) -> u8 {
        self.bytes(option).map_or(0, |[byte]| byte)
    }

    fn address(self, option: u16) -> Option<Address> {
        find_address(self.0, option).filter(|it| !it.is_unspecified()).map(Address::from)
    }
}

fn flag(is_so: bool, flag: u8) -> u8 {
    if is_so { flag } else { 0 }
}

/// From a link's attributes.
pub(super) fn read(attributes: &[u8]) -> Option<Upper> {
    // A bridge or a VRF would get its frames, or it sends them in another namespace.
    if find(attributes, IFLA_MASTER).or(find(attributes, IFLA_LINK_NETNSID)).is_some() {
        return None;
    }
    let details = find(attributes, IFLA_LINKINFO)?;
    let options = Options(find(details, IFLA_INFO_DATA)?);
    match find_text(details, IFLA_INFO_KIND)? {
        "vlan" => read_vlan(options, InterfaceIndex { id: find_u32(attributes, IFLA_LINK)? }),
        "vxlan" => read_vxlan(options),
        "ipip" => read_ipip(options),
        _ => None,
    }
}

fn read_vlan(options: Options, carrier: InterfaceIndex) -> Option<Upper> {
    let mut upper = Upper::default();
    (upper.kind, upper.lower) = (kind::VLAN, carrier);
    upper.id = u16::from_ne_bytes(options.bytes(vlan::ID)?).into();
    upper.port = u16::from_be_bytes(options.bytes(vlan::PROTOCOL)?);
    (!options.is_set(vlan::EGRESS_QOS)).then_some(upper)
}

fn read_vxlan(options: Options) -> Option<Upper> {
    use vxlan::*;
    let extensions = [RSC, REMCSUM_TX, REMCSUM_RX, GBP, COLLECT_METADATA, LABEL, GPE, LABEL_POLICY];
    if extensions.into_iter().any(|it| options.is_set(it)) {
        return None;
    }
    let is_ipv6 = options.is_set(LOCAL6) || options.is_set(GROUP6);
    let mut upper = Upper::default();
    (upper.kind, upper.id) = (kind::VXLAN, u32::from_ne_bytes(options.bytes(ID)?));
    upper.local = options.address(if is_ipv6 { LOCAL6 } else { LOCAL }).unwrap_or_default();
    upper.port = u16::from_be_bytes(options.bytes(PORT)?);
    let range = bytemuck::cast::<[u8; 4], [[u8; 2]; 2]>(options.bytes(PORT_RANGE)?).map(u16::from_be_bytes);
    let [first, end] = if range[0] < range[1] { range } else { local_ports()? };
    (upper.first_source_port, upper.source_ports) = (first, end.saturating_sub(first));
    let default_ttl = if is_ipv6 { "net.ipv6.conf.default.hop_limit" } else { "net.ipv4.ip_default_ttl" };
    upper.ttl = match options.byte(TTL) {
        _ if options.is_set(TTL_INHERIT) => 0,
        0 => read_sysctl(default_ttl).ok()?.parse().ok()?,
        ttl => ttl,
    };
    upper.traffic_class = options.byte(TOS);
    let has_checksum = if is_ipv6 { !options.is_set(UDP_ZERO_CSUM6_TX) } else { options.is_set(UDP_CSUM) };
    upper.flags = flag(has_checksum, Upper::CHECKSUM)
        | flag(upper.traffic_class == 1, Upper::COPIES_CLASS)
        | flag(options.byte(DF) == 1, Upper::DONT_FRAGMENT)
        | flag(options.byte(DF) == 2, Upper::COPIES_DONT_FRAGMENT | Upper::DONT_FRAGMENT_IPV6);
    Some(upper)
}

fn read_ipip(options: Options) -> Option<Upper> {
    use ipip::*;
    let mut upper = Upper::default();
    (upper.kind, upper.lower.id) = (kind::IPIP, u32::from_ne_bytes(options.bytes(LINK)?));
    [upper.local, upper.remote] = [LOCAL, REMOTE].map(|end| options.address(end).unwrap_or_default());
    (upper.ttl, upper.traffic_class) = (options.byte(TTL), options.byte(TOS));
    upper.flags = Upper::COPIES_DONT_FRAGMENT
        | flag(options.is_set(PMTUDISC), Upper::DONT_FRAGMENT)
        | flag(upper.traffic_class & 1 != 0, Upper::COPIES_CLASS);
    let is_extended = [ENCAP_TYPE, COLLECT_METADATA, FWMARK].into_iter().any(|it| options.is_set(it));
    (!is_extended && [0, protocol::IPIP].contains(&options.byte(PROTO))).then_some(upper)
}

pub(super) fn is_backup(attributes: &[u8]) -> bool {
    let details = find(attributes, IFLA_LINKINFO).unwrap_or_default();
    find_text(details, IFLA_INFO_SLAVE_KIND) == Some("bond")
        && find(details, IFLA_INFO_SLAVE_DATA).is_some_and(|it| Options(it).is_set(IFLA_BOND_SLAVE_STATE))
}

/// `struct ndmsg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct NeighbourHeader {
    family: u8,
    _pad: [u8; 3],
    index: InterfaceIndex,
    _state_flags_and_type: u32,
}

/// The device, if the message about a neighbour is about an entry of its FDB.
pub(super) fn fdb_owner(body: &[u8]) -> Option<InterfaceIndex> {
    let (header, _) = split::<NeighbourHeader>(body)?;
    (i32::from(header.family) == AF_BRIDGE).then_some(header.index)
}

/// An entry has no address unless it leads to one host, with the device's own port and VNI.
pub(super) fn fdb(connection: &Connection, index: InterfaceIndex) -> io::Result<BTreeMap<[u8; 6], End>> {
    let header = NeighbourHeader { family: AF_BRIDGE as u8, index, ..Zeroable::zeroed() };
    let mut ends = BTreeMap::new();
    connection.dump(&Request::new(RTM_GETNEIGH, 0, bytemuck::bytes_of(&header), &[]), |body| {
        let Some((_, entry)) = split::<NeighbourHeader>(body) else { return };
        let Some(mac) = Options(entry).bytes(NDA_LLADDR) else { return };
        let is_plain = find(entry, NDA_PORT).or(find(entry, NDA_VNI)).is_none();
        let remote =
            find_address(entry, NDA_DST).filter(|it| is_plain && !it.is_multicast() && !it.is_unspecified());
        let by = InterfaceIndex { id: find_u32(entry, NDA_IFINDEX).unwrap_or(0) };
        let end = End::new(by, remote.map(Address::from).unwrap_or_default());
        ends.entry(mac).and_modify(|first| *first = End::default()).or_insert(end);
    })?;
    Ok(ends)
}
