//! What a veth, a route or a Pod has left behind keeps no policy from a new pod, and forces none on it.

use anyhow::{Context, Result};
use tidegate_lab::address::Node;
use tidegate_lab::eventually;

use super::node::{TestNode, Wiring, pod};

#[test]
fn an_address_goes_to_the_pod_that_has_it_now() -> Result<()> {
    let mut node = TestNode::start()?;
    a_veth_that_lingers(&mut node).context("beside a veth that lingers")?;
    a_next_hop_that_is_deleted(&mut node).context("after a next hop's deletion")?;
    a_newer_pod_of_another_node(&mut node).context("beside another node's Pod")?;
    a_peer_that_moves_late(&mut node).context("with a peer that moves late")
}

fn a_veth_that_lingers(node: &mut TestNode) -> Result<()> {
    let old = node.add_pod(10, 100, Wiring::Bridged, "free")?;
    node.catch_up()?;
    node.netns().ip(&format!("link set {} down nomaster", old.veth))?;
    let new = node.add_pod(10, 101, Wiring::Bridged, "guarded")?;
    node.wait_until_isolated(&new)?;
    node.remove_pod(new)
}

fn a_next_hop_that_is_deleted(node: &mut TestNode) -> Result<()> {
    let other = node.add_pod(11, 120, Wiring::Routed, "free")?;
    let route = format!("route add {} nhid 8", Node::A.pods().host(12));
    node.netns().ip_batch(&[format!("nexthop add id 8 dev {}", other.veth), route])?;
    node.catch_up()?;
    node.netns().ip("nexthop delete id 8")?;
    let new = node.add_pod(12, 110, Wiring::Routed, "guarded")?;
    node.wait_until_isolated(&new)?;
    [other, new].into_iter().try_for_each(|sandbox| node.remove_pod(sandbox))
}

fn a_newer_pod_of_another_node(node: &mut TestNode) -> Result<()> {
    let local = node.add_pod(13, 130, Wiring::Routed, "free")?;
    let mut rival = pod("rival", Node::B, local.address, "free");
    rival["metadata"]["creationTimestamp"] = "2030-01-01T00:00:00Z".into();
    node.objects.insert("rival".into(), rival);
    node.catch_up()?;
    node.objects.insert(local.name.clone(), pod(&local.name, Node::A, local.address, "guarded"));
    node.publish()?;
    node.wait_until_isolated(&local)?;
    node.remove_pod(local)?;

    node.objects.insert("rival".into(), pod("rival", Node::B, Node::A.pods().host(14), "guarded"));
    node.agent.pause()?;
    let unlisted = node.add_pod(14, 140, Wiring::Routed, "free")?;
    node.objects.remove(&unlisted.name);
    node.publish()?;
    node.agent.resume()?;
    node.catch_up()?;
    node.objects.remove("rival");
    node.publish()?;
    eventually(|| {
        node.is_open(&unlisted)?.then_some(()).context("it keeps the policy of a Pod that has gone")
    })
}

fn a_peer_that_moves_late(node: &mut TestNode) -> Result<()> {
    let late = node.add_pod(15, 150, Wiring::Bridged, "guarded")?;
    let make = format!("link add {} index {} master cni0 up type veth peer name far", late.veth, late.index);
    node.netns().ip_batch(&[format!("link delete {}", late.veth), make])?;
    node.catch_up()?;
    node.netns().ip(&format!("link set far netns {} name eth0", late.netns.path().display()))?;
    late.netns.ip("link set eth0 up")?;
    late.show_address()?;
    node.connect(&late)?;
    node.wait_until_isolated(&late)
}
