//! What is not the pod network's passes untouched.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6, UdpSocket};

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::Node;
use tidegate_lab::{Family, Netns, Network, SILENCE, TIMEOUT, UPLINK, Xdp, eventually, output_of};
use tidegate_scenarios::Lab;

use super::web_lab;

/// Far more than a pod may open flows in a second here.
const DATAGRAMS: usize = 500;
const FLOW_RATE: &str = "--pod-flow-rate=20";

/// Sends datagrams one at a time, and fails at the first that does not arrive.
fn all_arrive(sender: &UdpSocket, receiver: &UdpSocket, to: SocketAddr) -> Result<()> {
    receiver.set_read_timeout(Some(TIMEOUT))?;
    (0..DATAGRAMS).try_for_each(|number| {
        sender.send_to(b"steady", to)?;
        receiver.recv(&mut [0; 16]).map(drop).with_context(|| format!("datagram {number} was lost"))
    })
}

/// Two hosts on bridges of their own, and the pod `near` as the router between them. Returns the hosts.
fn route_between_bridges(lab: &mut Lab, node_has_addresses: bool) -> Result<[Netns; 2]> {
    let (node, router) = (lab.cluster.node(Node::A).netns.clone(), lab.host("near")?.netns.clone());
    let hosts = [Netns::new()?, Netns::new()?];
    router.sysctl("net.ipv4.ip_forward", "1")?;
    for (net, host) in (1..).zip(&hosts) {
        node.ip(&format!("link add second{net} up type bridge"))?;
        if node_has_addresses {
            node.ip(&format!("address add 172.20.{net}.254/24 dev second{net}"))?;
        }
        for (netns, number) in [(&*router, 1), (host, 2)] {
            let far = format!("net{net} netns {}", netns.path().display());
            node.ip(&format!("link add port{net}{number} up master second{net} type veth peer name {far}"))?;
            netns.ip_batch(&[
                format!("link set net{net} up"),
                format!("address add 172.20.{net}.{number}/24 dev net{net}"),
            ])?;
            node.ip(&format!("link show port{net}{number}"))?;
        }
        host.ip(&format!("route add default via 172.20.{net}.1"))?;
    }
    let agent = &mut lab.agents[Node::A as usize];
    agent.flags.push(FLOW_RATE.into());
    agent.start()?;
    agent.wait_ready()?;
    Ok(hosts)
}

#[test]
fn a_steady_flow_through_a_router_pod_loses_nothing() -> Result<()> {
    for node_has_addresses in [false, true] {
        let mut lab = web_lab(Network::Routed, Xdp::Off)?;
        let [from, to] = route_between_bridges(&mut lab, node_has_addresses)?;
        let receiver = to.run(|| UdpSocket::bind("172.20.2.2:5000"))?;
        all_arrive(&from.run(|| UdpSocket::bind("0.0.0.0:0"))?, &receiver, receiver.local_addr()?)?;
    }
    Ok(())
}

#[test]
fn what_the_node_only_bridges_is_neither_tracked_nor_limited() -> Result<()> {
    let mut lab = web_lab(Network::Routed, Xdp::Off)?;
    let [from, to] = route_between_bridges(&mut lab, false)?;
    let receiver = to.run(|| UdpSocket::bind("172.20.2.2:5000"))?;
    receiver.set_read_timeout(Some(TIMEOUT))?;
    for number in 0..DATAGRAMS {
        from.run(|| UdpSocket::bind("0.0.0.0:0"))?.send_to(b"new", receiver.local_addr()?)?;
        receiver.recv(&mut [0; 16]).with_context(|| format!("flow {number} was lost"))?;
    }
    let flows = output_of(&mut lab.agent(Node::A).command("flows"))?;
    ensure!(!flows.contains("172.20."), "{flows}");
    Ok(())
}

#[test]
fn a_pod_may_send_from_its_link_local_address() -> Result<()> {
    let lab = web_lab(Network::Bridged, Xdp::Off)?;
    let bind = |name, number: u16| {
        let (netns, address) = (&lab.host(name)?.netns, format!("fe80::{number}"));
        netns.ip(&format!("address add {address}/64 dev {UPLINK} nodad"))?;
        netns.run(|| {
            let scope = nix::net::if_::if_nametoindex(UPLINK)?;
            anyhow::Ok((UdpSocket::bind(SocketAddrV6::new(address.parse()?, 5000, 0, scope))?, scope))
        })
    };
    let ((sender, scope), (receiver, _)) = (bind("client", 1)?, bind("near", 2)?);
    all_arrive(&sender, &receiver, SocketAddrV6::new("fe80::2".parse()?, 5000, 0, scope).into())
}

#[test]
fn a_link_local_source_does_not_hide_a_pod_from_its_neighbours_policy() -> Result<()> {
    let mut lab = web_lab(Network::Bridged, Xdp::Off)?;
    lab.host("client")?.netns.ip(&format!("address add fe80::1/64 dev {UPLINK} nodad"))?;
    let ask = |lab: &Lab, wait| {
        let socket = lab.host("client")?.netns.run(|| {
            let scope = nix::net::if_::if_nametoindex(UPLINK)?;
            anyhow::Ok(UdpSocket::bind(SocketAddrV6::new("fe80::1".parse()?, 0, 0, scope))?)
        })?;
        socket.set_read_timeout(Some(wait))?;
        socket.send_to(b"who\n", (lab.host("near")?.ip(Family::V6), 80))?;
        anyhow::Ok(socket.recv(&mut [0; 256]).is_ok())
    };
    assert!(ask(&lab, TIMEOUT)?);
    lab.play(
        "
policies:
  outsiders:
    podSelector: {matchLabels: {app: web}}
    ingress: [{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.244.0.0/16]}}]}]
expect: ['client -> near:80 = dropped']",
    )?;
    assert!(!ask(&lab, SILENCE)?);
    Ok(())
}

/// Its frames leave by the uplink, and its source ports are its own business.
#[test]
fn a_macvlan_in_another_namespace_is_left_alone() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Off)?;
    let (node, guest) = (&lab.cluster.node(Node::A).netns, Netns::new()?);
    node.ip(&format!("link add link {UPLINK} name net1 netns {} type macvlan", guest.path().display()))?;
    guest.ip_batch(&["link set net1 up".into(), "address add 192.168.100.50/24 dev net1".into()])?;
    guest.ip(&format!("route add default via {}", lab.cluster.outside.address))?;

    // Here another balancer holds the Service's address.
    let SocketAddr::V4(frontend) = lab.target("remote@lb", 80, tidegate_lab::Family::V4)? else {
        unreachable!()
    };
    let _balancer = lab.cluster.add_outside_host("balancer", *frontend.ip())?;
    let socket = guest.run(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 20_000)))?;
    socket.set_read_timeout(Some(tidegate_lab::SILENCE))?;
    let mut answer = [0; 256];
    let length = eventually(|| {
        socket.send_to(b"who\n", frontend)?;
        Ok(socket.recv(&mut answer)?)
    })?;
    assert_eq!(str::from_utf8(&answer[..length])?, "balancer 80 192.168.100.50:20000\n");
    Ok(())
}
