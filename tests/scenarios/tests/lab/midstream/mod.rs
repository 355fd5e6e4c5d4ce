//! Packets in mid-stream that no flow expects, or that could be taken for another connection's.

mod clashes;
mod lossy;
mod older;
mod strays;

use anyhow::Result;
use tidegate_lab::{Agent, Cluster, Network, Xdp, output_of};
use tidegate_scenarios::Lab;

/// The CNI's masquerade makes netfilter track every connection.
fn lab_with_netfilter(step: &str) -> Result<Lab> {
    let mut lab = Lab::on(Cluster::with_network(Xdp::Native, Network::Routed)?)?;
    let keep_flows = |lab: &Lab, seconds| {
        lab.host("node-a")?.netns.sysctl("net.netfilter.nf_conntrack_udp_timeout", seconds)
    };
    // It forgets the lab's own probes, and keeps a test's idle flows however long an agent takes to start.
    keep_flows(&lab, "2")?;
    lab.play(step)?;
    keep_flows(&lab, "600")?;
    Ok(lab)
}

fn remove_tidegate(agent: &mut Agent) -> Result<()> {
    agent.stop()?;
    output_of(&mut agent.command("cleanup")).map(drop)
}

fn start(agent: &mut Agent) -> Result<()> {
    agent.start()?;
    agent.wait_ready()
}

/// Tries each path on a connection of its own, which stays open. Another `name` gives it another.
fn expect_on(lab: &mut Lab, name: &str, paths: &[impl AsRef<str>], result: &str) -> Result<()> {
    let line = |path: &str| format!("{path} on {name} {} = {result}", path.replace("<-", "->"));
    let lines = Vec::from_iter(paths.iter().map(|path| line(path.as_ref())));
    lab.expect(&Vec::from_iter(lines.iter().map(String::as_str)))
}
