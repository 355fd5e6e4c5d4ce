//! Asks about routes and rules.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr};

use bytemuck::{Pod, Zeroable};
use nix::libc::{
    AF_INET, AF_INET6, ENODEV, ENOENT, EOPNOTSUPP, RT_TABLE_MAIN, RTA_DST, RTA_GATEWAY, RTA_MULTIPATH,
    RTA_OIF, RTA_PREFSRC, RTA_PRIORITY, RTA_TABLE, RTM_GETROUTE, RTM_GETRULE, RTN_UNICAST,
};
use tidegate_common::{Family, InterfaceIndex};

use crate::host::call::{attributes, find_address, find_text, find_u32, split};
use crate::host::network::Routing;
use crate::host::read_sysctl;
use crate::host::request::{Connection, Request, attribute};
use crate::host::service_routes::message::{LOCAL_TABLE, PORT_TABLES};

// From linux/rtnetlink.h and linux/fib_rules.h.
const RTA_VIA: u16 = 18;
const RTA_ENCAP_TYPE: u16 = 21;
const RTM_F_CLONED: u32 = 0x200;
const FRA_IIFNAME: u16 = 3;
const FRA_FWMARK: u16 = 10;
const FRA_TUN_ID: u16 = 12;
const FRA_TABLE: u16 = 15;
const FRA_FWMASK: u16 = 16;
const FRA_IP_PROTO: u16 = 22;
const FRA_SPORT_RANGE: u16 = 23;
const FRA_DPORT_RANGE: u16 = 24;

/// `struct rtmsg`. A rule's header has the same size, and also begins with the family.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    family: u8,
    destination_length: u8,
    source_length: u8,
    _tos: u8,
    table: u8,
    _protocol_and_scope: [u8; 2],
    kind: u8,
    flags: u32,
}

/// `struct rtnexthop`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Hop {
    length: u16,
    _flags_and_weight: [u8; 2],
    exit: InterfaceIndex,
}

impl Header {
    fn family(&self) -> Option<Family> {
        match self.family.into() {
            AF_INET => Some(Family::V4),
            AF_INET6 => Some(Family::V6),
            _ => None,
        }
    }
}

/// What a route to one address shares with one that replaces it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HostKey {
    pub address: IpAddr,
    pub table: u32,
    pub metric: u32,
}

#[derive(Default)]
pub(super) struct Route {
    pub table: u32,
    pub exits: Vec<InterfaceIndex>,
    /// If it is to one address.
    pub host: Option<HostKey>,
    /// It is a unicast route with no gateway.
    pub is_direct: bool,
    /// It is a unicast route, and not that to link-local addresses, which every device with IPv6 has.
    pub leads_on: bool,
    /// It is to every address, in the main table.
    pub is_default: bool,
    pub encapsulates: bool,
    /// The one that it names, in IPv4.
    pub source: Option<Ipv4Addr>,
}

impl Route {
    pub(super) fn read(body: &[u8]) -> Option<Self> {
        let (header, rest) = split::<Header>(body)?;
        let family = header.family().filter(|_| header.flags & RTM_F_CLONED == 0)?;
        let is_unicast = header.kind == RTN_UNICAST;
        let mut route = Self { table: header.table.into(), is_direct: is_unicast, ..Self::default() };
        let mut metric = 0;
        for (kind, value) in attributes(rest) {
            let number = || value.try_into().map_or(0, u32::from_ne_bytes);
            match kind {
                RTA_TABLE => route.table = number(),
                RTA_PRIORITY => metric = number(),
                RTA_OIF => route.exits.push(InterfaceIndex { id: number() }),
                RTA_PREFSRC => route.source = <[u8; 4]>::try_from(value).ok().map(Ipv4Addr::from),
                RTA_GATEWAY | RTA_VIA => route.is_direct = false,
                RTA_ENCAP_TYPE => route.encapsulates = true,
                RTA_MULTIPATH => route.add_hops(value),
                _ => {}
            }
        }
        let destination = find_address(rest, RTA_DST);
        let is_to_host = header.destination_length == if family == Family::V4 { 32 } else { 128 };
        let is_link_local = matches!(destination, Some(IpAddr::V6(it)) if it.is_unicast_link_local());
        let table = route.table;
        Some(Self {
            host: destination.filter(|_| is_to_host).map(|address| HostKey { address, table, metric }),
            leads_on: is_unicast && !is_link_local,
            is_default: header.destination_length == 0 && table == u32::from(RT_TABLE_MAIN),
            ..route
        })
    }

    fn add_hops(&mut self, mut hops: &[u8]) {
        self.is_direct = false;
        while let Some((hop, _)) = split::<Hop>(hops)
            && let Some(its) = hops.get(size_of::<Hop>()..hop.length.into())
        {
            self.exits.push(hop.exit);
            self.encapsulates |= attributes(its).any(|(kind, _)| kind == RTA_ENCAP_TYPE);
            hops = hops.get(usize::from(hop.length).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// Shows `visitor` a table's routes, or those of them that leave by one device.
pub(super) fn dump(
    connection: &Connection,
    table: u32,
    exit: Option<InterfaceIndex>,
    mut visitor: impl FnMut(Route),
) -> io::Result<()> {
    let mut filters = vec![attribute(RTA_TABLE, table.to_ne_bytes())];
    filters.extend(exit.map(|exit| attribute(RTA_OIF, exit.id.to_ne_bytes())));
    for family in [AF_INET, AF_INET6] {
        let header = Header { family: family as u8, ..Zeroable::zeroed() };
        let request = Request::new(RTM_GETROUTE, 0, bytemuck::bytes_of(&header), &filters);
        match connection.dump(&request, |body| Route::read(body).into_iter().for_each(&mut visitor)) {
            // The table has no route yet, the kernel lacks the family, or the device has gone.
            Err(error) if matches!(error.raw_os_error(), Some(ENOENT | EOPNOTSUPP | ENODEV)) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

/// Notes what the rules select by, and returns the tables that they lead to.
pub(super) fn read_rules(connection: &Connection, routing: &mut Routing) -> io::Result<BTreeSet<u32>> {
    let mut tables = BTreeSet::from([RT_TABLE_MAIN.into()]);
    let hash_policies =
        ["ipv4", "ipv6"].map(|family| read_sysctl(&format!("net.{family}.fib_multipath_hash_policy")));
    routing.by_flow = hash_policies.iter().flatten().any(|policy| policy != "0");
    let note = |body: &[u8]| {
        let Some((header, rest)) = split::<Header>(body) else { return };
        let Some(family) = header.family() else { return };
        let has = |kinds: [u16; 3]| attributes(rest).any(|(kind, _)| kinds.contains(&kind));
        let is_for_own_packets = find_text(rest, FRA_IIFNAME) == Some("lo");
        let is_by_port = !is_for_own_packets && has([FRA_IP_PROTO, FRA_SPORT_RANGE, FRA_DPORT_RANGE]);
        routing.by_port |= is_by_port && family == Family::V4;
        routing.by_flow |= is_by_port;
        routing.by_source |= header.source_length != 0;
        routing.by_fwmark.extend(has([FRA_FWMARK, FRA_FWMASK, FRA_TUN_ID]).then_some(family));
        tables.extend(find_u32(rest, FRA_TABLE));
    };
    match connection.dump(&Request::new(RTM_GETRULE, 0, &[0; size_of::<Header>()], &[]), note) {
        Err(error) if error.raw_os_error() == Some(EOPNOTSUPP) => {}
        outcome => outcome?,
    }
    // The agent's own routes are as many as the Services.
    tables.retain(|table| ![0, LOCAL_TABLE].contains(table) && !PORT_TABLES.contains(table));
    Ok(tables)
}
