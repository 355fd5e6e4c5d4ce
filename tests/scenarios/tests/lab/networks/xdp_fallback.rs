//! XDP cannot be had on an uplink.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tidegate_lab::address::Node;
use tidegate_lab::{Cable, Cluster, Neighbour, Netns, Network, UPLINK, Xdp, eventually, output_of};
use tidegate_scenarios::Lab;

use super::{SIDE_LINK, WEB, add_default_route, node_ports_serve, web_lab};

/// A veth takes no XDP program while its far end may send frames of this size.
const JUMBO: u32 = 65_000;

/// Waits until `status` shows the device as an uplink on tc, and returns the reason that it gives.
fn reason_for_tc(lab: &Lab, device: &str) -> Result<String> {
    let status = |format| output_of(lab.agent(Node::A).command("status").args(["-o", format]));
    let reason = eventually(|| {
        let status: Value = serde_json::from_str(&status("json")?)?;
        let mut interfaces = status["interfaces"].as_array().into_iter().flatten();
        let uplink = interfaces.find(|interface| interface["name"] == device).context("it is not listed")?;
        let hooks = uplink["hooks"].as_array().context("it has no hooks")?;
        ensure!(hooks.len() == 1 && hooks[0] != "xdp", "{uplink}");
        Ok(uplink["withoutXdp"].as_str().context("no reason is given")?.to_owned())
    })?;
    let table = status("table")?;
    ensure!(table.contains(&reason), "the table lacks `{reason}`:\n{table}");
    Ok(reason)
}

fn xdp_program(node: &Netns, device: &str) -> Result<u64> {
    let links: Value = serde_json::from_str(&node.ip(&format!("-json link show {device}"))?)?;
    links[0]["xdp"]["prog"]["id"].as_u64().with_context(|| format!("{device} has no XDP program"))
}

#[test]
fn tc_serves_a_new_uplink_whose_hook_is_held() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Native)?;
    let node = &lab.cluster.node(Node::A).netns;
    let client = Neighbour::new(node, "eth1", Cable::Veth, SIDE_LINK)?;
    lab.cluster.occupy_xdp(Node::A, "eth1")?;
    let occupant = xdp_program(node, "eth1")?;
    add_default_route(node)?;

    let reason = reason_for_tc(&lab, "eth1")?;
    assert!(reason.contains("another program"), "{reason}");
    node_ports_serve(&lab, &client, SIDE_LINK.host(1))?;
    assert_eq!(xdp_program(node, "eth1")?, occupant);
    Ok(())
}

#[test]
fn tc_serves_a_new_uplink_whose_driver_refuses() -> Result<()> {
    let lab = web_lab(Network::Routed, Xdp::Native)?;
    let node = &lab.cluster.node(Node::A).netns;
    let client = Neighbour::new(node, "eth1", Cable::Veth, SIDE_LINK)?;
    client.netns.ip(&format!("link set eth1 mtu {JUMBO}"))?;
    node.ip(&format!("link set eth1 mtu {JUMBO}"))?;
    add_default_route(node)?;

    let reason = reason_for_tc(&lab, "eth1")?;
    assert!(reason.contains("driver refuses"), "{reason}");
    node_ports_serve(&lab, &client, SIDE_LINK.host(1))
}

#[test]
fn auto_mode_starts_beside_another_program_and_leaves_it_there() -> Result<()> {
    let cluster = Cluster::new(Xdp::Auto)?;
    cluster.occupy_xdp(Node::A, UPLINK)?;
    let occupant = xdp_program(&cluster.node(Node::A).netns, UPLINK)?;
    let mut lab = Lab::on(cluster)?;
    lab.play(WEB)?;

    reason_for_tc(&lab, UPLINK)?;
    lab.expect(&["outside -> local@node-a:80 = near", "outside -> remote@node-a:80 = far"])?;
    assert_eq!(xdp_program(&lab.cluster.node(Node::A).netns, UPLINK)?, occupant);
    Ok(())
}

#[test]
fn native_mode_does_not_start_and_says_why() -> Result<()> {
    let cluster = Cluster::new(Xdp::Native)?;
    cluster.occupy_xdp(Node::A, UPLINK)?;
    let complaint = format!("{:#}", Lab::on(cluster).err().context("the agent started")?);
    for part in ["exit status: 1", "--xdp native cannot be had on eth0", "another program", "--xdp auto"] {
        assert!(complaint.contains(part), "no `{part}` in: {complaint}");
    }
    Ok(())
}
