//! How long one namespace's change takes to reach packets, beside a namespace that is over its quotas.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use tidegate_lab::{eventually, greedy, output_of};

use super::scene::{GREEDY, Scene};
use super::switch::Switch;
use crate::process::Process;
use crate::report::{table, verdict};
use crate::spread::Spread;

/// An agent that wants more ends, and with it the run. Each wait is bounded too.
const MEMORY_CAP: &str = "--data=1073741824";
const PORT: &str = "/spec/ingress/0/ports/0/port";

#[derive(Serialize)]
pub struct Neighbour {
    change: &'static str,
    beside: &'static str,
    quiet_ms: Spread,
    busy_ms: Spread,
    slowest_busy_ms: f64,
    usual_mib: f64,
    peak_mib: f64,
}

pub fn show(rows: &[Neighbour]) -> String {
    let row = |it: &Neighbour| {
        [
            it.change.into(),
            it.beside.into(),
            format!("{:.1}", it.quiet_ms),
            format!("{:.1}", it.busy_ms),
            format!("{:.1}", it.slowest_busy_ms),
            verdict("10 ms more".into(), it.busy_ms.median <= it.quiet_ms.median + 10.0),
            format!("{:.0} to {:.0}", it.usual_mib, it.peak_mib),
            verdict("under twice".into(), it.peak_mib < 2.0 * it.usual_mib),
        ]
    };
    let headings =
        ["Change", "Beside", "Quiet, ms", "Busy, ms", "Slowest, ms", "Target", "Peak, MiB", "Target"];
    table(headings, rows.iter().map(row))
}

pub fn measure() -> Result<Vec<Neighbour>> {
    progress!("Timing changes beside a namespace that is over its quotas");
    let huge = greedy::service(GREEDY, "huge", Ipv4Addr::new(10, 78, 0, 1), 1000, 1100);
    let loads = [
        (
            "a Service of 1,000 ports and 1,100 endpoints",
            huge,
            "/endpoints/0/addresses/0",
            json!("10.79.0.1"),
            1,
        ),
        ("policies for 2.5 million entries", greedy::policies(GREEDY, 1), PORT, json!(1), 6),
        ("ten times those policies", greedy::policies(GREEDY, 10), PORT, json!(1), 60),
    ];
    let mut rows = Vec::new();
    for (beside, objects, field, other, refused) in loads {
        let mut edits = [0; 2].map(|_| objects[objects.len() - 1].clone());
        edits[1].pointer_mut(field).into_iter().for_each(|value| *value = other.clone());
        ensure!(edits[0] != edits[1], "{beside} has no {field}");
        rows.extend(measure_beside(beside, &objects, &edits, refused)?);
    }
    Ok(rows)
}

/// One of the `edits` goes just ahead of each change that is timed.
fn measure_beside(
    beside: &'static str,
    objects: &[Value],
    edits: &[Value],
    refused: u64,
) -> Result<Vec<Neighbour>> {
    let Scene { server, agent, switches, .. } = &Scene::new()?;
    let process = Process(agent.process_id()?);
    output_of(Command::new("prlimit").args([&format!("--pid={}", process.0), MEMORY_CAP]))?;
    let quiet = switches.iter().map(|it| it.time(server, &[]).map(Spread::of)).collect::<Result<Vec<_>>>()?;
    let usual_mib = process.peak_mib()?;

    objects.iter().try_for_each(|object| server.send(object))?;
    eventually(|| {
        ensure!(agent.metrics()?.sum("tidegate_refused_objects")? == refused, "{beside}: not refused");
        Ok(())
    })?;
    let row = |(switch, quiet_ms): (&Switch, _)| {
        let busy = switch.time(server, edits)?;
        Ok(Neighbour {
            change: switch.name,
            beside,
            quiet_ms,
            slowest_busy_ms: busy.iter().copied().fold(0.0, f64::max),
            busy_ms: Spread::of(busy),
            usual_mib,
            peak_mib: process.peak_mib()?,
        })
    };
    switches.iter().zip(quiet).map(row).collect()
}
