//! Second uplinks, and addresses and interfaces that change under a running agent.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use tidegate_lab::address::{LOAD_BALANCERS, Node, Range, WIRE, in_family};
use tidegate_lab::{Cable, Family, Neighbour, Network, Outcome, SILENCE, Transport, UPLINK, Xdp, eventually};
use tidegate_scenarios::Lab;

use super::{SIDE_LINK, add_default_route, in_both_families, node_ports_serve, service_at, web_lab};

fn plug_in_second_uplink(lab: &Lab, cable: Cable) -> Result<Neighbour> {
    let node = &lab.cluster.node(Node::A).netns;
    let neighbour = Neighbour::new(node, "eth1", cable, SIDE_LINK)?;
    add_default_route(node)?;
    lab.agent(Node::A).wait_for_uplink("eth1")?;
    Ok(neighbour)
}

/// A flow to the other node comes in by one uplink and leaves by the other.
fn a_second_uplink_comes_goes_and_returns(cable: Cable, xdp: Xdp) -> Result<()> {
    let mut lab = web_lab(Network::Routed, xdp)?;
    let on_the_first = ["outside -> remote@node-a:80 on kept = far from node-a"];
    lab.expect(&on_the_first)?;
    for _ in 0..2 {
        let client = plug_in_second_uplink(&lab, cable)?;
        node_ports_serve(&lab, &client, SIDE_LINK.host(1))?;
        node_ports_serve(&lab, &client, Node::A.address())?;
        drop(client);
        lab.expect(&on_the_first)?;
    }
    Ok(())
}

#[test]
fn second_uplink_with_xdp() -> Result<()> {
    a_second_uplink_comes_goes_and_returns(Cable::Veth, Xdp::Native)
}

#[test]
fn second_uplink_with_tc() -> Result<()> {
    a_second_uplink_comes_goes_and_returns(Cable::Veth, Xdp::Off)
}

#[test]
fn second_uplink_without_ethernet_beside_xdp() -> Result<()> {
    a_second_uplink_comes_goes_and_returns(Cable::Tun, Xdp::Native)
}

#[test]
fn node_ports_follow_the_nodes_addresses() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Native)?;
    let (node, outside, address) = (&lab.cluster.node(Node::A).netns, &lab.cluster.outside, WIRE.host(50));
    in_both_families(node, |family| format!("address add {} dev {UPLINK}", in_family(family, address)))?;
    // So that packets for the address keep arriving after it has gone.
    in_both_families(&outside.netns, |family| {
        format!("route add {} via {}", in_family(family, address), in_family(family, Node::A.address()))
    })?;
    node_ports_serve(&lab, outside, address)?;

    in_both_families(node, |family| format!("address delete {} dev {UPLINK}", in_family(family, address)))?;
    for family in Family::ALL {
        let target = (in_family(family, address), lab.target("local@node-a", 80, family)?.port()).into();
        eventually(|| {
            let outcome = outside.ask(Transport::Udp, target, SILENCE)?;
            ensure!(outcome == Outcome::Silence, "{target} still gives {outcome:?}");
            Ok(())
        })?;
    }
    node_ports_serve(&lab, outside, Node::A.address())
}

#[test]
fn an_uplink_changes_its_mac_address_and_its_name() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Native)?;
    let client = plug_in_second_uplink(&lab, Cable::Veth)?;
    node_ports_serve(&lab, &client, SIDE_LINK.host(1))?;

    let node = &lab.cluster.node(Node::A).netns;
    node.sysctl("net.ipv6.conf.eth1.keep_addr_on_down", "1")?;
    for change in ["eth1 down", "eth1 address 02:00:00:00:00:01 name renamed", "renamed up"] {
        node.ip(&format!("link set {change}"))?;
    }
    client.netns.ip("neighbour flush all")?;
    node_ports_serve(&lab, &client, SIDE_LINK.host(1))
}

#[test]
fn masquerade_takes_the_present_address_of_the_way_out() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Native)?;
    let backend = plug_in_second_uplink(&lab, Cable::Veth)?;
    lab.save("beyond.yaml", &service_at(LOAD_BALANCERS.host(99), 80, backend.address))?;
    let ensure_seen_as = |source| {
        Family::ALL.into_iter().try_for_each(|family| {
            let target = SocketAddr::new(in_family(family, LOAD_BALANCERS.host(99)), 80);
            eventually(|| {
                let peer = lab.cluster.outside.ask(Transport::Tcp, target, SILENCE)?.answer()?.peer;
                ensure!(peer.ip() == in_family(family, source), "the backend sees {peer}");
                Ok(())
            })
        })
    };
    let (old, new) = (SIDE_LINK.host(1), SIDE_LINK.host(9));
    ensure_seen_as(old)?;

    let node = &lab.cluster.node(Node::A).netns;
    for (verb, address) in [("delete", old), ("add", new)] {
        let on_link = Range(address, SIDE_LINK.1);
        in_both_families(node, |family| format!("address {verb} {} dev eth1", on_link.cidr(family)))?;
    }
    ensure_seen_as(new)
}
