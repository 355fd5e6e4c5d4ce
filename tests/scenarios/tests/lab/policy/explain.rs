//! `explain` on a running node.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};
use tidegate::bpf::KernelStore;
use tidegate_core::{MapId, MapStore};
use tidegate_lab::address::Node;
use tidegate_lab::{Family, Xdp, output_of};
use tidegate_scenarios::Lab;

use super::{SHOP, explain};

const POLICY: &str = "
policies:
  web:
    podSelector: {matchLabels: {app: web}}
    ingress: [{from: [{podSelector: {matchLabels: {name: client}}}], ports: [{port: 8080}]}]
services:
  web: {backends: [near], spec: {sessionAffinity: ClientIP}}
";

fn shop() -> Result<Lab> {
    let mut lab = Lab::with_manifests(Xdp::Off)?;
    lab.play(SHOP)?;
    lab.play(POLICY)?;
    Ok(lab)
}

/// What a real packet of these pods would change.
fn traces(lab: &Lab) -> Result<Value> {
    let agent = lab.agent(Node::A);
    let entries = agent.dump_flows()?;
    let of_tcp = entries.iter().map(|entry| &entry["request"]).filter(|key| key["protocol"] == 6);
    let flows: BTreeSet<_> = of_tcp.map(Value::to_string).collect();
    assert!(!flows.is_empty(), "the real connection should be there");
    let metrics = agent.metrics()?;
    Ok(json!([
        flows,
        agent.dump("affinity")?,
        metrics.by("reason", "tidegate_drops_total")?,
        metrics.sum("tidegate_map_operations_total")?
    ]))
}

#[test]
fn the_kernel_agrees_and_keeps_no_trace() -> Result<()> {
    let mut lab = shop()?;
    lab.agents[Node::A as usize].shrink_flow_table()?;
    lab.expect(&["client -> near:8080/tcp on open = near"])?;
    let before = traces(&lab)?;
    let node = Node::A.address().to_string();
    let near_v6 = lab.target("near", 0, Family::V6)?.ip().to_string();
    for (from, to, port, verdict, runs) in [
        ("client", "near", 8080, "allow", 2),
        ("client", &near_v6, 8080, "allow", 2),
        ("client", "near", 81, "deny", 2),
        ("client", "service/web", 80, "allow", 2),
        ("stranger", "web", 80, "deny", 2),
        ("near", "web", 80, "allow", 1),
        ("client", "empty", 80, "deny", 1),
        ("stranger", "far", 8080, "deny", 1),
        ("far", "near", 8080, "deny", 1),
        (&node, "near", 81, "allow", 1),
        ("203.0.113.7", "far", 8080, "deny", 0),
    ] {
        let (code, answer) = explain(&lab, Node::A, from, to, port)?;
        let found = (code, &answer["verdict"], answer["kernel"]["runs"].as_array().map(Vec::len));
        assert_eq!(found, (0, &json!(verdict), Some(runs)), "{from} -> {to}: {answer:#}");
        assert_eq!(answer["kernel"]["agrees"], json!((runs > 0).then_some(true)), "{answer:#}");
    }
    assert_eq!(traces(&lab)?, before);

    let question = ["--from", "default/client", "--to", "default/near", "--port", "81"];
    let table = output_of(lab.agent(Node::A).command("explain").args(question))?;
    assert!(
        table.contains("peer matches, port 81 is not listed") && table.ends_with("Kernel and model agree.\n"),
        "{table}"
    );
    let (code, complaint) = explain(&lab, Node::A, "client", "nobody", 80)?;
    assert!(
        code == 1 && complaint.to_string().contains("the agent knows no Pod default/nobody"),
        "{complaint}"
    );
    Ok(())
}

#[test]
fn a_map_that_was_changed_behind_the_agent_shows() -> Result<()> {
    let mut lab = shop()?;
    let mut store = KernelStore::open(&lab.agent(Node::A).pin_dir)?;
    for (map, from, to, port) in
        [(MapId::Frontends, "client", "web", 80), (MapId::PolicyPods, "stranger", "near", 8080)]
    {
        let mut keys = Vec::new();
        store.visit(map, &mut |key, _| keys.push(key.to_vec()))?;
        keys.iter().try_for_each(|key| store.delete(map, key))?;
        let (code, answer) = explain(&lab, Node::A, from, to, port)?;
        assert_eq!((code, &answer["kernel"]["agrees"]), (1, &json!(false)), "{answer:#}");
    }
    lab.expect(&["stranger -> near:8080 = near"])?;

    let agent = &mut lab.agents[Node::A as usize];
    agent.start().and_then(|()| agent.wait_ready())?;
    let (code, answer) = explain(&lab, Node::A, "stranger", "web", 80)?;
    assert_eq!((code, &answer["kernel"]["agrees"]), (0, &json!(true)), "{answer:#}");
    Ok(())
}
