//! `status` and `doctor` claim XDP only where it forwards.

use anyhow::{Result, ensure};
use serde_json::json;
use tidegate_lab::address::Node;
use tidegate_lab::{UPLINK, Xdp, eventually, output_of};

use super::card::Card;
use super::node::{TestNode, Uplink, find};

pub fn is_linux_6_1() -> Result<bool> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/osrelease")?.starts_with("6.1."))
}

#[test]
#[ignore = "needs the guest of `cargo xtask nics`"]
fn the_way_to_a_card_without_xdp_is_shown_on_tc() -> Result<()> {
    let mut node = TestNode::new(Uplink::Card(Card::SmallVirtio))?;
    node.start(Xdp::Auto)?;
    node.expect_path(None)?;

    node.add_second_card(Card::E1000e)?;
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
