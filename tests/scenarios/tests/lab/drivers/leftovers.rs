//! XDP programs that `--xdp auto` would not have attached, as an earlier agent leaves them.

use anyhow::{Result, ensure};
use tidegate_lab::{UPLINK, Xdp};

use super::card::{Card, link};
use super::meter::{ALL_TRAFFIC, Meter, OTHER_TRAFFIC};
use super::node::{JUMBO_MTU, TestNode, Uplink, earlier_binary};

fn with_xdp(card: Card) -> Result<TestNode> {
    let mut node = TestNode::new(Uplink::Card(card))?;
    match earlier_binary() {
        Some(earlier) => node.start_binary(&earlier, Xdp::Native)?,
        None => node.start(Xdp::Native)?,
    }
    node.expect_path(None)?;
    Ok(node)
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn igb_keeps_its_program_and_its_link_until_the_pods_are_gone() -> Result<()> {
    let (node, mut meter) = (&mut with_xdp(Card::Igb)?, Meter::new("Igb, XDP is left"));
    meter.free(node, "upgrade", ALL_TRAFFIC, |node| node.start(Xdp::Auto))?;
    node.expect_path(None)?;
    let (paths, check) = (node.status()?["paths"].to_string(), node.doctor("xdp:eth0")?);
    ensure!(paths.contains("earlier agent") && check["result"] == "warn", "{paths}\n{check}");

    meter.free(node, "add a VLAN", ALL_TRAFFIC, |node| {
        node.run("ip link add side link eth0 up type vlan id 9")?;
        node.expect_path(Some("VLANs"))
    })?;
    let check = node.doctor("xdp:eth0")?;
    ensure!(check["detail"].as_str().is_some_and(|it| it.starts_with("tc is used")), "{check}");
    meter.free(node, "delete it", ALL_TRAFFIC, |node| {
        node.run("ip link delete side")?;
        node.expect_path(None)
    })?;

    node.near = None;
    meter.count(node, "restart with no pods", OTHER_TRAFFIC, |node| node.start(Xdp::Auto))?;
    node.expect_path(Some("refuses an MTU"))?;
    node.run(&format!("ip link set eth0 mtu {JUMBO_MTU}")).map(drop)
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn virtio_gets_its_offloads_back() -> Result<()> {
    let (node, mut meter) = (&mut with_xdp(Card::Virtio)?, Meter::new("Virtio, XDP is left"));
    let before = node.mean_frame_size()?;
    meter.free(node, "upgrade", ALL_TRAFFIC, |node| node.start(Xdp::Auto))?;
    node.expect_path(Some("receive offloads"))?;
    let after = node.mean_frame_size()?;
    meter.note(format!("other bulk traffic arrived in frames of {before} bytes, and now of {after}"));
    ensure!(before < 1500 && after > 1500);
    Ok(())
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn no_program_outlives_cleanup_on_virtio_with_a_great_mtu() -> Result<()> {
    let (node, mut meter) = (&mut with_xdp(Card::Virtio)?, Meter::new("Virtio, agent stopped"));
    node.agent.stop()?;
    node.run(&format!("ip link set eth0 mtu {JUMBO_MTU}; ip link add side link eth0 up type vlan id 9"))?;
    node.agent.binary = tidegate_lab::tidegate_binary()?;
    meter.free_but_for_qdisc(node, "cleanup", TestNode::clean_up)?;
    for device in [UPLINK, "side"] {
        ensure!(link(node.netns(), device)?["mtu"] == JUMBO_MTU, "{device} has lost its MTU");
    }
    // The kernel would no longer list such a program, so only traffic shows it.
    meter.bytes = 8000;
    meter.free(node, "jumbo frames", OTHER_TRAFFIC, |_| Ok(()))?;
    ensure!(node.mean_frame_size()? > 1500, "the card's offloads are still off");
    Ok(())
}
