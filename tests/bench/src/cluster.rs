//! The agent on a real API server: its start, and what one endpoint change costs.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;
use tidegate_lab::address::Node;
use tidegate_lab::{Agent, ApiServer, Cluster, Xdp, eventually, tidegate_binary};

use crate::agent::{Start, measure_starts, peak_mib};
use crate::objects::{CLUSTER_IPS, ENDPOINTS, Service};

const WRITERS: usize = 4;
const SERVICES_IN_A_BATCH: u32 = 250;
/// Time for any further write that a change causes to show.
const QUIET: Duration = Duration::from_millis(500);

#[derive(Serialize)]
pub struct Change {
    pub change: &'static str,
    pub writes: u64,
    pub deletions: u64,
}

pub fn measure(services: u32) -> Result<(Start, Vec<Change>)> {
    eprintln!("==> Starting etcd and kube-apiserver");
    let cluster = Cluster::new(Xdp::Native)?;
    let mut api = ApiServer::new(&cluster)?;
    api.start()?;
    populate(&api, services)?;

    let mut agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, api.source());
    let mut start = measure_starts("an API server", &mut agent, services)?;
    let changes = change_endpoints(&api, &agent, services)?;
    start.peak_mib = start.peak_mib.max(peak_mib(&agent)?);
    Ok((start, changes))
}

fn populate(api: &ApiServer, services: u32) -> Result<()> {
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": Node::A.name()},
        "status": {"addresses": [{"type": "InternalIP", "address": Node::A.address()}]},
    });
    // The lab's own range is too small.
    let range = json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "ServiceCIDR",
        "metadata": {"name": "bench"},
        "spec": {"cidrs": [CLUSTER_IPS]},
    });
    api.create(&[node, range])?;
    // The server takes a moment to allocate from a new range.
    let [service, slice] = Service(0).objects();
    eventually(|| api.create(std::slice::from_ref(&service)))?;
    api.create(&[slice])?;

    let (next, created) = (AtomicU32::new(1), AtomicU32::new(1));
    let write = || loop {
        let first = next.fetch_add(SERVICES_IN_A_BATCH, Ordering::Relaxed);
        let batch = first..services.min(first + SERVICES_IN_A_BATCH);
        if batch.is_empty() {
            return Ok(());
        }
        let count = batch.end - batch.start;
        api.create(&batch.map(Service).flat_map(Service::objects).collect::<Vec<_>>())?;
        eprintln!(
            "    created {} of {services} Services",
            created.fetch_add(count, Ordering::Relaxed) + count
        );
    };
    thread::scope(|scope| {
        let writers = [(); WRITERS].map(|()| scope.spawn(write));
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer panicked"))
    })
}

fn change_endpoints(api: &ApiServer, agent: &Agent, services: u32) -> Result<Vec<Change>> {
    eprintln!("==> Changing endpoints");
    let service = Service(services / 2);
    let publish = |change, pods: &[u32]| {
        let before = operations(agent)?;
        api.apply(&[service.slice(pods.iter().copied())])?;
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
