//! Tidegate beside the real CNI plugins, on strict hosts, and on links that are unusual or change.

mod big_packets;
mod bystanders;
mod loopback;
mod own_connections;
mod plugins;
mod rolling_update;
mod routing;
mod uplinks;
mod xdp_fallback;

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::{Range, SERVICES, in_family};
use tidegate_lab::objects::{self, Edit, Port, endpoint, manifest};
use tidegate_lab::{Cluster, Family, Host, Netns, Network, SILENCE, TIMEOUT, Transport, Xdp, eventually};
use tidegate_scenarios::Lab;

pub use self::big_packets::exchange_datagram;

const WEB: &str = "
pods:
  client: {node: a}
  near: {node: a, labels: {app: web}}
  far: {node: b, labels: {app: web}}
services:
  local: {type: LoadBalancer, ports: ['80:8080', '90:9000/udp'], backends: [near]}
  remote: {type: LoadBalancer, ports: ['80:8080', '90:9000/udp'], backends: [far]}
";

/// For a link beside the wire.
const SIDE_LINK: Range = Range(Ipv4Addr::new(192, 168, 101, 0), 24);

/// A lab with [`WEB`] in force.
fn web_lab(network: Network, xdp: Xdp) -> Result<Lab> {
    let mut lab = Lab::on(Cluster::with_network(xdp, network)?)?;
    lab.play(WEB)?;
    Ok(lab)
}

/// Runs one `ip` command for each family.
fn in_both_families(netns: &Netns, command: impl Fn(Family) -> String) -> Result<()> {
    netns.ip_batch(&Family::ALL.map(command))
}

/// A second default route, by way of [`SIDE_LINK`], makes its device an uplink.
fn add_default_route(node: &Netns) -> Result<()> {
    in_both_families(node, |family| {
        format!("route add default via {} metric 2000", in_family(family, SIDE_LINK.host(2)))
    })
}

/// A Service in each family with an external IP, and a backend that need not be a pod.
fn service_at(external_ip: Ipv4Addr, port: u16, backend: Ipv4Addr) -> String {
    let ports = Port::tcp(port).and_udp();
    manifest(Family::ALL.into_iter().flat_map(|family| {
        let name = format!("beyond-v{}", family as u8);
        let service = objects::service(&name, [in_family(family, SERVICES.host(99))], &ports)
            .with("spec.externalIPs", [in_family(family, external_ip)]);
        [service, objects::slice(&name, family, &ports, [endpoint(in_family(family, backend), None)])]
    }))
}

/// Waits until the NodePorts of [`WEB`] answer at `address`. From then on, no request may be lost.
fn node_ports_serve(lab: &Lab, client: &Host, address: Ipv4Addr) -> Result<()> {
    for (service, backend) in [("local@node-a", "near"), ("remote@node-a", "far")] {
        for family in Family::ALL {
            let target = (in_family(family, address), lab.target(service, 80, family)?.port()).into();
            let ask = |transport, wait| {
                let answer = client.ask(transport, target, wait)?.answer();
                answer.with_context(|| format!("{} -> {service} at {target}, {transport:?}", client.name))
            };
            eventually(|| ask(Transport::Udp, SILENCE))?;
            for transport in [Transport::Udp, Transport::Tcp] {
                assert_eq!(ask(transport, TIMEOUT)?.server, backend);
            }
            transfer(client, target)?;
        }
    }
    Ok(())
}

/// Sends many full-sized segments each way.
pub fn transfer(client: &Host, target: std::net::SocketAddr) -> Result<()> {
    let mut data = vec![0; 1 << 19];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let path = format!("transfer from {} to {target}", client.name);
    let echoed = client.open(Transport::Tcp, None, target)?.echo(&data).context(path.clone())?;
    ensure!(echoed == data, "{path}: the data changed");
    Ok(())
}
