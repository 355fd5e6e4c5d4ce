//! Direct server return on strict hosts, routed and through overlays.

use std::net::UdpSocket;
use std::thread;

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::{LOAD_BALANCERS, Node, OUTSIDE, SERVICES};
use tidegate_lab::objects::{self, Edit, Port, endpoint, manifest};
use tidegate_lab::{Cluster, Family, Network, SILENCE, TIMEOUT, Transport, Xdp, output_for};
use tidegate_scenarios::Lab;

use super::{await_direct, await_text, open};
use crate::networks::transfer;

const WORLD: &str = "
pods: {client: {node: a}, near: {node: a}, far: {node: b}, host: {node: b, hostNetwork: true}}
services:
  near: {type: LoadBalancer, ports: ['80:8080', '90:9000/udp'], backends: [near], annotations: {tidegate.io/forwarding: dsr}}
  far: {type: LoadBalancer, ports: ['80:8080', '90:9000/udp'], backends: [far], annotations: {tidegate.io/forwarding: dsr}}
  host: {type: LoadBalancer, ports: ['80:8080'], backends: [host], annotations: {tidegate.io/forwarding: dsr}}
policies:
  far: {podSelector: {matchLabels: {name: far}}, ingress: [from: [ipBlock: {cidr: outside}]]}
";

fn serves(network: Network, xdp: Xdp) -> Result<Lab> {
    let mut lab = Lab::on(Cluster::with_network(xdp, network)?)?;
    lab.play(WORLD)?;
    await_direct(&lab)?;
    let outside = &lab.cluster.outside;
    for family in Family::ALL {
        for name in ["near@lb", "far@lb", "host@lb", "far@node-a", "near@node-b"] {
            let target = lab.target(name, 80, family)?;
            let check = || {
                ensure!(open(outside, target)?.0, "the backend does not see the client");
                let peer = outside.ask(Transport::Udp, target, TIMEOUT)?.answer()?.peer;
                ensure!(peer.ip() == outside.ip(family), "the backend sees {peer}");
                transfer(outside, target)
            };
            check().with_context(|| format!("{name} at {target}"))?;
        }
        datagrams_of_any_size(&lab, family)?;
        // A pod is no outside client.
        lab.host("client")?.ask(Transport::Tcp, lab.target("near@node-b", 80, family)?, TIMEOUT)?.answer()?;
    }
    backend_is_a_frontend_too(&lab)?;
    let sent = lab.agent(Node::A).metrics()?.by("event", "tidegate_dsr_packets_total")?;
    assert!(sent["wrapped"] > 0 && sent["unwrapped"] > 0 && sent["stateless"] == 0, "{sent:?}");
    Ok(lab)
}

/// As an ingress controller on the nodes' network has it.
fn backend_is_a_frontend_too(lab: &Lab) -> Result<()> {
    let (ports, [a, b]) = (Port::tcp(81).and_udp(), Node::ALL.map(Node::address));
    let service = objects::service("ingress", [SERVICES.host(99)], &ports).with("spec.externalIPs", [a, b]);
    let slice = objects::slice("ingress", Family::V4, &ports, [endpoint(b, Some(Node::B.name()))]);
    lab.save("ingress.yaml", &manifest([service.annotation("tidegate.io/forwarding", "dsr"), slice]))?;
    Node::ALL.into_iter().try_for_each(|node| await_text(lab, node, "services", &format!("{a}:81/TCP")))?;
    ensure!(open(&lab.cluster.outside, (a, 81).into())?.0);
    transfer(&lab.cluster.outside, (a, 81).into())
}

/// Each is the first of its flow. One that is too big for an overlay teaches the client the path's MTU.
fn datagrams_of_any_size(lab: &Lab, family: Family) -> Result<()> {
    let (outside, far) = (&lab.cluster.outside, lab.host("far")?);
    let (server, target) =
        (far.netns.run(|| UdpSocket::bind((far.ip(family), 9000)))?, lab.target("far@lb", 90, family)?);
    server.set_read_timeout(Some(SILENCE))?;
    for length in [1380, 1400, 1420, 1452, 1472, 5000] {
        let exchange = || {
            let (client, mut buffer) =
                (outside.netns.run(|| UdpSocket::bind((outside.ip(family), 0)))?, [0; 8192]);
            client.set_read_timeout(Some(SILENCE))?;
            client.connect(target)?;
            client.send(&vec![7; length])?;
            let (received, peer) = server.recv_from(&mut buffer)?;
            ensure!((received, peer) == (length, client.local_addr()?), "{received} bytes from {peer}");
            server.send_to(&buffer[..length], peer)?;
            ensure!(client.recv(&mut buffer)? == length);
            Ok(())
        };
        exchange().or_else(|_| exchange()).with_context(|| format!("{length} bytes to {target}"))?;
    }
    Ok(())
}

#[test]
fn it_serves_a_routed_network_in_xdp_and_names_a_fabric_that_checks_sources() -> Result<()> {
    let mut lab = serves(Network::Routed, Xdp::Native)?;
    assert!(lab.agent(Node::A).metrics()?.by("path", "tidegate_packets_total")?["xdp"] > 100);

    let outside = &lab.cluster.outside;
    let rules =
        format!("*raw\n-A PREROUTING -s {} -d {OUTSIDE} -j DROP\nCOMMIT\n", LOAD_BALANCERS.cidr(Family::V4));
    output_for(&mut outside.netns.command("iptables-restore"), &rules)?;
    lab.play("{pods: {new: {node: b}}, services: {far: {type: LoadBalancer, backends: [new], annotations: {tidegate.io/forwarding: dsr}}}}")?;
    let (outside, target) = (&lab.cluster.outside, lab.target("far@lb", 80, Family::V4)?);
    thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(|| outside.ask(Transport::Tcp, target, 5 * SILENCE)));
    });
    let new = lab.host("new")?.address;
    await_text(&lab, Node::A, "status", &format!("clients get no answer from {new}"))?;
    await_text(&lab, Node::B, "status", &format!("no client acknowledges {new}"))
}

#[test]
fn it_serves_through_vxlan_and_a_bridge() -> Result<()> {
    serves(Network::Vxlan, Xdp::Off).map(drop)
}

#[test]
fn it_serves_through_a_tunnel_without_ethernet() -> Result<()> {
    serves(Network::Tun, Xdp::Off).map(drop)
}
