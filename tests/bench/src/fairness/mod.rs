//! How long one namespace's change takes to reach packets, while another churns as fast as the agent reads.

pub mod greedy;
mod scene;
mod server;
mod switch;

use std::time::Instant;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::Value;
use tidegate_lab::{Agent, eventually};

use self::scene::{OTHER_SERVICES, Scene};
use crate::objects::Service;
use crate::report::{table, verdict};
use crate::spread::Spread;

const CHURNING_SERVICES: u32 = OTHER_SERVICES;
/// Of each churning object. A change that comes round to the version in force would cost nothing.
const VERSIONS: u32 = 5;

#[derive(Serialize)]
pub struct Latency {
    change: &'static str,
    churn: &'static str,
    churn_a_second: f64,
    quiet_ms: Spread,
    busy_ms: Spread,
    slowest_busy_ms: f64,
}

pub fn show(latencies: &[Latency]) -> String {
    let row = |it: &Latency| {
        let limit = f64::max(2.0 * it.quiet_ms.median, it.quiet_ms.median + 10.0);
        [
            it.change.into(),
            it.churn.into(),
            format!("{:.0}", it.churn_a_second),
            format!("{:.1}", it.quiet_ms),
            format!("{:.1}", it.busy_ms),
            format!("{:.1}", it.slowest_busy_ms),
            verdict(format!("at most {limit:.1}"), it.busy_ms.median <= limit),
        ]
    };
    let headings =
        ["Change", "Beside churn of", "Changes a second", "Quiet, ms", "Busy, ms", "Slowest, ms", "Target"];
    table(headings, latencies.iter().map(row))
}

pub fn measure() -> Result<Vec<Latency>> {
    progress!("Timing changes beside a namespace that churns");
    let Scene { server, agent, switches, .. } = &Scene::new()?;
    let mut latencies = Vec::new();
    for (churn, objects) in [("EndpointSlice", churning_slices()), ("Pod", churning_pods())] {
        // The quiet cluster has the same objects, at rest.
        let loaded = changes(agent)? + objects.len() as u64;
        objects.iter().try_for_each(|object| server.send(object))?;
        eventually(|| {
            ensure!(changes(agent)? >= loaded, "the agent has not read every {churn}");
            Ok(())
        })?;
        let quiet = switches.iter().map(|switch| switch.time(server, &[]).map(Spread::of));
        let quiet_ms = quiet.collect::<Result<Vec<_>>>()?;

        server.repeat(churn, &objects)?;
        for (switch, &quiet_ms) in switches.iter().zip(&quiet_ms) {
            let (before, start) = (changes(agent)?, Instant::now());
            let busy = switch.time(server, &[])?;
            latencies.push(Latency {
                change: switch.name,
                churn,
                churn_a_second: (changes(agent)? - before) as f64 / start.elapsed().as_secs_f64(),
                quiet_ms,
                slowest_busy_ms: busy.iter().copied().fold(0.0, f64::max),
                busy_ms: Spread::of(busy),
            });
        }
        server.repeat(churn, &[])?;
    }
    Ok(latencies)
}

/// All that the agent has read and dealt with.
fn changes(agent: &Agent) -> Result<u64> {
    let metrics = agent.metrics()?;
    Ok(metrics.sum("tidegate_queue_wait_seconds_count")? + metrics.sum("tidegate_queue_coalesced_total")?)
}

/// Each replaces all the endpoints of its Service.
fn churning_slices() -> Vec<Value> {
    let round = |version| {
        Service::first(CHURNING_SERVICES)
            .map(move |it| it.slice(Service(it.0 + version * CHURNING_SERVICES).pods()))
    };
    (0..VERSIONS).flat_map(round).collect()
}

/// Each gains or loses a permission.
fn churning_pods() -> Vec<Value> {
    let round = |side: u32| {
        Service::first(CHURNING_SERVICES / 10).flat_map(Service::pod_objects).map(move |mut pod| {
            pod["metadata"]["labels"]["side"] = side.to_string().into();
            pod
        })
    };
    (0..2).flat_map(round).collect()
}
