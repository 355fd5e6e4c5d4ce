//! The tiers decide real connections.

use anyhow::{Result, ensure};
use serde_json::json;
use tidegate_lab::address::Node;
use tidegate_lab::{Xdp, eventually, output_of};
use tidegate_scenarios::Lab;

use super::{SHOP, apply, await_reason, await_status, crd, explain, has_problem, policy, run};

const KINDS: [&str; 3] = ["ClusterNetworkPolicy", "AdminNetworkPolicy", "BaselineAdminNetworkPolicy"];
const WEB: &str = "subject: {pods: {namespaceSelector: {}, podSelector: {matchLabels: {app: web}}}}";
const CLIENT: &str = "subject: {pods: {namespaceSelector: {}, podSelector: {matchLabels: {name: client}}}}";

/// One test, since an API server is slow to start.
#[test]
fn crds_come_and_go_and_their_policies_decide() -> Result<()> {
    let mut lab = Lab::with_api_server(Xdp::Off)?;
    lab.play(SHOP)?;
    await_status(&lab, |status| status["listed"] == true && !has_problem(status, "policies"))?;
    apply(&mut lab, &KINDS.map(crd))?;

    each_tier_has_its_turn(&mut lab)?;
    a_node_peer_follows_the_nodes(&mut lab)?;
    an_unknown_peer_fails_closed(&mut lab)?;
    a_hairpin_meets_a_deny(&mut lab)?;
    an_audited_policy_drops_nothing(&mut lab)?;

    lab.api()?.delete(&KINDS.map(crd))?;
    await_reason(&lab, "stranger", "far", 80, "NetworkPolicy default/web-port")?;
    eventually(|| {
        let (_, answer) = explain(&lab, Node::A, "client", "near", 81)?;
        ensure!(answer["verdict"] == "allow", "the baseline stands: {answer:#}");
        Ok(())
    })?;
    await_reason(&lab, "client", "far", 8080, "isolated by default/web-port")?;
    await_status(&lab, |status| !has_problem(status, "policies") && !has_problem(status, "trial"))?;
    lab.expect(&["stranger -> near:80 = near", "client -> far:8080 = dropped"])
}

fn each_tier_has_its_turn(lab: &mut Lab) -> Result<()> {
    lab.play(
        "policies: {web-port: {podSelector: {matchLabels: {name: far}}, ingress: [{ports: [{port: 80}]}]}}",
    )?;
    let first = format!(
        "{{tier: Admin, priority: 1, {WEB}, ingress: [
           {{name: no-strangers, action: Deny, from: [pods: {{podSelector: {{matchLabels: {{name: stranger}}}}}}]}},
           {{action: Pass, from: [namespaces: {{}}], protocols: [tcp: {{destinationPort: {{range: {{start: 80, end: 81}}}}}}]}}]}}"
    );
    let second = format!("{{priority: 2, {WEB}, ingress: [{{action: Allow, from: [namespaces: {{}}]}}]}}");
    let last = format!(
        "{{{WEB}, ingress: [{{action: Deny, from: [namespaces: {{}}], ports: [portNumber: {{port: 81}}]}}]}}"
    );
    apply(
        lab,
        &[
            policy(KINDS[0], "first", &first)?,
            policy(KINDS[1], "second", &second)?,
            policy(KINDS[2], "default", &last)?,
        ],
    )?;
    await_reason(
        lab,
        "stranger",
        "far",
        80,
        "ClusterNetworkPolicy first (Admin tier, priority 1), spec.ingress[0]",
    )?;
    await_reason(lab, "client", "far", 8080, "AdminNetworkPolicy second")?;
    await_reason(lab, "client", "near", 81, "BaselineAdminNetworkPolicy default (Baseline tier)")?;
    lab.expect(&[
        "stranger -> far:80 = dropped",
        "stranger -> web:80 = dropped",
        "client -> far:8080 = far",
        "client -> far:80/tcp = far",
        "client -> far:81/tcp = dropped",
        "client -> far:81/udp = far",
        "client -> near:80/tcp = near",
        "client -> near:81/tcp = dropped",
    ])
}

/// Of all Nodes, the server's own included.
fn watches_of_nodes(lab: &mut Lab) -> Result<u64> {
    let metrics = output_of(lab.api()?.kubectl().args(["get", "--raw=/metrics"]))?;
    let parts =
        ["apiserver_longrunning_requests{", r#"resource="nodes""#, r#"scope="cluster""#, r#"verb="WATCH""#];
    let line = metrics.lines().find(|line| parts.iter().all(|part| line.contains(part)));
    Ok(line.and_then(|line| line.rsplit(' ').next()).unwrap_or("0").parse()?)
}

fn await_watches(lab: &mut Lab, wanted: u64) -> Result<()> {
    eventually(|| {
        let found = watches_of_nodes(lab)?;
        ensure!(found == wanted, "{found} watches of all Nodes, not {wanted}");
        Ok(())
    })
}

fn a_node_peer_follows_the_nodes(lab: &mut Lab) -> Result<()> {
    let label =
        |lab: &mut Lab, label| output_of(lab.api()?.kubectl().args(["label", "node", "node-b", label]));
    let node_b = Node::B.address().to_string();
    let spec = format!(
        "{{priority: 3, {CLIENT}, egress: [{{action: Deny, to: [nodes: {{matchLabels: {{shy: 'yes'}}}}]}}]}}"
    );
    let nodes = [policy(KINDS[1], "nodes", &spec)?];
    label(lab, "shy=yes")?;
    let idle = watches_of_nodes(lab)?;

    lab.expect(&["client -> node-b:80/tcp on open = node-b"])?;
    let file = lab.cluster.folder().join("nodes.json");
    std::fs::write(&file, nodes[0].to_string())?;
    let (code, plan) = run(lab, Node::A, "plan", &format!("-f {}", file.display()))?;
    assert_eq!((code, &plan["connections"][0]["server"]["address"]), (3, &json!(node_b)), "{plan:#}");

    apply(lab, &nodes)?;
    await_reason(lab, "client", &node_b, 80, "AdminNetworkPolicy nodes")?;
    await_watches(lab, idle + 2)?;
    lab.expect(&[
        "client -> node-b:80 = dropped",
        "client -> node-a:80 = node-a",
        "stranger -> node-b:80 = node-b",
    ])?;
    label(lab, "shy-")?;
    await_reason(lab, "client", &node_b, 80, "no policy isolates")?;
    lab.expect(&["client -> node-b:80 = node-b"])?;
    lab.api()?.delete(&nodes)?;
    await_watches(lab, idle)
}

fn an_unknown_peer_fails_closed(lab: &mut Lab) -> Result<()> {
    let spec = format!(
        "{{tier: Admin, priority: 4, {CLIENT}, egress: [
           {{action: Accept, to: [domainNames: [example.com], pods: {{podSelector: {{matchLabels: {{name: near}}}}}}]}},
           {{action: Pass, to: [future: {{}}], protocols: [tcp: {{destinationPort: {{number: 1}}}}]}}]}}"
    );
    let names = [policy(KINDS[0], "names", &spec)?];
    apply(lab, &names)?;
    let problem = "ClusterNetworkPolicy names: spec.egress[1].to[0]: `future` is not one of";
    await_status(lab, |status| has_problem(status, problem) && has_problem(status, "--dns-server"))?;
    await_reason(lab, "client", "stranger", 80, "names (Admin tier, priority 4), spec.egress[1]")?;
    lab.expect(&[
        "client -> stranger:80 = dropped",
        "client -> outside:80 = dropped",
        "client -> near:80 = near",
    ])?;
    lab.api()?.delete(&names)?;
    await_status(lab, |status| !has_problem(status, "names") && !has_problem(status, "--dns-server"))
}

fn a_hairpin_meets_a_deny(lab: &mut Lab) -> Result<()> {
    await_reason(lab, "near", "web", 80, "a pod can reach itself")?;
    lab.expect(&["near -> web:80/tcp on hairpin = near"])?;
    let spec =
        format!("{{tier: Admin, priority: 0, {WEB}, ingress: [{{action: Deny, from: [namespaces: {{}}]}}]}}");
    let shut = [policy(KINDS[0], "shut", &spec)?];
    let file = lab.cluster.folder().join("shut.json");
    std::fs::write(&file, shut[0].to_string())?;
    let (_, plan) = run(lab, Node::A, "plan", &format!("-f {}", file.display()))?;
    let mut cut = plan["connections"].as_array().into_iter().flatten();
    assert!(cut.any(|it| it["client"] == it["server"] && it["service"] == "default/web"), "{plan:#}");

    apply(lab, &shut)?;
    await_reason(lab, "near", "web", 80, "ClusterNetworkPolicy shut")?;
    await_reason(lab, "near", "near", 80, "a pod can always reach itself")?;
    lab.expect(&["near -> web:80 = dropped"])?;
    lab.api()?.delete(&shut)?;
    await_reason(lab, "near", "web", 80, "a pod can reach itself")
}

fn an_audited_policy_drops_nothing(lab: &mut Lab) -> Result<()> {
    let spec = format!(
        "{{tier: Baseline, priority: 5, {CLIENT}, egress: [{{action: Deny, to: [namespaces: {{}}]}}]}}"
    );
    let mut trial = [policy(KINDS[0], "trial", &spec)?];
    trial[0]["metadata"]["annotations"] = json!({"tidegate.io/audit": "true"});
    apply(lab, &trial)?;
    await_reason(lab, "client", "stranger", 80, r#""would_drop":"ClusterNetworkPolicy trial"#)?;
    lab.expect(&["client -> stranger:80 = stranger"])?;

    trial[0]["metadata"]["annotations"] = json!({"tidegate.io/audit": "yes"});
    apply(lab, &trial)?;
    await_status(lab, |status| has_problem(status, "trial: metadata.annotations[tidegate.io/audit]"))?;
    await_reason(lab, "client", "stranger", 80, r#""reason":"ClusterNetworkPolicy trial"#)?;
    lab.expect(&["client -> stranger:80 = dropped"])
}
