//! `plan` on a running node.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tidegate_lab::Xdp;
use tidegate_lab::address::Node;
use tidegate_scenarios::Lab;

use super::{SHOP, await_reason, run};

const NO_STRANGERS: &str = "
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: no-strangers, annotations: {tidegate.io/audit: 'false'}}
spec:
  podSelector: {matchLabels: {app: web}}
  ingress: [{from: [{podSelector: {matchLabels: {name: client}}}]}]
";

const OPEN: &[&str] = &[
    "client -> web:80/tcp on kept = near",
    "stranger -> web:80/tcp on local = near",
    "stranger -> far:81/tcp on remote = far",
];

fn plan(lab: &Lab, change: &str) -> Result<(i32, Value)> {
    let file = lab.cluster.folder().join("planned.yaml");
    fs::write(&file, change)?;
    run(lab, Node::A, "plan", &format!("-f {}", file.display()))
}

/// Each line stands for one connection in each family.
fn effects(plan: &Value) -> Vec<String> {
    let line = |it: &Value| {
        let cells = [
            &it["fate"],
            &it["count"],
            &it["client"]["pod"],
            &it["server"]["pod"],
            &it["port"],
            &it["service"],
        ];
        cells.map(|cell| cell.to_string().replace('"', "").replace("default/", "")).join(" ")
    };
    let mut lines: Vec<_> = plan["connections"].as_array().into_iter().flatten().map(line).collect();
    lines.sort();
    lines.dedup();
    lines
}

#[test]
fn it_names_what_the_change_then_cuts_and_changes_nothing() -> Result<()> {
    let mut lab = Lab::with_manifests(Xdp::Off)?;
    lab.play(SHOP)?;
    lab.expect(OPEN)?;
    lab.expect(&["stranger -> near:53/tcp = near"])?;
    let operations = |lab: &Lab| lab.agent(Node::A).metrics()?.sum("tidegate_map_operations_total");
    let before = operations(&lab)?;

    let (code, audited) = plan(&lab, &NO_STRANGERS.replace("false", "true"))?;
    assert_eq!(
        effects(&audited),
        ["would_drop 1 stranger far 81 null", "would_drop 1 stranger near 8080 web"]
    );
    assert_eq!(code, 0);
    assert_eq!(plan(&lab, &NO_STRANGERS.replace("from", "form"))?.0, 1);
    assert_eq!(run(&lab, Node::A, "plan", "--delete default/netpol/absent")?.0, 1);
    let (code, forecast) = plan(&lab, NO_STRANGERS)?;
    assert_eq!(
        effects(&forecast),
        ["cut 1 stranger far 81 null", "cut 1 stranger near 8080 web"],
        "{forecast:#}"
    );
    assert_eq!((code, &forecast["cut"]), (3, &json!(4)));
    assert_eq!(operations(&lab)?, before);
    lab.expect(OPEN)?;

    lab.save("change.yaml", NO_STRANGERS)?;
    await_reason(&lab, "stranger", "far", 81, "isolated by default/no-strangers")?;
    let metrics = lab.agent(Node::A).metrics()?;
    let mut written = metrics.by("map", "tidegate_last_sync_written_entries")?;
    written.retain(|_, count| *count > 0);
    let planned = forecast["maps"].as_array().into_iter().flatten();
    let planned: Value =
        planned.map(|it| (it["map"].as_str().unwrap_or_default(), it["written"].clone())).collect();
    assert_eq!(json!(written), planned);

    // What is denied already is not the next change's doing.
    let (code, again) = plan(&lab, NO_STRANGERS)?;
    assert_eq!((code, &again["written"], &again["cut"]), (0, &json!(0), &json!(0)), "{again:#}");
    lab.expect(&[
        OPEN[0],
        "stranger -> web:80/tcp on local = dropped",
        "stranger -> far:81/tcp on remote = dropped",
    ])?;

    // As under `kubectl apply`, the pod keeps its address and the Service its own.
    let (code, relabelled) = plan(&lab, "{apiVersion: v1, kind: Pod, metadata: {name: client}}")?;
    assert_eq!((code, effects(&relabelled)), (3, vec!["cut 1 client near 8080 web".into()]));
    let ports = "[{name: tcp-80, port: 80}, {name: udp-80, port: 80, protocol: UDP}]";
    let (_, same) = plan(
        &lab,
        &format!("{{apiVersion: v1, kind: Service, metadata: {{name: empty}}, spec: {{ports: {ports}}}}}"),
    )?;
    assert_eq!((&same["written"], &same["deleted"]), (&json!(0), &json!(0)), "{same:#}");
    let (code, deletion) = run(&lab, Node::A, "plan", "--delete default/netpol/no-strangers")?;
    assert!(code == 0 && deletion["deleted"].as_u64() > Some(0), "{deletion:#}");
    Ok(())
}

#[test]
fn an_agent_that_keeps_connections_cuts_none() -> Result<()> {
    let mut lab = Lab::with_manifests(Xdp::Off)?;
    let agent = &mut lab.agents[Node::A as usize];
    agent.flags.push("--policy-keep-connections".into());
    agent.start().and_then(|()| agent.wait_ready())?;
    lab.play(SHOP)?;
    lab.expect(&OPEN[..2])?;

    let (code, forecast) = plan(&lab, NO_STRANGERS)?;
    assert_eq!(
        (&forecast["cut"], effects(&forecast)),
        (&json!(0), vec!["kept 1 stranger near 8080 web".into()])
    );
    assert_eq!(
        (code, &forecast["history"][0]["fate"]),
        (3, &json!("cut")),
        "the next connection would be denied"
    );
    lab.save("change.yaml", NO_STRANGERS)?;
    await_reason(&lab, "stranger", "near", 8080, "isolated by")?;
    lab.expect(&OPEN[..2])
}
