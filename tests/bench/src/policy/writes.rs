//! What policies take in the kernel's maps, and what a change costs there.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::Value;
use tidegate::source::manifests;
use tidegate_core::MapId;
use tidegate_lab::objects::manifest;
use tidegate_packets::Rig;

use super::objects::{Objects, REPLICAS, Workload, own_policy, tangled_policy};
use super::place_local_pods;

#[derive(Serialize)]
pub struct Cost {
    pub change: &'static str,
    /// Puts, deletions and the commit.
    pub operations: usize,
    pub target: Option<usize>,
    pub compile_ms: f64,
    pub write_ms: f64,
    /// Entries afterwards.
    pub peers: usize,
    pub rules: usize,
}

pub fn measure(objects: Objects) -> Result<Vec<Cost>> {
    eprintln!("==> Policy: compiling and writing");
    let replica = || [objects.pod(Workload { namespace: 0, app: 1 }, REPLICAS)];
    let mut elsewhere = own_policy(Workload { namespace: 0, app: 2 });
    elsewhere["metadata"]["name"] = "elsewhere".into();
    let mut costs = Rig::with(|rig| {
        place_local_pods(rig)?;
        let everything = objects.namespaces().chain(objects.pods()).chain(objects.policies());
        Ok(vec![
            cost(rig, "first sync", None, everything)?,
            cost(rig, "another replica of a remote workload", Some(1), replica())?,
            cost(rig, "a policy that selects no local pod", Some(0), [elsewhere])?,
        ])
    })?;
    costs.extend(Rig::with(|rig| {
        place_local_pods(rig)?;
        let mut quotas = rig.engine.quotas().clone();
        quotas.namespace_policy_entries = 1 << 20;
        rig.engine.set_quotas(quotas);
        Ok([
            cost(rig, "bad case: first sync", None, objects.tangle())?,
            cost(rig, "bad case: another replica", Some(1), replica())?,
            cost(rig, "bad case: one policy rewritten", None, [tangled_policy(0, 1)])?,
        ])
    })?);
    Ok(costs)
}

fn cost(
    rig: &mut Rig,
    change: &'static str,
    target: Option<usize>,
    objects: impl IntoIterator<Item = Value>,
) -> Result<Cost> {
    let loaded = manifests::parse("bench.yaml", manifest(objects).as_bytes(), "here");
    ensure!(loaded.problems.is_empty(), "{change}: {:?}", loaded.problems);
    let start = Instant::now();
    loaded.events.into_iter().for_each(|event| rig.engine.observe(event));
    let plan = rig.engine.plan();
    let compiled = start.elapsed();

    let mut store = tidegate::bpf::KernelStore::open(&rig.pin_dir)?;
    let start = Instant::now();
    let report = rig.engine.apply(plan, &mut store);
    let written = start.elapsed();
    ensure!(report.failures.is_empty(), "{change}: {:?}", report.failures);
    ensure!(rig.engine.oversized().next().is_none(), "{change}: a policy was left out");

    let [peers, rules] = [MapId::PolicyPeers, MapId::PolicyRules].map(|map| rig.engine.tables().len(map));
    let [compile_ms, write_ms] = [compiled, written].map(|time| time.as_secs_f64() * 1000.0);
    Ok(Cost { change, operations: report.operations(), target, compile_ms, write_ms, peers, rules })
}
