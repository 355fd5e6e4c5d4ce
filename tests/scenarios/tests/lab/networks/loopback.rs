//! NodePorts at the node's own addresses, beside the rest of what it sends to itself.

use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};

use anyhow::{Context, Result};
use tidegate_lab::address::Node;
use tidegate_lab::{Family, Netns, Network, SILENCE, TIMEOUT, Xdp};

use super::web_lab;

#[test]
fn node_ports_answer_on_localhost_to_the_node_alone_and_where_the_settings_say() -> Result<()> {
    let mut lab = web_lab(Network::Routed, Xdp::Off)?;
    let node = lab.cluster.node(Node::A).netns.clone();
    let at_localhost = |service| {
        anyhow::Ok(SocketAddr::from((Ipv4Addr::LOCALHOST, lab.target(service, 80, Family::V4)?.port())))
    };
    let (local, remote) = (at_localhost("local@node-a")?, at_localhost("remote@node-a")?);
    let ask = |from: &Netns, target, wait| {
        let socket = from.run(|| UdpSocket::bind("0.0.0.0:0"))?;
        let mut answer = [0; 256];
        socket.set_read_timeout(Some(wait))?;
        socket.connect::<SocketAddr>(target)?;
        socket.send(b"who\n")?;
        let length = socket.recv(&mut answer)?;
        anyhow::Ok(String::from_utf8_lossy(&answer[..length]).into_owned())
    };
    for (target, backend) in [(local, "near"), (remote, "far")] {
        assert!(ask(&node, target, TIMEOUT)?.starts_with(backend));
        node.run(|| TcpStream::connect_timeout(&target, TIMEOUT))?;
    }

    // A neighbour, and a pod, that route 127.0.0.1 to the node.
    for (name, gateway) in [("outside", Node::A.address()), ("client", Node::A.gateway())] {
        let netns = &lab.host(name)?.netns;
        netns.sysctl("net.ipv4.conf.all.route_localnet", "1")?;
        netns.ip_batch(&["address flush dev lo".into(), format!("route add 127.0.0.1 via {gateway}")])?;
        assert!([local, remote].iter().all(|&target| ask(netns, target, SILENCE).is_err()), "{name}");
    }

    let agent = &mut lab.agents[Node::A as usize];
    for (flag, is_served) in [
        ("--iptables-localhost-nodeports=false", false),
        ("--nodeport-addresses=127.0.0.0/8", true),
        ("--nodeport-addresses=192.168.0.0/16", false),
        ("--proxy-mode=nftables", false),
    ] {
        agent.flags = vec![flag.into()];
        agent.start()?;
        agent.wait_ready()?;
        assert_eq!(ask(&node, local, TIMEOUT).is_ok(), is_served, "{flag}");
    }
    Ok(())
}

/// As when `ip_local_port_range` takes in the NodePorts.
#[test]
fn a_client_that_has_a_node_ports_number_gets_its_reply() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Off)?;
    let (node, port) = (&lab.host("node-a")?.netns, lab.target("remote@node-a", 90, Family::V4)?.port());
    for address in [Ipv4Addr::LOCALHOST, Node::A.address()] {
        let (server, client) = (bind(node, (address, 5353).into())?, bind(node, (address, port).into())?);
        client.send_to(b"question", server.local_addr()?)?;
        server.send_to(b"answer", server.recv_from(&mut [0; 16])?.1)?;
        assert_eq!(client.recv_from(&mut [0; 16]).context(address)?.1, server.local_addr()?);
    }
    Ok(())
}

#[test]
fn a_datagram_that_fits_only_loopback_reaches_a_backend() -> Result<()> {
    const SIZE: usize = 4000;
    let mut lab = web_lab(Network::Routed, Xdp::Off)?;
    // A node may always reach its own pods.
    lab.play("policies: {nobody: {podSelector: {matchLabels: {name: near}}, ingress: []}}")?;
    lab.expect(&["client -> near:80 = dropped"])?;
    let node = &lab.host("node-a")?.netns;
    for (service, backend) in [("local@node-a", "near"), ("remote@node-a", "far")] {
        let [ipv4, ipv6] = [lab.target(service, 90, Family::V4)?, lab.target(service, 90, Family::V6)?];
        // Each is bound once: a process that another test is starting can hold a closed socket for a moment.
        let backend = lab.host(backend)?;
        let serve = |family| bind(&backend.netns, (backend.ip(family), 9000).into());
        let (narrow, wide) = (serve(Family::V4)?, serve(Family::V6)?);
        for (target, server) in
            [((Ipv4Addr::LOCALHOST, ipv4.port()).into(), &narrow), (ipv4, &narrow), (ipv6, &wide)]
        {
            let client = bind(node, (target.ip(), 0).into())?;
            // In IPv6 the first may be spent on learning the MTU.
            for _ in 0..if target.is_ipv6() { 2 } else { 1 } {
                client.send_to(&[1; SIZE], target)?;
            }
            let (length, peer) = server.recv_from(&mut [0; 2 * SIZE]).context(target)?;
            server.send_to(&[2; SIZE], peer)?;
            assert_eq!(
                (length, client.recv_from(&mut [0; 2 * SIZE]).context(target)?),
                (SIZE, (SIZE, target))
            );
        }
    }
    let route = node.ip("route get 127.0.0.1")?;
    assert!(!route.contains("mtu"), "{route}");
    Ok(())
}

fn bind(netns: &Netns, address: SocketAddr) -> Result<UdpSocket> {
    let socket = netns.run(|| UdpSocket::bind(address))?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    Ok(socket)
}
