//! Entries and hooks change behind the agent's back, and its loop gets stuck.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::ptrace;
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use tidegate::bpf::RawMap;
use tidegate_lab::address::Node;
use tidegate_lab::{Agent, UPLINK, eventually, output_of};

use super::{traffic, web_lab};

const FLAGS: [&str; 2] = ["--check-period=200ms", "--iptables-sync-period=1s"];

/// Deletes the entries with bpftool, and returns how many there were.
fn empty(agent: &Agent, map: &str) -> Result<u64> {
    let (pin, mut keys) = (agent.pin_dir.join(map), Vec::new());
    RawMap::open(&pin)?.visit(|key, _| keys.push(key.to_vec()))?;
    ensure!(!keys.is_empty(), "{map} is empty already");
    for key in &keys {
        let mut delete = Command::new("bpftool");
        delete.args(["--nomount", "map", "delete", "pinned"]).arg(&pin).arg("key");
        output_of(delete.args(key.iter().map(u8::to_string)))?;
    }
    Ok(keys.len() as u64)
}

fn wait_for(agent: &Agent, series: &str, is_right: impl Fn(u64) -> bool) -> Result<()> {
    eventually(|| {
        let value = agent.metrics()?.sum(series)?;
        ensure!(is_right(value), "{series} is {value}");
        Ok(())
    })
}

#[test]
fn entries_and_hooks_are_put_back_and_counted() -> Result<()> {
    let mut lab = web_lab(&FLAGS)?;
    let undisturbed = traffic(&lab)?;
    lab.play("services: {another: {backends: [near, far]}}")?;
    let checks = lab.agent(Node::A).metrics()?.sum("tidegate_checks_total")?;
    wait_for(lab.agent(Node::A), "tidegate_checks_total", |now| now >= checks + 3)?;
    undisturbed.finish().context("while checks find nothing")?;
    for series in ["tidegate_repaired_entries_total", "tidegate_repaired_hooks_total"] {
        assert_eq!(lab.agent(Node::A).metrics()?.sum(series)?, 0);
    }

    // Held still, so that a connection can get through the hole first.
    let stuck = Stuck::new(lab.agent(Node::A))?;
    let pods = empty(lab.agent(Node::A), "policy_pods")?;
    lab.expect(&["stranger -> local:80 on sneaked = near"])?;
    let agent = lab.agent(Node::A);
    let (slots, peers) = (empty(agent, "backend_slots")?, empty(agent, "policy_peers")?);
    let links = fs::read_dir(agent.pin_dir.join("links"))?.collect::<Result<Vec<_>, _>>()?;
    links
        .iter()
        .try_for_each(|link| fs::remove_file(link.path()).or_else(|_| fs::remove_dir(link.path())))?;
    // The kernel takes a moment to detach what has lost its pin.
    eventually(|| {
        let uplink = lab.cluster.node(Node::A).netns.ip(&format!("link show {UPLINK}"))?;
        ensure!(!uplink.contains("xdp"), "{uplink}");
        Ok(())
    })?;
    drop(stuck);

    for (map, count) in [("policy_pods", pods), ("backend_slots", slots), ("policy_peers", peers)] {
        wait_for(agent, &format!("tidegate_repaired_entries_total{{map=\"{map}\"}}"), |now| now == count)?;
    }
    wait_for(agent, "tidegate_repaired_hooks_total", |now| now == links.len() as u64)?;
    lab.expect(&["stranger -> local:80 on sneaked = dropped"])?;
    traffic(&lab)?.finish().context("after the repair")
}

#[test]
fn a_stuck_loop_fails_livez_while_traffic_goes_on() -> Result<()> {
    let lab = web_lab(&FLAGS)?;
    let (agent, traffic) = (lab.agent(Node::A), traffic(&lab)?);
    let livez_is = |wanted| {
        eventually(|| {
            let code = agent.health("/livez")?;
            ensure!(code == wanted, "/livez answers {code}");
            Ok(())
        })
    };
    livez_is(200)?;
    let stuck = Stuck::new(agent)?;
    livez_is(503)?;
    drop(stuck);
    livez_is(200)?;
    traffic.finish()
}

/// Stops the agent's main thread, which runs the sync loop, and no other.
struct Stuck(Pid);

impl Stuck {
    fn new(agent: &Agent) -> Result<Self> {
        let thread = Pid::from_raw(agent.process_id()?.try_into()?);
        // If it is stopped with a lock that the HTTP server needs, it gets another try.
        eventually(|| {
            ptrace::seize(thread, ptrace::Options::empty())?;
            let stuck = Self(thread);
            ptrace::interrupt(thread)?;
            waitpid(thread, None)?;
            agent.health("/livez").map(|_| stuck)
        })
    }
}

impl Drop for Stuck {
    fn drop(&mut self) {
        let _ = ptrace::detach(self.0, None);
    }
}
