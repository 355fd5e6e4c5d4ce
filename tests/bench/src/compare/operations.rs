//! What one endpoint change writes to the maps.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use tidegate_lab::{Agent, eventually};

use crate::objects::{ENDPOINTS, Service};
use crate::server::Server;

/// Time for any further write that a change causes to show.
const QUIET: Duration = Duration::from_millis(500);

#[derive(Serialize)]
pub struct Change {
    pub change: &'static str,
    pub writes: u64,
    pub deletions: u64,
}

pub fn count(server: &Server, agent: &Agent, services: u32) -> Result<Vec<Change>> {
    progress!("Counting what an endpoint change writes");
    let service = Service(services / 2);
    // Churn may have changed it.
    server.replace(&service.slice(service.pods()))?;
    thread::sleep(QUIET);
    let publish = |change, pods: &[u32]| {
        let before = operations(agent)?;
        server.replace(&service.slice(pods.iter().copied()))?;
        eventually(|| {
            ensure!(operations(agent)? != before, "the agent wrote nothing after: {change}");
            Ok(())
        })?;
        thread::sleep(QUIET);
        let after = operations(agent)?;
        anyhow::Ok(Change { change, writes: after[0] - before[0], deletions: after[1] - before[1] })
    };

    let (unused_pod, middle) = (Service(services).pods().start, ENDPOINTS as usize / 2);
    let mut pods: Vec<_> = service.pods().collect();
    pods.push(unused_pod);
    let added = publish("add an endpoint", &pods)?;
    pods.remove(middle);
    let removed = publish("remove one from the middle", &pods)?;
    pods[middle] = unused_pod + 1;
    let replaced = publish("replace one", &pods)?;
    Ok(vec![added, removed, replaced])
}

/// Writes and deletions so far, in all maps.
fn operations(agent: &Agent) -> Result<[u64; 2]> {
    let metrics = agent.metrics()?;
    let total = |op| metrics.sum(&format!(r#"tidegate_map_operations_total{{op="{op}"}}"#));
    Ok([total("write")?, total("delete")?])
}
