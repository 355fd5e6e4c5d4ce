//! Reboots, the snapshot, and the commands that prepare a node and leave it.

mod apply;
mod cleanup;
mod doctor;
mod maglev;
mod reboot;
mod taint;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tidegate::source::snapshot::{self, Header, Snapshot};
use tidegate_lab::address::Node;
use tidegate_lab::{Agent, Cluster, Source, eventually, tidegate_binary};

const ACCEPT_LOCAL: &str = "net.ipv4.conf.lo.accept_local";
const SWITCHES: [&str; 3] = [ACCEPT_LOCAL, "net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"];

fn switches(cluster: &Cluster) -> Result<Vec<bool>> {
    let is_on =
        |name: &str| Ok(fs::read_to_string(Path::new("/proc/sys").join(name.replace('.', "/")))? == "1\n");
    cluster.node(Node::A).netns.run(|| SWITCHES.into_iter().map(is_on).collect())
}

/// One on an empty folder of manifests, not running yet.
fn idle_agent(cluster: &Cluster) -> Result<Agent> {
    let folder = cluster.folder().join("empty");
    fs::create_dir_all(&folder)?;
    Ok(Agent::new(cluster, Node::A, &tidegate_binary()?, Source::Manifests(folder)))
}

/// Whether `tidegate apply` succeeds, and all that it prints. No flag says more than the folders and the name.
fn apply(agent: &Agent, flags: &[&str]) -> Result<(bool, String)> {
    let output = agent.command("apply").args(["--node-name", agent.node.name()]).args(flags).output()?;
    Ok((output.status.success(), String::from_utf8([output.stderr, output.stdout].concat())?))
}

#[track_caller]
fn assert_applies(agent: &Agent, flags: &[&str], says: &str) {
    let (succeeds, text) = apply(agent, flags).unwrap();
    assert!(succeeds && text.contains(says), "expected success and `{says}`, got: {text}");
}

/// Stops the agent, and takes from the kernel all that a reboot takes, except the pods.
fn lose_kernel_state(cluster: &Cluster, agent: &mut Agent) -> Result<()> {
    if agent.process_id().is_ok() {
        ensure!(agent.stop()?.success(), "{}", agent.recent_log());
    }
    let netns = &cluster.node(agent.node).netns;
    fs::remove_dir_all(&agent.pin_dir)?;
    // The kernel releases an unpinned link a little later.
    eventually(|| {
        ensure!(!netns.ip("link show")?.contains("xdp"), "an XDP program is still attached");
        Ok(())
    })?;
    SWITCHES.iter().try_for_each(|name| netns.sysctl(name, "0"))
}

fn wait_for_snapshot(agent: &Agent, with: &str) -> Result<()> {
    eventually(|| {
        let text = fs::read_to_string(snapshot::path(&agent.state_dir))?;
        ensure!(text.contains(with), "the snapshot lags");
        Ok(())
    })
}

/// The checksum stays right.
fn edit_snapshot(agent: &Agent, edit: impl FnOnce(&mut Header)) -> Result<()> {
    let mut header = Snapshot::read(&agent.state_dir)?.context("there is no snapshot")?.header;
    edit(&mut header);
    let text = fs::read_to_string(snapshot::path(&agent.state_dir))?;
    let lines: Vec<_> = text.lines().collect();
    snapshot::write(&agent.state_dir, &header, lines[2..lines.len() - 1].iter().copied())?;
    Ok(())
}
