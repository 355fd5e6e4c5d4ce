//! XDP over bonds and VLANs, through tunnels, from one card to another, and with jumbo frames.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Result, ensure};
use serde_json::json;
use tidegate_lab::address::Node;
use tidegate_lab::{TIMEOUT, UPLINK, Xdp, eventually, output_of};

use super::card::{Card, wait_for_carrier};
use super::node::{JUMBO, JUMBO_MTU, TestNode, Uplink, find};
use super::paths::is_linux_6_1;
use crate::overlays::{equal_the_kernels, through_ipip};

/// Waits until XDP forwards five requests and their five answers. Every other second, tc gets a packet for each next hop.
fn forwards_both_ways(node: &TestNode) -> Result<()> {
    node.wait_for_link()?;
    eventually(|| {
        let in_xdp = node.forwarded_in_xdp(&node.cluster.outside, Node::A.address())?;
        ensure!(in_xdp == 10, "XDP forwarded {in_xdp} packets of 10");
        Ok(())
    })
}

fn status_shows_xdp_to(node: &TestNode, exits: &[&str]) -> Result<()> {
    let status = node.status()?;
    let path = find(&status["paths"], "interface", UPLINK)?;
    ensure!(
        exits.iter().all(|exit| path["xdpTo"].as_array().is_some_and(|it| it.contains(&json!(exit)))),
        "{path}"
    );
    Ok(())
}

/// Node B's pods get behind a VXLAN device, in IPv4.
fn add_vxlan(node: &TestNode) -> Result<()> {
    for (own, other) in [(Node::A, Node::B), (Node::B, Node::A)] {
        let ends = format!("local {} remote {}", own.address(), other.address());
        node.cluster.node(own).netns.ip_batch(&[
            format!("link add overlay up mtu 1450 type vxlan id 1 dstport 4789 dev {UPLINK} {ends}"),
            format!("address add {} dev overlay", own.pods().host(0)),
            format!("route replace {}/24 via {} dev overlay onlink", other.pods().0, other.pods().host(0)),
        ])?;
    }
    Ok(())
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn ipip_frames_equal_the_kernels() -> Result<()> {
    equal_the_kernels(&[through_ipip("")])?;
    equal_the_kernels(&[through_ipip("ttl 9 tos inherit")])
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn a_bond_forwards_in_xdp_across_a_failover_and_under_vxlan() -> Result<()> {
    let mut node = TestNode::new(Uplink::Bond(Card::PlainVirtio, Card::SmallVirtio))?;
    node.start(if is_linux_6_1()? { Xdp::Native } else { Xdp::Auto })?;
    node.expect_path(None)?;
    forwards_both_ways(&node)?;
    node.run("ip link set eth0 type bond active_slave card1")?;
    forwards_both_ways(&node)?;
    add_vxlan(&node)?;
    forwards_both_ways(&node)?;
    status_shows_xdp_to(&node, &[UPLINK, "overlay"])?;
    node.services_work()?;
    node.clean_up()
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn a_vlan_forwards_in_xdp_also_under_vxlan() -> Result<()> {
    let mut node = TestNode::new(Uplink::Vlan(Card::SmallVirtio))?;
    node.start(Xdp::Auto)?;
    forwards_both_ways(&node)?;
    node.services_work()?;
    let check = node.doctor("xdp:eth0")?;
    ensure!(check["detail"].as_str().is_some_and(|it| it.contains("carrier's native XDP")), "{check}");
    add_vxlan(&node)?;
    forwards_both_ways(&node)?;
    status_shows_xdp_to(&node, &[UPLINK, "overlay"])?;
    node.services_work()
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn a_card_that_hides_tags_forwards_its_vlan_once_it_shows_them() -> Result<()> {
    let mut node = TestNode::new(Uplink::Vlan(Card::Igb))?;
    node.start(Xdp::Native)?;
    node.wait_for_link()?;
    node.services_work()?;
    output_of(node.netns().command("ethtool").args(["-K", "card0", "rxvlan", "off"]))?;
    forwards_both_ways(&node)
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn xdp_forwards_from_one_card_to_another() -> Result<()> {
    let mut node = TestNode::new(Uplink::Card(Card::Igb))?;
    node.add_second_card(Card::SmallVirtio)?;
    node.start(Xdp::Native)?;
    wait_for_carrier(node.netns(), "eth1")?;
    forwards_both_ways(&node)?;
    status_shows_xdp_to(&node, &[UPLINK, "eth1"])?;
    node.services_work()
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn jumbo_frames_are_forwarded_in_xdp_where_the_driver_has_several_buffers() -> Result<()> {
    let mut node = TestNode::new(Uplink::Card(Card::PlainVirtio))?;
    node.run(&format!("ip link set eth0 mtu {JUMBO_MTU}"))?;
    node.start(Xdp::Auto)?;
    node.wait_for_link()?;
    let (outside, backend) = (&node.cluster.outside, node.cluster.node(Node::B));
    let (target, data) = (SocketAddr::from((Node::A.address(), JUMBO)), vec![7; 1 << 19]);
    ensure!(
        outside.open(tidegate_lab::Transport::Tcp, None, target)?.echo(&data)? == data,
        "the data changed"
    );

    let count = || anyhow::Ok(node.agent.metrics()?.by("path", "tidegate_packets_total")?["xdp"]);
    let client = outside.netns.run(|| UdpSocket::bind((outside.address, 0)))?;
    client.set_read_timeout(Some(TIMEOUT))?;
    let expected = if is_linux_6_1()? { 0 } else { 2 };
    eventually(|| {
        let (before, mut answer) = (count()?, [0; 100]);
        client.send_to(&data[..8000], target)?;
        ensure!(client.recv(&mut answer).is_ok() && answer.starts_with(backend.name.as_bytes()));
        let in_xdp = count()? - before;
        ensure!(in_xdp == expected, "XDP forwarded {in_xdp} packets");
        Ok(())
    })
}
