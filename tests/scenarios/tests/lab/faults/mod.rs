//! The agent is killed, stuck, tampered with and fed nonsense, under traffic that must not notice.

mod bulk;
mod kills;
mod nonsense;
mod tampering;
mod tenants;

use anyhow::Result;
use tidegate::bpf::Capacity;
use tidegate_lab::Xdp;
use tidegate_lab::address::Node;
use tidegate_scenarios::{Lab, Traffic, WEB};

const ALLOWED: [&str; 4] =
    ["client -> local:80", "client -> remote:80", "outside -> remote@node-a:80", "node-a -> remote:80"];
const DENIED: [&str; 1] = ["stranger -> local:80"];

/// A lab with [`WEB`] in force, whose agent on node `a` has these flags.
fn web_lab(flags: &[&str]) -> Result<Lab> {
    let mut lab = Lab::with_manifests(Xdp::Native)?;
    lab.play(WEB)?;
    if !flags.is_empty() {
        let agent = &mut lab.agents[Node::A as usize];
        agent.flags = flags.iter().map(|&flag| flag.into()).collect();
        agent.start()?;
        agent.wait_ready()?;
    }
    Ok(lab)
}

/// For tests whose objects need the maps of a node with 16 GiB.
fn large_maps() -> String {
    let capacities = Vec::from_iter(Capacity::for_memory(16 << 30).map(|capacity| capacity.to_string()));
    format!("--map-capacity={}", capacities.join(","))
}

fn traffic(lab: &Lab) -> Result<Traffic> {
    Traffic::start(lab, &ALLOWED, &DENIED)
}
