//! Asks about devices and their addresses.
//!
//! Only the attributes that we use are read. A decoder that gives up on one that it does not know would make a
//! device look deleted.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use nix::libc::{
    AF_INET, AF_INET6, ARPHRD_ETHER, ARPHRD_IPGRE, ARPHRD_LOOPBACK, ARPHRD_NONE, ARPHRD_PPP, ARPHRD_SIT,
    ARPHRD_TUNNEL, ARPHRD_TUNNEL6, EINVAL, ENODEV, IFA_ADDRESS, IFA_F_DADFAILED, IFA_F_DEPRECATED,
    IFA_F_SECONDARY, IFA_F_TENTATIVE, IFA_LOCAL, IFF_UP, IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_DATA,
    IFLA_INFO_KIND, IFLA_LINK, IFLA_LINK_NETNSID, IFLA_LINKINFO, IFLA_MASTER, IFLA_MTU, IFLA_QDISC,
    IFLA_TARGET_NETNSID, RT_SCOPE_HOST, RT_SCOPE_LINK, RT_SCOPE_UNIVERSE, RTM_GETADDR, RTM_GETLINK,
};
use tidegate_common::InterfaceIndex;

use super::upper;
use crate::host::call::{find, find_address, find_text, find_u32, link_request, split};
use crate::host::network::{Kind, Link, Peer};
use crate::host::request::{Connection, Request, attribute};

// From linux/if_arp.h, linux/if_link.h and linux/if_addr.h.
const ARPHRD_RAWIP: u16 = 519;
const ARPHRD_IP6GRE: u16 = 823;
const IFLA_BR_VLAN_FILTERING: u16 = 7;
const IFLA_VRF_TABLE: u16 = 1;
const IFA_TARGET_NETNSID: u16 = 10;

const BARE_IP: [u16; 8] = [
    ARPHRD_NONE,
    ARPHRD_PPP,
    ARPHRD_RAWIP,
    ARPHRD_TUNNEL,
    ARPHRD_TUNNEL6,
    ARPHRD_SIT,
    ARPHRD_IPGRE,
    ARPHRD_IP6GRE,
];

/// A dump that a change interrupted may miss entries, so it is repeated, but not for ever.
const MOST_DUMPS: usize = 16;

/// `struct ifinfomsg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct LinkHeader {
    pub family: u8,
    _pad: u8,
    layer: u16,
    pub index: InterfaceIndex,
    flags: u32,
    _changed: u32,
}

/// `struct ifaddrmsg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct AddressHeader {
    family: u8,
    prefix_length: u8,
    flags: u8,
    scope: u8,
    pub index: InterfaceIndex,
}

impl LinkHeader {
    pub(super) fn is_up(&self) -> bool {
        self.flags & IFF_UP as u32 != 0
    }
}

/// Adds to `indexes` every device's, and perhaps those of some that have just gone.
pub(super) fn list(connection: &Connection, indexes: &mut BTreeSet<InterfaceIndex>) -> io::Result<()> {
    let mut note = |body: &[u8]| indexes.extend(split::<LinkHeader>(body).map(|(header, _)| header.index));
    for _ in 0..MOST_DUMPS {
        if connection.dump_consistently(&link_request(RTM_GETLINK, 0, 0, &[]), &mut note)? {
            break;
        }
    }
    Ok(())
}

/// Without its addresses and routes. `None` only if the kernel says that there is no such device.
pub(super) fn query(connection: &Connection, index: InterfaceIndex) -> io::Result<Option<Link>> {
    let mut link = None;
    match connection.ask(&link_request(RTM_GETLINK, 0, index.id, &[]), 0, |body| link = read(body)) {
        Err(error) if error.raw_os_error() == Some(ENODEV) => Ok(None),
        outcome => outcome.and(link.map(Some).ok_or_else(|| io::Error::other("the answer is unreadable"))),
    }
}

/// The MAC address of a veth's far end, unless that passes frames on for another, as to a virtual machine.
pub(super) fn peer_mac(connection: &Connection, peer: Peer) -> io::Result<Option<[u8; 6]>> {
    let namespace = attribute(IFLA_TARGET_NETNSID, peer.namespace.to_ne_bytes());
    let mut mac = None;
    let note = |body: &[u8]| mac = read(body).filter(|it| it.controller.is_none()).and_then(|it| it.mac);
    match connection.ask(&link_request(RTM_GETLINK, 0, peer.index, &namespace), 0, note) {
        // The device or its namespace is on its way out.
        Err(error) if matches!(error.raw_os_error(), Some(ENODEV | EINVAL)) => Ok(None),
        outcome => outcome.map(|()| mac),
    }
}

/// The other end of a veth that has both in this namespace.
pub(super) fn twin(attributes: &[u8]) -> Option<InterfaceIndex> {
    let kind = find_text(find(attributes, IFLA_LINKINFO)?, IFLA_INFO_KIND)?;
    let is_here = kind == "veth" && find(attributes, IFLA_LINK_NETNSID).is_none();
    find_u32(attributes, IFLA_LINK).filter(|&id| is_here && id != 0).map(|id| InterfaceIndex { id })
}

fn read(body: &[u8]) -> Option<Link> {
    let (header, attributes) = split::<LinkHeader>(body)?;
    let name = find(attributes, IFLA_IFNAME)?.split(|&byte| byte == 0).next()?;
    let mac = find(attributes, IFLA_ADDRESS).filter(|_| header.layer == ARPHRD_ETHER);
    let mac = mac.and_then(|mac| mac.try_into().ok());
    let kind = match header.layer {
        ARPHRD_LOOPBACK => Kind::Stub,
        layer if BARE_IP.contains(&layer) => Kind::Tunnel,
        _ if mac.is_none() => Kind::Foreign,
        _ => ethernet_kind(attributes),
    };
    Some(Link {
        name: String::from_utf8_lossy(name).into(),
        kind,
        is_up: header.is_up(),
        mtu: find_u32(attributes, IFLA_MTU).unwrap_or(0),
        mac,
        controller: find_u32(attributes, IFLA_MASTER).map(|id| InterfaceIndex { id }),
        upper: upper::read(attributes),
        is_backup: upper::is_backup(attributes),
        is_shaped: matches!(kind, Kind::Veth(_))
            && find_text(attributes, IFLA_QDISC).is_some_and(|it| !["noqueue", "noop"].contains(&it)),
        ..Link::default()
    })
}

fn ethernet_kind(attributes: &[u8]) -> Kind {
    let details = find(attributes, IFLA_LINKINFO).unwrap_or_default();
    let options = find(details, IFLA_INFO_DATA).unwrap_or_default();
    let namespace = find_u32(attributes, IFLA_LINK_NETNSID).map(u32::cast_signed);
    let other = find_u32(attributes, IFLA_LINK);
    match find_text(details, IFLA_INFO_KIND) {
        None => Kind::Physical,
        Some("vlan") if namespace.is_none() => Kind::Vlan(InterfaceIndex { id: other.unwrap_or(0) }),
        Some("veth") => Kind::Veth(namespace.zip(other).map(|(namespace, index)| Peer { namespace, index })),
        Some("vxlan" | "geneve" | "gretap" | "ip6gretap") => Kind::Tunnel,
        Some("bridge") => Kind::Bridge { filters_vlans: find(options, IFLA_BR_VLAN_FILTERING) == Some(&[1]) },
        Some("bond") => Kind::Bond,
        Some("vrf") => Kind::Vrf { table: find_u32(options, IFLA_VRF_TABLE).unwrap_or(0) },
        Some("ipvlan") if namespace.is_none() => Kind::Alias,
        Some("dummy" | "ifb" | "macvtap" | "ipvtap") => Kind::Stub,
        Some(_) => Kind::Stacked,
    }
}

/// An address that is neither a loopback nor a link-local one.
pub(super) struct Assigned {
    header: AddressHeader,
    pub address: IpAddr,
}

impl Assigned {
    fn read(body: &[u8]) -> Option<Self> {
        let (header, attributes) = split::<AddressHeader>(body)?;
        // On a point-to-point link the second is the far end's.
        let address = find_address(attributes, IFA_LOCAL).or(find_address(attributes, IFA_ADDRESS))?;
        let is_link_scoped = [RT_SCOPE_LINK, RT_SCOPE_HOST].contains(&header.scope);
        (!address.is_loopback() && (address.is_ipv4() || !is_link_scoped)).then_some(Self { header, address })
    }

    pub(super) fn device(&self) -> u32 {
        self.header.index.id
    }

    /// If the kernel would pick it as a source.
    pub(super) fn subnet(&self) -> Option<IpNet> {
        let is_source = !self.is_second_choice() && self.header.scope == RT_SCOPE_UNIVERSE;
        IpNet::new(self.address, self.header.prefix_length).ok().filter(|_| is_source)
    }

    fn is_second_choice(&self) -> bool {
        u32::from(self.header.flags)
            & (IFA_F_SECONDARY | IFA_F_DEPRECATED | IFA_F_DADFAILED | IFA_F_TENTATIVE)
            != 0
    }
}

/// Whose addresses to read.
#[derive(Clone, Copy)]
pub(super) enum Holder {
    Device(InterfaceIndex),
    Namespace(i32),
}

/// Those that the kernel prefers as a source come first.
pub(super) fn addresses(connection: &Connection, holder: Holder) -> io::Result<Vec<Assigned>> {
    let mut all = addresses_in(AF_INET as u8, connection, holder)?;
    all.extend(addresses_in(AF_INET6 as u8, connection, holder)?);
    all.sort_by_key(Assigned::is_second_choice);
    Ok(all)
}

fn addresses_in(family: u8, connection: &Connection, holder: Holder) -> io::Result<Vec<Assigned>> {
    let (index, namespace) = match holder {
        Holder::Device(index) => (index, None),
        Holder::Namespace(id) => {
            (InterfaceIndex::NONE, Some(attribute(IFA_TARGET_NETNSID, id.to_ne_bytes())))
        }
    };
    let header = AddressHeader { family, index, ..Zeroable::zeroed() };
    let request = Request::new(RTM_GETADDR, 0, bytemuck::bytes_of(&header), namespace.as_slice());
    for _ in 0..MOST_DUMPS {
        let mut found = Vec::new();
        // A kernel without IPv6 answers with the other families.
        let note = |body: &[u8]| found.extend(Assigned::read(body).filter(|it| it.header.family == family));
        if connection.dump_consistently(&request, note)? {
            return Ok(found);
        }
    }
    Err(io::Error::other("the addresses keep changing while they are read"))
}
