//! Two nodes with many tunnels between them, and a Service behind each.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use tidegate_lab::address::{Node, SERVICES, in_family, twins};
use tidegate_lab::objects::{self, Port, endpoint, manifest};
use tidegate_lab::{Cluster, Family, Host, UPLINK, Xdp, output_of};
use tidegate_scenarios::Lab;

pub const FAR_MAC: &str = "02:00:00:00:0b:0b";
const MACS: [&str; 2] = ["02:00:00:00:0a:0a", FAR_MAC];
const FIRST_NODE_PORT: u16 = 31_000;

#[derive(Clone, Copy, Debug)]
pub struct Tunnel {
    pub is_vxlan: bool,
    pub underlay: Family,
    pub has_local: bool,
    /// For `ip link add`. An IPIP tunnel with none is `tunl0`.
    pub options: &'static str,
}

impl Tunnel {
    pub const fn vxlan(options: &'static str) -> Self {
        Self { is_vxlan: true, underlay: Family::V4, has_local: true, options }
    }

    pub fn families(&self) -> &'static [Family] {
        if self.is_vxlan { &Family::ALL } else { &[Family::V4] }
    }
}

pub struct Site {
    pub lab: Lab,
    _backends: Vec<Host>,
}

impl Site {
    pub fn new(tunnels: &[Tunnel]) -> Result<Self> {
        let (cluster, mut backends, mut objects) = (Cluster::new(Xdp::Native)?, Vec::new(), Vec::new());
        for (number, tunnel) in (0..).zip(tunnels) {
            add_tunnel(&cluster, number, tunnel)?;
            let (name, backend) = (format!("behind-{number}"), address(number, Node::B, 5));
            backends.push(cluster.add_node_host(&name, Node::B, backend)?);
            let ports = Port::tcp(80).node_port(FIRST_NODE_PORT + u16::from(number)).and_udp();
            objects.push(objects::service(&name, twins(SERVICES.host(150 + number)), &ports));
            let slice =
                |family| objects::slice(&name, family, &ports, [endpoint(in_family(family, backend), None)]);
            objects.extend(Family::ALL.map(slice));
        }
        let mut lab = Lab::on(cluster)?;
        lab.save("tunnels.yaml", &manifest(objects))?;
        lab.play("{}")?;
        Ok(Self { lab, _backends: backends })
    }

    pub fn frontend(&self, number: u8, family: Family) -> SocketAddr {
        (in_family(family, Node::A.address()), FIRST_NODE_PORT + u16::from(number)).into()
    }
}

/// Each end of a tunnel has a /24 of its own.
pub fn address(number: u8, node: Node, host: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 100 + node as u8, number, host)
}

/// As flannel and Calico do it: with a gateway that is `onlink`, and for VXLAN a permanent neighbour and FDB entry.
fn add_tunnel(cluster: &Cluster, number: u8, tunnel: &Tunnel) -> Result<()> {
    for (node, other) in [(Node::A, Node::B), (Node::B, Node::A)] {
        let (netns, options) = (&cluster.node(node).netns, tunnel.options);
        let [local, remote] = [node, other].map(|it| in_family(tunnel.underlay, it.address()));
        let local = if tunnel.has_local { format!("local {local}") } else { String::new() };
        let (mut name, [own_mac, far_mac]) =
            (format!("tunnel{number}"), [node, other].map(|it| MACS[it as usize]));
        if tunnel.is_vxlan {
            // Devices with a receive option of their own cannot share a socket.
            let port =
                8472 + if options.contains("gbp") || options.contains("rx") { u16::from(number) } else { 0 };
            let id = u32::from(number) * 0x01_0203 + 1;
            netns.ip(&format!("link add {name} up address {own_mac} type vxlan id {id} dstport {port} dev {UPLINK} {local} {options}"))?;
            output_of(
                netns.command("bridge").args(format!("fdb add {far_mac} dev {name} dst {remote}").split(' ')),
            )?;
        } else if options.is_empty() {
            // Asking for a device of this kind loads the module.
            netns.ip_batch(
                &["link add loader type ipip remote 192.0.2.1", "link delete loader", "link set tunl0 up"]
                    .map(String::from),
            )?;
            name = "tunl0".into();
        } else {
            netns.ip(&format!("link add {name} up type ipip remote {remote} {local} {options}"))?;
        }
        for &family in tunnel.families() {
            let [own, far, backend] = [(node, 1), (other, 1), (other, 5)]
                .map(|(at, host)| in_family(family, address(number, at, host)));
            let gateway = if tunnel.is_vxlan { far } else { remote };
            let mut lines = vec![format!("address add {own} dev {name}")];
            lines.extend(tunnel.is_vxlan.then(|| format!("neighbour add {far} dev {name} lladdr {far_mac}")));
            let target = if node == Node::A { backend } else { far };
            let via = if target == gateway { String::new() } else { format!("via {gateway} onlink") };
            lines.push(format!("route add {target} dev {name} {via}"));
            netns.ip_batch(&lines)?;
        }
    }
    Ok(())
}
