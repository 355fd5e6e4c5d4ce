//! What XDP must know of the node's bonds, VLANs and tunnels.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use tidegate_common::routing::hazard;
use tidegate_common::upper::{End, Selector, Station, Upper, kind};
use tidegate_common::{Address, Family, InterfaceIndex};

use super::network::{Kind, Link, Network};
use super::{Device, Role};

/// The entries of the three maps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct UpperTables {
    pub devices: BTreeMap<InterfaceIndex, Upper>,
    pub arrivals: BTreeMap<Selector, End>,
    pub tunnel_ends: BTreeMap<Station, End>,
}

impl UpperTables {
    pub(super) fn of(network: &Network, devices: &BTreeMap<InterfaceIndex, Device>) -> Self {
        let mut tables = Self::default();
        // A tunnel's own packets may be marked or encrypted, and a VRF binds its socket.
        let has_vrf = network.links.values().any(|link| matches!(link.kind, Kind::Vrf { .. }));
        let are_tunnels_plain =
            network.routing.by_fwmark.is_empty() && network.routing.ipsec.is_empty() && !has_vrf;
        for (&index, device) in
            devices.iter().filter(|(_, it)| matches!(it.role, Role::Uplink | Role::Tunnel))
        {
            let link = &network.links[&index];
            for &member in device.stacking.members.iter().flatten() {
                let bond = if network.links[&member].is_backup { InterfaceIndex::NONE } else { index };
                tables.add_arrival(Selector::new(kind::PLAIN, member, 0, 0), End::new(bond, Address::NONE));
            }
            let mut upper = link
                .upper
                .filter(|it| link.is_up && (are_tunnels_plain || !it.is_tunnel()))
                .unwrap_or_default();
            if upper.kind != kind::PLAIN {
                tables.add_arrival(selector(&upper), End::new(index, upper.local));
            }
            if upper.is_tunnel() {
                tables
                    .tunnel_ends
                    .extend(link.fdb.iter().map(|(&mac, &end)| (Station::new(index, mac), end)));
            } else {
                upper.local = only_source(link).map(Address::from).unwrap_or_default();
            }
            tables.devices.insert(index, upper);
        }
        tables
    }

    /// The kernel has more to tell two tunnels apart by.
    fn add_arrival(&mut self, selector: Selector, end: End) {
        self.arrivals.entry(selector).and_modify(|first| *first = End::default()).or_insert(end);
    }

    pub(super) fn hazards(&self) -> u32 {
        let bit =
            |it: &Selector| if it.kind == kind::PLAIN.into() { hazard::BONDS } else { hazard::UPPER_DEVICES };
        self.arrivals.keys().map(bit).fold(0, |all, one| all | one)
    }
}

fn selector(upper: &Upper) -> Selector {
    match upper.kind {
        kind::VLAN => Selector::new(kind::VLAN, upper.lower, upper.id, upper.port),
        kind::VXLAN => Selector::vxlan(
            upper.local != Address::NONE && upper.local.family() == Family::V6,
            upper.id,
            upper.port,
        ),
        _ => Selector::new(kind::IPIP, InterfaceIndex::NONE, upper.remote.words()[3], 0),
    }
}

/// The IPv4 address that the kernel gives its own packets by this device, if that is the same on every route. No
/// gateway lies in a /32, so such an address is the choice only if there is no other.
fn only_source(link: &Link) -> Option<IpAddr> {
    let subnets = || link.subnets.iter().filter(|it| it.addr().is_ipv4());
    let has_wider = subnets().any(|it| it.prefix_len() < 32);
    let own = subnets().filter(|it| !has_wider || it.prefix_len() < 32).map(|it| it.addr());
    let sources = BTreeSet::from_iter(own.chain(link.route_sources.iter().map(|&it| it.into())));
    sources.first().copied().filter(|_| sources.len() == 1)
}
