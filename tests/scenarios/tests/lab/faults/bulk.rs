//! A revocation arrives while a large Service change is being written.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tidegate::bpf::{KernelStore, RawMap};
use tidegate_core::MapStore;
use tidegate_lab::address::Node;
use tidegate_lab::eventually;

use super::{traffic, web_lab};

const SERVICES: usize = 150;
const PORTS: usize = 40;

/// 240,000 backends, in little text.
fn bulk() -> String {
    let ports: Vec<_> = (1..=PORTS).map(|port| json!({"name": format!("p{port}"), "port": port})).collect();
    let endpoints: Vec<_> = (1..=40).map(|host| json!({"addresses": [format!("10.77.0.{host}")]})).collect();
    let objects = (1..=SERVICES).flat_map(|number| {
        let name = format!("bulk-{number}");
        let metadata = json!({"name": name, "labels": {"kubernetes.io/service-name": name}});
        let spec = json!({"clusterIP": format!("10.78.0.{number}"), "ports": ports});
        [
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}),
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
                "addressType": "IPv4", "ports": ports, "endpoints": endpoints,
            }),
        ]
    });
    json!({"apiVersion": "v1", "kind": "List", "items": Value::from_iter(objects)}).to_string()
}

fn until(complaint: &'static str, holds: impl Fn() -> Result<bool>) -> Result<()> {
    eventually(|| holds()?.then_some(()).context(complaint))
}

#[test]
fn a_revocation_overtakes_a_large_save_that_is_being_written() -> Result<()> {
    let mut lab = web_lab(&[])?;
    // It would only take CPU time from the other.
    lab.agents[Node::B as usize].kill();
    let (traffic, pin_dir) = (traffic(&lab)?, lab.agent(Node::A).pin_dir.clone());
    let (store, count) =
        (KernelStore::open(&pin_dir)?, |map| anyhow::Ok(RawMap::open(&pin_dir.join(map))?.count()?));
    let (sets, frontends, epoch) = (count("backend_sets")?, count("frontends")?, store.epoch()?);

    lab.save("bulk.json", &bulk())?;
    until("the save is not being written", || Ok(count("backend_sets")? > sets))?;
    lab.change("policies: {shut: {podSelector: {matchLabels: {name: stranger}}}}")?;
    until("the revocation is not in force", || Ok(store.epoch()? != epoch))?;
    assert_eq!(count("frontends")?, frontends, "the save's frontends, which come last, were there first");
    // The last frontend of the save. The answer must wait for it.
    let mut explain = lab.agent(Node::A).command("explain");
    explain.args(["--from", "default/client", "--to", &format!("10.78.0.{SERVICES}"), "--port", "40"]);
    let answer = explain.output()?;
    ensure!(String::from_utf8_lossy(&answer.stdout).contains(&format!("bulk-{SERVICES}")), "{answer:?}");
    lab.expect(&["client -> stranger:80/udp = dropped"])?;

    until("the save is not whole", || Ok(count("frontends")? == frontends + SERVICES * PORTS))?;
    traffic.finish()
}
