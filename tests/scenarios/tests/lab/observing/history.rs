//! `flows --since`, and `plan` on the history, with real connections.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::objects::{Edit, policy};
use tidegate_lab::{Agent, Family, TIMEOUT, Transport, Xdp, eventually, output_of};
use tidegate_scenarios::Lab;

const SHOP: &str = "
pods:
  client: {node: a}
  job: {node: a}
  stranger: {node: b}
  web: {node: a, labels: {app: web}}
services:
  front: {backends: [web]}
policies:
  web:
    podSelector: {matchLabels: {app: web}}
    ingress: [{from: [{podSelector: {matchExpressions: [{key: name, operator: In, values: [client, job]}]}}]}]
";

fn history(agent: &Agent, flags: &str) -> Result<Value> {
    let printed = output_of(agent.command("flows").args(["-o", "json"]).args(flags.split(' ')))?;
    Ok(serde_json::from_str(&printed)?)
}

/// The cells of each path, without those of the lab's own pods.
fn paths(agent: &Agent, flags: &str) -> Result<Vec<String>> {
    let line = |it: &Value| {
        let ends = ["client", "server"].map(|end| &it[end]["workload"]["name"]);
        let rest = ["port", "service", "direction", "verdict", "policies", "count"].map(|field| &it[field]);
        let cells = Vec::from_iter(ends.into_iter().chain(rest).map(Value::to_string));
        cells.join(" ").replace('"', "").replace("default/", "")
    };
    let all = history(agent, &format!("{flags} -n default"))?;
    let lines = all["paths"].as_array().into_iter().flatten().map(line);
    Ok(lines.filter(|line| !line.contains("barrier")).collect())
}

fn gaps(agent: &Agent) -> Result<Vec<Value>> {
    let all = history(agent, "--since 1h")?;
    Ok(all["gaps"].as_array().into_iter().flatten().map(|gap| gap["reason"].clone()).collect())
}

#[test]
fn short_connections_and_pods_that_have_gone_are_kept_through_a_restart() -> Result<()> {
    let mut lab = Lab::with_manifests(Xdp::Off)?;
    lab.play(SHOP)?;
    let ask = |lab: &Lab, client: &str| {
        lab.host(client)?.ask(Transport::Tcp, lab.target("front", 80, Family::V4)?, TIMEOUT)?.answer()
    };
    (0..3).try_for_each(|_| ask(&lab, "client").map(drop))?;
    ask(&lab, "job")?;
    lab.play("pods: {job: null}")?;
    let stranger = lab.host("stranger")?;
    stranger.ask(Transport::Udp, (lab.host("web")?.address, 81).into(), TIMEOUT / 100)?;

    let agent = lab.agent(Node::A);
    let denied = "stranger web 81 null ingress deny [web] 1";
    let mut expected = [
        "client web 8080 null ingress allow [web] 3",
        "client web 8080 front egress allow [] 3",
        "job web 8080 null ingress allow [web] 1",
        "job web 8080 front egress allow [] 1",
        denied,
    ];
    assert_eq!(paths(agent, "--since 15m")?, expected);
    assert_eq!(paths(agent, "--since 15m --policy web --verdict deny")?, [denied]);
    let drops = "tidegate_workload_drops_total{direction=\"ingress\",workload=\"web\",workload_namespace=\"default\"}";
    assert_eq!(agent.metrics()?.sum(drops)?, 1);
    let table = output_of(agent.command("flows").args(["--since", "15m", "--port", "81"]))?;
    assert!(table.contains("default/pod/stranger") && table.contains("isolated by default/web"), "{table}");

    // The programs count on while no agent runs.
    lab.agents[0].stop()?;
    ask(&lab, "client")?;
    lab.agents[0].start().and_then(|()| lab.agents[0].wait_ready())?;
    (expected[0], expected[1]) =
        ("client web 8080 null ingress allow [web] 4", "client web 8080 front egress allow [] 4");
    assert_eq!(paths(lab.agent(Node::A), "--since 15m")?, expected);
    let unsaved = json!("the agent ended without saving it");
    assert!(!gaps(lab.agent(Node::A))?.contains(&unsaved));

    lab.agents[0].kill();
    lab.agents[0].start().and_then(|()| lab.agents[0].wait_ready())?;
    let agent = lab.agent(Node::A);
    assert!(gaps(agent)?.contains(&unsaved));

    // The pod `job` has gone, and no connection is open.
    let only_client = json!({"ingress": [{"from": [{"podSelector": {"matchLabels": {"name": "client"}}}]}]});
    let change = policy("web", only_client)
        .with("spec.podSelector.matchLabels.app", "web")
        .with("metadata.namespace", "");
    let file = lab.cluster.folder().join("planned.yaml");
    let plan = |change: &Value, flags: &[&str]| {
        fs::write(&file, change.to_string())?;
        let output = agent.command("plan").arg("-f").arg(&file).args(flags).output()?;
        anyhow::Ok((output.status.code(), String::from_utf8(output.stdout)?))
    };
    let (code, text) = plan(&change, &[])?;
    assert!(code == Some(3) && text.contains("deny 1 path") && text.contains("default/pod/job"), "{text}");
    assert_eq!(plan(&change, &["-n", "other"])?.0, Some(0));
    let (code, text) = plan(&change.with("metadata.annotations", json!({"tidegate.io/audit": "true"})), &[])?;
    assert!(code == Some(0) && text.contains("would drop"), "{text}");
    Ok(())
}

#[test]
fn a_connection_that_lasts_stays_in_the_recent_history() -> Result<()> {
    let mut lab = Lab::with_manifests(Xdp::Off)?;
    lab.play(SHOP)?;
    lab.expect(&["client -> front:80/tcp on kept = web"])?;
    let agent = &mut lab.agents[0];
    agent.stop()?;
    // The first sweep of the next agent is all that can know of it.
    fs::remove_file(agent.state_dir.join("history"))?;
    tidegate::bpf::Paths::open(&agent.pin_dir)?.take().for_each(drop);
    agent.start().and_then(|()| agent.wait_ready())?;
    eventually(|| {
        let found = paths(agent, "--since 1m --service default/front")?;
        ensure!(found == ["client web 8080 front egress allow [] 0"], "{found:?}");
        Ok(())
    })
}
