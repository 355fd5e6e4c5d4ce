//! How long the real agent takes to get ready on empty maps, and the memory that it needs.

use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::Value;
use tidegate::bpf::map_names;
use tidegate_lab::address::Node;
use tidegate_lab::objects::manifest;
use tidegate_lab::{Agent, Cluster, Source, Xdp, output_of, tidegate_binary};

use crate::objects::{ENDPOINTS, Service};
use crate::process::Process;
use crate::spread::Spread;

const STARTS: usize = 5;
const MIB: f64 = (1 << 20) as f64;

#[derive(Serialize)]
pub struct Start {
    pub source: &'static str,
    pub seconds_to_ready: Spread,
    /// The highest of all starts.
    pub peak_mib: f64,
    pub kernel_maps_mib: f64,
}

pub fn from_manifests(services: u32) -> Result<Vec<Start>> {
    let cluster = Cluster::new(Xdp::Native)?;
    let folder = cluster.folder().join("manifests");
    fs::create_dir(&folder)?;
    let mut agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, Source::Manifests(folder.clone()));

    let empty = measure_starts("an empty folder", &mut agent, 0)?;
    agent.stop()?;
    fs::write(folder.join("services.yaml"), manifest(Service::first(services).flat_map(Service::objects)))?;
    let plain = measure_starts("manifests", &mut agent, services)?;
    agent.stop()?;
    fs::write(folder.join("pods.yaml"), manifest(Service::first(services).flat_map(Service::pod_objects)))?;
    let with_pods = measure_starts("manifests, with a Pod for each endpoint", &mut agent, services)?;
    Ok(vec![empty, plain, with_pods])
}

/// Leaves the agent running.
pub fn measure_starts(source: &'static str, agent: &mut Agent, services: u32) -> Result<Start> {
    progress!("Starting the agent {STARTS} times on {source}");
    let (mut seconds, mut peak) = (Vec::new(), 0.0_f64);
    for _ in 0..STARTS {
        agent.kill();
        output_of(&mut agent.command("cleanup"))?;
        let start = Instant::now();
        agent.start()?;
        agent.wait_ready()?;
        seconds.push(start.elapsed().as_secs_f64());

        check_backends(agent, services)?;
        peak = peak.max(Process(agent.process_id()?).peak_mib()?);
    }
    let kernel_maps_mib = kernel_maps_mib(agent)?;
    Ok(Start { source, seconds_to_ready: Spread::of(seconds), peak_mib: peak, kernel_maps_mib })
}

pub fn check_backends(agent: &Agent, services: u32) -> Result<()> {
    let written = agent.metrics()?.sum(r#"tidegate_map_operations_total{map="backend_slots"}"#)?;
    let expected = u64::from(services * ENDPOINTS);
    // An API server adds a Service of its own.
    ensure!(written >= expected, "ready with {written} of {expected} backends:\n{}", agent.recent_log());
    Ok(())
}

pub fn kernel_maps_mib(agent: &Agent) -> Result<f64> {
    let mut bytes = 0.0;
    for name in map_names() {
        let mut show = Command::new("bpftool");
        show.args(["--nomount", "--json", "map", "show", "pinned"]).arg(agent.pin_dir.join(name));
        let map: Value = serde_json::from_str(&output_of(&mut show)?)?;
        bytes +=
            map["bytes_memlock"].as_f64().with_context(|| format!("bpftool gives no size for {name}"))?;
    }
    Ok(bytes / MIB)
}
