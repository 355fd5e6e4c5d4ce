//! Which hooks an interface gets. A Service is served on every device that it can arrive on.

use std::collections::BTreeSet;
use std::net::IpAddr;

use tidegate_common::{Interface, InterfaceIndex};
pub use tidegate_core::model::Role;

use super::network::{Identity, Kind, Link, Network};

/// The directions that are hooked. br_netfilter sees a frame before its bridge does, so what enters by a
/// bridge is translated at the port, and what leaves at the bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sides {
    Both,
    Ingress,
    Egress,
}

/// An interface that gets hooks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub name: String,
    pub identity: Identity,
    pub role: Role,
    pub sides: Sides,
    /// An uplink with a default route or the Node's address, or one that `--uplink` names.
    pub is_primary: bool,
    pub is_veth: bool,
    pub(crate) stacking: Stacking,
    pub mtu: u32,
    /// The bridge that it is a port of.
    pub bridge: Option<InterfaceIndex>,
    pub(super) stack_reason: Option<&'static str>,
    pub(super) entry: Interface,
}

/// How a device stands to those above and below it, which decides about XDP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stacking {
    /// A NIC, or a bond of NICs.
    pub is_physical: bool,
    /// Those of a bond.
    pub members: Option<Vec<InterfaceIndex>>,
    /// That of a VLAN, if it is an uplink too.
    pub carrier: Option<InterfaceIndex>,
    /// It carries VLANs, and takes their tags off before XDP runs.
    pub hides_vlans: bool,
    /// It, or a VLAN on it, has an address or a route.
    pub is_routed: bool,
    /// A VLAN on it is a [primary](Device::is_primary) uplink.
    pub carries_primary: bool,
}

impl Device {
    pub fn is_bond(&self) -> bool {
        self.stacking.members.is_some()
    }

    /// Why some connections that this uplink could forward by itself go through the node's stack.
    pub fn stack_reason(&self) -> Option<&'static str> {
        self.stack_reason
    }
}

/// What decides a link's role.
pub(super) struct RoleContext<'a> {
    pub network: &'a Network,
    pub named_uplinks: &'a [String],
    pub status_addresses: &'a [IpAddr],
    pub before: &'a dyn Fn(InterfaceIndex) -> Option<&'a Device>,
    pub known_pods: &'a BTreeSet<InterfaceIndex>,
}

impl RoleContext<'_> {
    /// While its link exists, an uplink stays one.
    pub(super) fn role(&self, index: InterfaceIndex, link: &Link) -> Option<(Role, Sides)> {
        if index == InterfaceIndex::LOOPBACK {
            return Some((Role::Loopback, Sides::Egress));
        }
        if self.is_pod(index, link) {
            return Some((Role::Pod, Sides::Both));
        }
        if let Some((bridge_index, bridge)) = self.network.bridge_of(link) {
            let role = if link.kind == Kind::Tunnel { Role::Tunnel } else { Role::Uplink };
            let is_served = link.kind != Kind::Stub && self.role(bridge_index, bridge).is_some();
            return is_served.then_some((role, Sides::Ingress));
        }
        let is_primary = self.is_primary(index, link);
        let was_hooked = (self.before)(index).is_some_and(|device| device.bridge.is_none());
        let is_other_way_in = self.named_uplinks.is_empty() && (was_hooked || self.is_way_in(index, link));
        match link.kind {
            Kind::Tunnel if !is_primary => Some((Role::Tunnel, Sides::Both)),
            _ if !is_primary && !is_other_way_in => None,
            _ if self.named_uplinks.is_empty() && self.is_enslaved(link) => None,
            // It may take a tag off a frame that its port had to let pass.
            Kind::Bridge { filters_vlans: false } => Some((Role::Uplink, Sides::Egress)),
            _ => Some((Role::Uplink, Sides::Both)),
        }
    }

    pub(super) fn stacking(&self, index: InterfaceIndex, link: &Link) -> Stacking {
        let links = &self.network.links;
        let vlans = Vec::from_iter(links.iter().filter(|(_, it)| it.kind == Kind::Vlan(index)));
        let members = (link.kind == Kind::Bond).then(|| Vec::from_iter(self.network.members(index)));
        let nics = members.clone().unwrap_or(vec![(&index, link)]);
        let is_uplink = |it: &_| links.get(it).is_some_and(|link| self.role(*it, link).is_some());
        Stacking {
            is_physical: nics.iter().all(|(_, it)| it.kind == Kind::Physical),
            members: members.map(|members| members.into_iter().map(|(&index, _)| index).collect()),
            carrier: if let Kind::Vlan(carrier) = link.kind { Some(carrier).filter(is_uplink) } else { None },
            hides_vlans: !vlans.is_empty() && nics.iter().any(|(_, it)| it.hides_tags),
            is_routed: link.is_routed() || vlans.iter().any(|(_, it)| it.is_routed()),
            carries_primary: vlans.iter().any(|&(&index, it)| self.is_primary(index, it)),
        }
    }

    pub(super) fn is_primary(&self, index: InterfaceIndex, link: &Link) -> bool {
        if self.named_uplinks.is_empty() {
            self.leads_out(index, link)
        } else {
            let is_named = |link: &Link| self.named_uplinks.contains(&link.name);
            // What comes in by a port leaves by its bridge, so that to name one is to name both.
            let mut ports = self.network.members(index);
            is_named(link)
                || matches!(link.kind, Kind::Bridge { .. }) && ports.any(|(_, port)| is_named(port))
        }
    }

    fn is_pod(&self, index: InterfaceIndex, link: &Link) -> bool {
        // A veth whose other end has moved since was only on its way to a pod.
        let was_uplink = (self.before)(index).is_some_and(|it| {
            it.role == Role::Uplink && it.name == link.name && it.identity.has_peer_of(link)
        });
        let has_joined_bridge = was_uplink && link.controller.is_some();
        let looks_so = link.peer().is_some() && !has_joined_bridge && !self.leads_out(index, link);
        // No route or address may make an uplink of a pod's veth: that would lift its policy.
        let is_known = matches!(link.kind, Kind::Veth(_)) && self.known_pods.contains(&index);
        (looks_so || is_known) && !self.named_uplinks.contains(&link.name)
    }

    fn leads_out(&self, index: InterfaceIndex, link: &Link) -> bool {
        let has_node_address = link.addresses.iter().any(|address| self.status_addresses.contains(address));
        match link.kind {
            _ if (self.before)(index).is_some_and(|device| device.is_primary) => true,
            Kind::Stub | Kind::Vrf { .. } | Kind::Alias => false,
            // Overlays often borrow the node's address.
            Kind::Tunnel => link.has_default_route,
            // Some CNIs put the node's address on every pod's veth.
            Kind::Veth(_) if !link.routed.is_empty() => link.has_default_route,
            _ => link.has_default_route || has_node_address,
        }
    }

    /// A card needs no address for that: it answers ARP for the node's other addresses, and for MetalLB's.
    fn is_way_in(&self, index: InterfaceIndex, link: &Link) -> bool {
        match link.kind {
            Kind::Stub | Kind::Vrf { .. } | Kind::Alias => false,
            Kind::Foreign => link.is_routed(),
            // A bridge of pods alone is served at their veths.
            Kind::Bridge { .. } => {
                let mut ports = self.network.members(index);
                link.is_routed()
                    && ports.any(|(&index, port)| port.kind != Kind::Stub && !self.is_pod(index, port))
            }
            _ => link.is_up,
        }
    }

    /// The frames of a bond's or a switch's port reach the stack by that device.
    fn is_enslaved(&self, link: &Link) -> bool {
        let controller = link.controller.and_then(|index| self.network.links.get(&index));
        controller.is_some_and(|controller| !matches!(controller.kind, Kind::Vrf { .. }))
    }
}
