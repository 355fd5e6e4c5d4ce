//! The source that the programs give a masqueraded connection.

use std::net::IpAddr;

use nix::libc::{AF_INET, AF_INET6, RTA_DST, RTA_GATEWAY, RTA_OIF, RTM_GETROUTE};
use tidegate_common::{Address, Family, Interface, InterfaceIndex};
use tidegate_core::Tables;

use super::Topology;
use super::call::{self, Request, attribute, find_address, find_u32, split};

/// `struct rtmsg`, which begins with the family and the length of the destination.
type Header = [u8; 12];

impl Topology {
    /// The address of the device that leads to `destination`, or else the node's. `None` without a route.
    pub fn snat_source(&self, tables: &Tables, destination: IpAddr) -> Option<IpAddr> {
        let (exit, gateway) = route_to(destination)?;
        let of_family = |entry: &Interface| if destination.is_ipv4() { entry.ipv4 } else { entry.ipv6 };
        let entries = [exit, InterfaceIndex::NONE].into_iter().filter_map(|it| tables.interfaces.get(&it));
        let first = entries.map(of_family).find(|address| *address != Address::NONE)?;

        let next_hop = gateway.filter(|_| destination.is_ipv4()).unwrap_or(destination);
        let in_subnets = self.routing_tables.source_addresses.iter();
        let matching = in_subnets.filter(|((device, range), _)| *device == exit && range.contains(&next_hop));
        Some(matching.max_by_key(|((_, range), _)| range.prefix_len()).map_or(first.ip(), |(_, it)| *it))
    }
}

/// The device and the gateway.
fn route_to(destination: IpAddr) -> Option<(InterfaceIndex, Option<IpAddr>)> {
    let octets = match destination {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let mut header = Header::default();
    header[0] = if Family::of(destination) == Family::V4 { AF_INET } else { AF_INET6 } as u8;
    header[1] = 8 * octets.len() as u8;
    let answers = call::route(&Request::new(RTM_GETROUTE, 0, &header, &[attribute(RTA_DST, octets)])).ok()?;
    let (_, route) = split::<Header>(answers.first()?)?;
    Some((InterfaceIndex { id: find_u32(route, RTA_OIF)? }, find_address(route, RTA_GATEWAY)))
}
