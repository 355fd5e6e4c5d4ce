//! VXLAN as flannel sets it up, between the nodes and to the outside host, which stands for further nodes.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use tidegate_lab::address::{Node, OUTSIDE, Range};
use tidegate_lab::{Cluster, OVERLAY, UPLINK, output_of};
use tidegate_packets::craft::{NODE_MAC, ROUTER_MAC, udp_with};

pub const PORT: u16 = 8472;
pub const MTU: u32 = 1450;
/// The pods behind the outside host.
pub const BEYOND: Range = Range(Ipv4Addr::new(10, 244, 8, 0), 24);
const VNI: u8 = 1;

pub fn add(cluster: &Cluster) -> Result<()> {
    // Node A and the outside host have the MAC addresses of crafted frames.
    let ends = [
        (cluster.node(Node::A), Node::A.pods(), NODE_MAC),
        (cluster.node(Node::B), Node::B.pods(), [2, 0, 0, 0, 0, 3]),
        (&cluster.outside, BEYOND, ROUTER_MAC),
    ];
    let ends = ends.map(|(host, pods, mac)| (host, pods.0, mac.map(|byte| format!("{byte:02x}")).join(":")));
    for (host, own, mac) in &ends {
        let vxlan = format!("vxlan id {VNI} local {} dev {UPLINK} dstport {PORT} nolearning", host.address);
        host.netns.ip(&format!("link add {OVERLAY} up address {mac} type {vxlan}"))?;
        host.netns.ip(&format!("address add {own} dev {OVERLAY}"))?;
        for (far, pods, mac) in ends.iter().filter(|(_, pods, _)| pods != own) {
            host.netns.ip(&format!("neighbour add {pods} dev {OVERLAY} lladdr {mac}"))?;
            // Two halves beat the route by the wire, which stays.
            for half in [0, 128].map(|last| Range(*pods, 24).host(last)) {
                host.netns.ip(&format!("route add {half}/25 via {pods} dev {OVERLAY} onlink"))?;
            }
            let entry = format!("fdb add {mac} dev {OVERLAY} dst {} permanent", far.address);
            output_of(host.netns.command("bridge").args(entry.split(' ')))?;
        }
    }
    Ok(())
}

pub fn remove(cluster: &Cluster) -> Result<()> {
    let hosts = [cluster.node(Node::A), cluster.node(Node::B), &cluster.outside];
    hosts.into_iter().try_for_each(|host| host.netns.ip(&format!("link delete {OVERLAY}")).map(drop))
}

/// As the outside host would send the frame to node A.
pub fn encapsulate(frame: &[u8], source_port: u16) -> Vec<u8> {
    let (from, to) = (SocketAddr::from((OUTSIDE, source_port)), SocketAddr::from((Node::A.address(), PORT)));
    udp_with(from, to, &[&[8, 0, 0, 0, 0, 0, VNI, 0], frame].concat()).frame()
}
