//! Which pod is behind a veth ends with that very device, and not before.

use std::os::unix::fs::symlink;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::{Node, OUTSIDE};
use tidegate_lab::{eventually, output_of};

use super::node::{TestNode, Wiring, has_received, pod, socket};

#[test]
fn a_pod_that_shows_no_address_stays_isolated_across_restarts() -> Result<()> {
    let mut node = TestNode::start()?;
    let mut machine = node.add_pod(10, 100, Wiring::Bridged, "guarded")?;
    // More than one symbolic link holds.
    let labels = &mut node.objects.get_mut(&machine.name).context("it has a Pod")?["metadata"]["labels"];
    (0..100).for_each(|number| labels[format!("a-{number}")] = "x".repeat(60).into());
    node.publish()?;
    node.wait_until_isolated(&machine)?;
    machine.hide_address()?;

    node.agent.kill();
    fs::remove_dir_all(node.agent.pin_dir.join("veths"))?;
    node.restart()?;
    node.ensure_isolated(&machine).context("after an agent that left no notes")?;

    node.agent.kill();
    node.objects.remove(&machine.name);
    node.publish()?;
    node.netns().ip(&format!("link set {} down", machine.veth))?;
    node.netns().ip(&format!("link set {} name renamed address 02:00:00:00:00:77", machine.veth))?;
    machine.veth = "renamed".into();
    node.connect(&machine)?;
    node.restart()?;
    node.ensure_isolated(&machine).context("with another name and MAC address, and no Pod")?;

    node.objects.remove("guard");
    node.publish()?;
    eventually(|| node.is_open(&machine)?.then_some(()).context("it outlives its policy"))?;

    node.agent.stop()?;
    output_of(&mut node.agent.command("cleanup"))?;
    ensure!(!node.agent.pin_dir.exists(), "cleanup left pins behind");
    Ok(())
}

#[test]
fn lost_pins_and_unreadable_notes_open_no_pod() -> Result<()> {
    let mut node = TestNode::start()?;
    let add = |number| node.add_pod(number, 100 + u32::from(number), Wiring::Routed, "guarded");
    let sandboxes = (10..14).map(add).collect::<Result<Vec<_>>>()?;
    node.catch_up()?;
    let (first, pin_dir) = (&sandboxes[0], node.agent.pin_dir.clone());
    node.ensure_isolated(first)?;

    node.agent.kill();
    fs::remove_file(pin_dir.join("policy_pods"))?;
    fs::create_dir(pin_dir.join("sandboxes"))?;
    symlink("{", pin_dir.join(format!("sandboxes/{}", first.index)))?;
    fs::create_dir(pin_dir.join(format!("veths/{}-999", sandboxes[1].index)))?;
    let (tripwire, client) = (first.socket(82)?, socket(&node.cluster.outside.netns, OUTSIDE, 0)?);
    thread::scope(|scope| {
        let start = scope.spawn(|| node.restart());
        while !start.is_finished() {
            client.send_to(b"?", (first.address, 82))?;
            thread::sleep(Duration::from_micros(200));
        }
        start.join().expect("it does not panic")
    })?;
    ensure!(!has_received(&tripwire), "the pod was open while the agent started");
    sandboxes.iter().try_for_each(|sandbox| node.ensure_isolated(sandbox))?;
    let problems = node.status()?["problems"].to_string();
    ensure!(problems.contains(&format!("sandboxes/{} is unreadable", first.index)), "{problems}");

    // The hooks have moved on to the new map.
    node.objects.remove("guard");
    node.publish()?;
    eventually(|| node.is_open(first)?.then_some(()).context("it outlives its policy"))
}

#[test]
fn a_veth_that_takes_anothers_index_is_hooked_and_inherits_nothing() -> Result<()> {
    let mut node = TestNode::start()?;
    let mut sandbox = node.add_pod(10, 100, Wiring::Bridged, "guarded")?;
    node.wait_until_isolated(&sandbox)?;
    for (number, absence) in (11..).zip(["paused", "overrun", "killed"]) {
        node.agent.pause()?;
        match absence {
            "overrun" => node.flood()?,
            "killed" => node.agent.kill(),
            _ => {}
        }
        // The old Pod stays, so a veth that inherited its address would count as its own.
        node.netns().ip(&format!("link delete {}", sandbox.veth))?;
        sandbox = node.add_pod(number, 100, Wiring::Bridged, "guarded")?;
        ensure!(node.is_open(&sandbox)?, "the new veth has hooks already");
        if absence == "killed" {
            node.restart()?
        } else {
            node.agent.resume()?
        }
        node.wait_until_isolated(&sandbox).context(absence)?;
        node.catch_up()?;

        let status = node.status()?;
        let mut interfaces = status["interfaces"].as_array().into_iter().flatten();
        let veth = interfaces.find(|it| it["name"] == sandbox.veth).context("it is not listed")?;
        assert_eq!(veth["pod"], format!("default/{}", sandbox.name), "{absence}");
    }
    Ok(())
}

#[test]
fn no_route_and_no_address_lifts_a_pods_policy() -> Result<()> {
    let mut node = TestNode::start()?;
    let routed = node.add_pod(10, 100, Wiring::Routed, "guarded")?;
    let bridged = node.add_pod(11, 101, Wiring::Bridged, "guarded")?;
    let neighbour = node.add_pod(12, 102, Wiring::Routed, "free")?;
    let remote = Node::B.pods().host(10);
    node.objects.insert("a-remote".into(), pod("a-remote", Node::B, remote, "free"));
    node.catch_up()?;

    // Each of these is what an uplink has.
    node.netns().ip_batch(&[
        format!("address add {}/32 dev {}", Node::A.address(), routed.veth),
        format!("route delete {} dev {}", routed.address, routed.veth),
        format!("route add default dev {} metric 9000", routed.veth),
    ])?;
    bridged.netns.ip_batch(&[remote, neighbour.address].map(|it| format!("address add {it}/32 dev eth0")))?;
    node.catch_up()?;
    node.connect(&routed)?;
    node.ensure_isolated(&routed)?;
    node.ensure_isolated(&bridged)?;

    node.objects.remove(&bridged.name);
    node.catch_up()?;
    node.ensure_isolated(&bridged).context("after its Pod was deleted")?;
    ensure!(node.is_open(&neighbour)?, "a pod that no policy selects is isolated");
    Ok(())
}
