//! The kinds of pod network, and the settings of a strict host that come with them.

use std::sync::Arc;

use anyhow::{Context, Result};
use tidegate_common::Family;

use crate::address::{Node, PODS, Range, in_family};
use crate::cluster::bring_up;
use crate::process::output_for;
use crate::tun::TunPair;
use crate::{Netns, UPLINK};

/// The device that carries pods' traffic between nodes, where that is not the uplink.
pub const OVERLAY: &str = "overlay";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    /// The `ptp` plugin, with routes between the nodes, as in kind.
    Routed,
    /// The `bridge` plugin, with routes between the nodes. Netfilter does not see what is bridged.
    Bridged,
    /// The same, with br_netfilter.
    BridgedWithNetfilter,
    /// The `bridge` plugin with br_netfilter, and VXLAN between the nodes, as in Flannel.
    Vxlan,
    /// The `ptp` plugin, and a device without Ethernet headers between the nodes, as with WireGuard.
    Tun,
}

impl Network {
    pub fn is_overlay(self) -> bool {
        matches!(self, Self::Vxlan | Self::Tun)
    }

    pub(crate) fn plugin(self) -> &'static str {
        if matches!(self, Self::Routed | Self::Tun) { "ptp" } else { "bridge" }
    }

    pub(crate) fn mtu(self) -> u16 {
        if self.is_overlay() { 1450 } else { 1500 }
    }

    /// Returns what must be kept for the network to work.
    pub(crate) fn set_up(self, nodes: [Arc<Netns>; 2]) -> Result<Option<TunPair>> {
        let tun = (self == Self::Tun).then(|| TunPair::new(OVERLAY, nodes.clone())).transpose()?;
        for (netns, (node, other)) in nodes.iter().zip([(Node::A, Node::B), (Node::B, Node::A)]) {
            harden(netns)?;
            filter_bridges(netns, matches!(self, Self::BridgedWithNetfilter | Self::Vxlan))?;
            if self == Self::Vxlan {
                let ends = format!("local {} remote {}", node.address(), other.address());
                netns.ip(&format!("link add {OVERLAY} type vxlan id 1 dstport 4789 dev {UPLINK} {ends}"))?;
            }
            if self.is_overlay() {
                self.route_by_overlay(netns, node, other)?;
            }
        }
        Ok(tun)
    }

    /// Each end has the first address of its node's pod range.
    fn route_by_overlay(self, netns: &Netns, node: Node, other: Node) -> Result<()> {
        let mut lines = vec![format!("link set {OVERLAY} mtu {}", self.mtu())];
        lines.extend(bring_up(OVERLAY, Range(node.pods().host(0), 32)));
        for family in Family::ALL {
            let (pods, gateway) = (other.pods().cidr(family), in_family(family, other.pods().host(0)));
            lines.push(format!("route delete {pods}"));
            lines.push(format!("route add {pods} via {gateway} dev {OVERLAY} onlink"));
        }
        netns.ip_batch(&lines)
    }
}

/// Strict reverse path filters, a firewall that drops what conntrack calls invalid, and the rule by which
/// CNIs keep the plugins' masquerade off traffic between pods.
fn harden(node: &Netns) -> Result<()> {
    node.sysctl("net.ipv4.conf.all.rp_filter", "1")?;
    for (family, program) in [(Family::V4, "iptables-restore"), (Family::V6, "ip6tables-restore")] {
        let pods = PODS.cidr(family);
        let mut rules = format!("*nat\n-A POSTROUTING -s {pods} -d {pods} -j RETURN\nCOMMIT\n*filter\n");
        for chain in ["INPUT", "FORWARD", "OUTPUT"] {
            rules += &format!("-A {chain} -m conntrack --ctstate INVALID -j DROP\n");
        }
        rules += "COMMIT\n";
        if family == Family::V6 {
            // IPv6 has no sysctl for it. These are firewalld's rules.
            rules += "*mangle\n-A PREROUTING -p ipv6-icmp --icmpv6-type neighbour-solicitation -j ACCEPT\n\
                      -A PREROUTING -m rpfilter --invert -j DROP\nCOMMIT\n";
        }
        output_for(&mut node.command(program), &rules)?;
    }
    Ok(())
}

fn filter_bridges(node: &Netns, on: bool) -> Result<()> {
    if !on && !node.run(|| std::fs::exists("/proc/sys/net/bridge"))? {
        return Ok(());
    }
    for tables in ["iptables", "ip6tables"] {
        node.sysctl(&format!("net.bridge.bridge-nf-call-{tables}"), if on { "1" } else { "0" })
            .context("this network needs `modprobe br_netfilter`")?;
    }
    Ok(())
}
