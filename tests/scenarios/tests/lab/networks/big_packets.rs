//! Bulk transfers, path MTU discovery and fragments.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::{Node, in_family};
use tidegate_lab::{Cable, Family, Host, Neighbour, Network, OVERLAY, TIMEOUT, Xdp};
use tidegate_scenarios::Lab;

use super::{SIDE_LINK, in_both_families, transfer, web_lab};

/// Client, Service and backend.
const PATHS: [(&str, &str, &str); 5] = [
    ("client", "local", "near"),
    ("client", "remote", "far"),
    ("near", "local", "near"),
    ("outside", "local@node-a", "near"),
    ("outside", "remote@node-a", "far"),
];

/// Less than any host's own MTU, so that no segment size that a peer announces gives it away.
const NARROW: u16 = 1300;

pub fn transfers_arrive_whole(lab: &Lab) -> Result<()> {
    for (client, service, _) in PATHS {
        for family in Family::ALL {
            transfer(lab.host(client)?, lab.target(service, 80, family)?)?;
        }
    }
    Ok(())
}

pub fn datagrams_arrive_whole(lab: &Lab) -> Result<()> {
    for (client, service, backend) in PATHS {
        for family in Family::ALL {
            exchange_datagram(lab.host(client)?, lab.target(service, 90, family)?, lab.host(backend)?)
                .with_context(|| format!("4,000 bytes from {client} to {service} over {family:?}"))?;
        }
    }
    Ok(())
}

/// IPv6 routers do not fragment, so there a sender may lose a datagram to learn the path's MTU.
pub fn exchange_datagram(client: &Host, service: SocketAddr, backend: &Host) -> Result<()> {
    let family = Family::of(service.ip());
    let bind = |host: &Host, port| {
        let socket = host.netns.run(|| UdpSocket::bind((host.ip(family), port)))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        anyhow::Ok(socket)
    };
    let (near_end, far_end) = (bind(client, 0)?, bind(backend, 9000)?);
    let mut data = vec![0; 4000];
    fastrand::Rng::with_seed(2).fill(&mut data);
    let mut received = [0; 5000];

    near_end.send_to(&data, service)?;
    if family == Family::V6 {
        near_end.send_to(&data, service)?;
    }
    let (length, peer) = far_end.recv_from(&mut received).context("the request was lost")?;
    ensure!(received[..length] == data, "the request changed");
    far_end.send_to(&data, peer)?;
    let (length, peer) = near_end.recv_from(&mut received).context("the reply was lost")?;
    ensure!(received[..length] == data && peer == service, "the reply changed, or came from {peer}");
    Ok(())
}

fn ensure_learnt(host: &Host, destination: IpAddr) -> Result<()> {
    let route =
        host.netns.ip(&format!("route get {destination} from {}", host.ip(Family::of(destination))))?;
    ensure!(route.contains(&format!("mtu {NARROW}")), "{} has not learnt the MTU: {route}", host.name);
    Ok(())
}

fn both_ends_learn_of_a_narrow_overlay(network: Network, xdp: Xdp) -> Result<()> {
    let lab = web_lab(network, xdp)?;
    for node in Node::ALL {
        lab.cluster.node(node).netns.ip(&format!("link set {OVERLAY} mtu {NARROW}"))?;
    }
    let masqueraded = Node::A.pods().host(0);
    for (client, service, seen_as) in
        [("client", "remote", lab.host("client")?.address), ("outside", "remote@node-a", masqueraded)]
    {
        for family in Family::ALL {
            let (client, target) = (lab.host(client)?, lab.target(service, 80, family)?);
            transfer(client, target)?;
            ensure_learnt(client, target.ip())?;
            ensure_learnt(lab.host("far")?, in_family(family, seen_as))?;
        }
    }
    Ok(())
}

#[test]
fn narrow_vxlan_with_xdp() -> Result<()> {
    both_ends_learn_of_a_narrow_overlay(Network::Vxlan, Xdp::Native)
}

#[test]
fn narrow_tun_with_tc() -> Result<()> {
    both_ends_learn_of_a_narrow_overlay(Network::Tun, Xdp::Off)
}

/// The router's error quotes a packet from the Service's address, and must reach the backend as its own.
fn backends_learn_of_a_narrow_link_near_the_client(network: Network, xdp: Xdp) -> Result<()> {
    let lab = web_lab(network, xdp)?;
    let router = &lab.cluster.outside.netns;
    router.sysctl("net.ipv4.conf.all.forwarding", "1")?;
    router.sysctl("net.ipv6.conf.all.forwarding", "1")?;
    let client = Neighbour::new(router, "distant", Cable::Veth, SIDE_LINK)?;
    in_both_families(router, |family| {
        format!("route add {} dev distant mtu lock {NARROW}", client.ip(family))
    })?;
    let masqueraded = if network.is_overlay() { Node::A.pods().host(0) } else { Node::A.address() };
    for (service, backend, seen_as) in
        [("local@lb", "near", Node::A.gateway()), ("remote@lb", "far", masqueraded)]
    {
        for family in Family::ALL {
            transfer(&client, lab.target(service, 80, family)?)?;
            ensure_learnt(lab.host(backend)?, in_family(family, seen_as))?;
        }
    }
    Ok(())
}

#[test]
fn narrow_link_beyond_a_routed_network_with_xdp() -> Result<()> {
    backends_learn_of_a_narrow_link_near_the_client(Network::Routed, Xdp::Native)
}

#[test]
fn narrow_link_beyond_vxlan_with_tc() -> Result<()> {
    backends_learn_of_a_narrow_link_near_the_client(Network::Vxlan, Xdp::Off)
}
