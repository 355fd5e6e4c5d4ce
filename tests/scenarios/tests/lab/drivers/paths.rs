//! `status` and `doctor` claim XDP only where it forwards.

use anyhow::{Result, ensure};
use serde_json::json;
use tidegate_lab::address::Node;
use tidegate_lab::{UPLINK, Xdp, eventually, output_of};

use super::card::{Card, link, wait_for_carrier};
use super::node::{TestNode, Uplink, find};

pub fn is_linux_6_1() -> Result<bool> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/osrelease")?.starts_with("6.1."))
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn a_bond_is_shown_on_tc_even_in_native_mode() -> Result<()> {
    let mut node = TestNode::new(Uplink::Bond(Card::PlainVirtio, Card::Igb))?;
    node.start(Xdp::Native)?;
    node.expect_path(Some("members"))?;
    let check = node.doctor("xdp:eth0")?;
    ensure!(check["detail"].as_str().is_some_and(|it| it.starts_with("tc is used: a bond")), "{check}");
    ensure!(link(node.netns(), UPLINK)?["xdp"].is_null(), "the members pay for a program that does nothing");
    Ok(())
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn the_way_from_one_card_to_another_is_shown_on_tc() -> Result<()> {
    let mut node = TestNode::new(Uplink::Card(Card::SmallVirtio))?;
    node.start(Xdp::Auto)?;
    node.expect_path(None)?;

    // From here on, node B's pods are behind the second card.
    Card::E1000e.plug_into(node.netns(), "eth1")?;
    node.netns().sysctl("net.ipv4.conf.all.arp_ignore", "1")?;
    node.run("ip link set eth1 up; ip address add 192.168.101.1/24 dev eth1")?;
    node.cluster.node(Node::B).netns.ip("address add 192.168.101.2/24 dev eth0")?;
    wait_for_carrier(node.netns(), "eth1")?;
    node.run("ip route replace 10.244.2.0/24 via 192.168.101.2")?;
    node.agent.wait_for_uplink("eth1")?;
    let in_xdp = eventually(|| node.forwarded_in_xdp(&node.cluster.outside, Node::A.address()))?;
    ensure!(in_xdp == 0, "XDP forwarded {in_xdp} packets");

    let status = node.status()?;
    let path = find(&status["paths"], "interface", UPLINK)?;
    let by_tc = path["tcTo"].as_array().is_some_and(|exits| exits.contains(&"eth1".into()));
    ensure!(path["xdpTo"] == json!([UPLINK]) && by_tc, "{path}");
    for text in [output_of(&mut node.agent.command("status"))?, node.doctor("xdp:eth0")?.to_string()] {
        ensure!(text.contains("XDP forwards only what leaves by eth0"), "{text}");
    }
    Ok(())
}
