//! `explain` against real packets, where a node masquerades the client, and for workloads.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::{Node, PODS, in_family};
use tidegate_lab::{Cluster, Family, Network, SILENCE, TIMEOUT, Transport, Xdp, eventually, output_of};
use tidegate_scenarios::Lab;

use super::explain;

/// The backends admit the outside host and the pod `client`, and no node.
const SHOP: &str = "
pods:
  client: {node: a}
  near: {node: a, labels: {app: web}}
  far: {node: b, labels: {app: web}}
services:
  on-a: {type: LoadBalancer, backends: [near]}
  on-b: {type: LoadBalancer, backends: [far]}
  local: {type: LoadBalancer, backends: [far], spec: {externalTrafficPolicy: Local}}
policies:
  web:
    podSelector: {matchLabels: {app: web}}
    ingress: [{from: [{ipBlock: {cidr: outside}}, {podSelector: {matchLabels: {name: client}}}]}]
";

const NODES_TOO: &str = "
policies:
  nodes:
    podSelector: {matchLabels: {app: web}}
    ingress: [{from: [{ipBlock: {cidr: node-a}}, {ipBlock: {cidr: node-b}}]}]
";

const ONLY_TO_PODS: &str = "
policies:
  client:
    podSelector: {matchLabels: {name: client}}
    policyTypes: [Egress]
    egress: [{to: [{podSelector: {}}]}]
";

/// What the agents on `nodes` say of `CLIENT -> TARGET:PORT`.
fn answers(lab: &Lab, nodes: &[Node], line: &str, family: Family) -> Result<Vec<Value>> {
    let (client, target) = lab.path(line, family)?;
    let (from, to) = (lab.host(client)?.ip(family).to_string(), target.ip().to_string());
    let ask = |&node| {
        let (code, answer) = explain(lab, node, &from, &to, target.port())?;
        ensure!(code == 0, "{line} on {}: {answer:#}", node.name());
        Ok(answer)
    };
    nodes.iter().map(ask).collect()
}

/// What `explain` says of it on a copy of the API server's objects.
fn answer_on_manifests(lab: &Lab, line: &str, family: Family) -> Result<Value> {
    let (client, target) = lab.path(line, family)?;
    let question =
        format!("--from {} --to {} --port {}", lab.host(client)?.ip(family), target.ip(), target.port());
    let mut command = lab.agent(Node::A).command("explain");
    command
        .args(question.split(' '))
        .args(["-o", "json", "--manifests"])
        .arg(lab.cluster.folder().join("all.json"));
    Ok(serde_json::from_str(&output_of(&mut command)?)?)
}

/// The client as the server sees it, if a real connection is answered.
fn connect(lab: &Lab, line: &str, family: Family, should_work: bool) -> Result<Option<SocketAddr>> {
    let (client, target) = lab.path(line, family)?;
    let outcome =
        lab.host(client)?.ask(Transport::Tcp, target, if should_work { TIMEOUT } else { SILENCE })?;
    Ok(outcome.answer().ok().map(|answer| answer.peer))
}

/// A real connection must fare as each answer says, and arrive from an address that the answer shows.
fn judge(lab: &Lab, line: &str, family: Family, works: bool, answers: &[Value]) -> Result<()> {
    let peer = connect(lab, line, family, works)?;
    assert_eq!(peer.is_some(), works, "{line}");
    // The backend's own node masquerades at the veth, after policy has seen the client.
    let gateways = Node::ALL.map(|node| in_family(family, node.gateway()));
    let is_masqueraded_at_veth = peer.is_some_and(|peer| gateways.contains(&peer.ip()));
    for answer in answers {
        assert_eq!(answer["verdict"], if works { "allow" } else { "deny" }, "{line}: {answer:#}");
        let shows = |way: &Value| {
            if is_masqueraded_at_veth {
                return way["masqueraded_as"].is_null();
            }
            let seen = way["masqueraded_as"].as_str().or(way["source"]["address"].as_str());
            seen.and_then(|address| address.parse().ok()) == peer.map(|peer| peer.ip())
        };
        let mut ways = answer["connections"].as_array().into_iter().flatten();
        assert!(!works || ways.any(shows), "{line} came from {peer:?}: {answer:#}");
    }
    Ok(())
}

/// Plays a step, and judges each line on both nodes and on manifests.
fn play(lab: &mut Lab, step: &str, lines: &[(&str, bool)]) -> Result<()> {
    lab.play(step)?;
    let kinds = "nodes,namespaces,pods,services,endpointslices,networkpolicies";
    let objects = output_of(lab.api()?.kubectl().args(["get", kinds, "-A", "-o", "json"]))?;
    fs::write(lab.cluster.folder().join("all.json"), objects)?;
    for (&(line, works), family) in lines.iter().zip(Family::ALL.into_iter().cycle()) {
        let mut all = answers(lab, &Node::ALL, line, family)?;
        all.push(answer_on_manifests(lab, line, family)?);
        judge(lab, line, family, works, &all)?;
    }
    Ok(())
}

#[test]
fn every_way_in_is_explained_as_packets_find_it() -> Result<()> {
    let mut lab = Lab::with_api_server(Xdp::Off)?;
    let lines = [
        ("outside -> on-a@node-a:80", true),
        ("outside -> on-b@node-a:80", false),
        ("outside -> on-a@node-b:80", false),
        ("outside -> on-b@node-b:80", true),
        ("outside -> on-b@lb:80", false),
        ("outside -> local@node-b:80", true),
        ("outside -> local@node-a:80", false),
        ("client -> on-a@node-b:80", false),
        ("client -> on-b@node-a:80", false),
        ("client -> on-b:80", true),
        ("node-a -> on-b:80", false),
        ("node-a -> on-a:80", true),
    ];
    play(&mut lab, SHOP, &lines)?;
    // This balancer happens to use node a. By node b, as its NodePort has shown, the client would be dropped.
    assert!(connect(&lab, "outside -> on-a@lb:80", Family::V4, true)?.is_some());
    for answer in answers(&lab, &Node::ALL, "outside -> on-a@lb:80", Family::V4)? {
        assert_eq!(answer["verdict"], "deny");
        assert!(answer["notes"].to_string().contains("by way of node-b."), "{answer:#}");
    }
    a_cni_may_masquerade_a_pod_on_its_way_to_another_node(&lab)?;
    workloads_are_known_by_their_pods(&mut lab)?;

    let lines = [
        ("outside -> on-b@node-a:80", true),
        ("outside -> on-a@node-b:80", true),
        ("outside -> on-b@lb:80", true),
        ("client -> on-a@node-b:80", true),
        ("client -> on-b@node-b:80", true),
    ];
    play(&mut lab, NODES_TOO, &lines)?;
    play(&mut lab, ONLY_TO_PODS, &[("client -> on-b@node-b:80", false), ("client -> on-b@node-a:80", true)])
}

/// The answer has a way for either kind of CNI. From here on, node a has the kind that masquerades.
fn a_cni_may_masquerade_a_pod_on_its_way_to_another_node(lab: &Lab) -> Result<()> {
    let line = "client -> on-b@node-b:80";
    let mut all = answers(lab, &Node::ALL, line, Family::V4)?;
    all.push(answer_on_manifests(lab, line, Family::V4)?);
    for answer in &all {
        let ways = answer["connections"].as_array().into_iter().flatten();
        let ways = Value::from_iter(ways.map(|way| json!([way["masqueraded_as"], way["verdict"]])));
        assert_eq!(ways, json!([[null, "allow"], [Node::A.address(), "deny"]]));
    }
    assert!(connect(lab, line, Family::V4, true)?.is_some());

    let pods = PODS.cidr(Family::V4);
    let rule = format!("-t nat -A POSTROUTING -s {pods} ! -d {pods} -j MASQUERADE");
    output_of(lab.cluster.node(Node::A).netns.command("iptables").args(rule.split(' ')))?;
    judge(lab, line, Family::V4, false, &all)
}

fn workloads_are_known_by_their_pods(lab: &mut Lab) -> Result<()> {
    for (pod, kind, name) in [
        ("near", "ReplicaSet", "web-5d9c"),
        ("far", "ReplicaSet", "web-5d9c"),
        ("client", "StatefulSet", "db"),
    ] {
        let owner =
            json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": name, "controller": true});
        let patch =
            json!({"metadata": {"labels": {"pod-template-hash": "5d9c"}, "ownerReferences": [owner]}});
        output_of(lab.api()?.kubectl().args([
            "patch",
            "pod",
            pod,
            "--type=merge",
            "-p",
            &patch.to_string(),
        ]))?;
    }
    lab.expect(&[
        "client -> near:8080/tcp = near",
        "client -> far:8080/tcp = far",
        "far -> near:8080/tcp = dropped",
    ])?;
    for (node, from, to, verdict, pod) in [
        (Node::A, "sts/db", "deployment/web", "allow", "near"),
        (Node::B, "db", "web", "allow", "far"),
        (Node::B, "web", "near", "deny", "far"),
    ] {
        let note = format!("Pod default/{pod} stands for the Deployment default/web.");
        eventually(|| {
            let (_, answer) = explain(lab, node, from, to, 8080)?;
            ensure!(answer["notes"].to_string().contains(&note), "{answer:#}");
            ensure!(answer["verdict"] == verdict && answer["kernel"]["agrees"] == true, "{answer:#}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn over_an_overlay_a_node_knows_its_own_source_and_says_where_it_guesses() -> Result<()> {
    let mut lab = Lab::on(Cluster::with_network(Xdp::Off, Network::Tun)?)?;
    let agent = &mut lab.agents[Node::A as usize];
    agent.flags.push("--masquerade-all".into());
    agent.start().and_then(|()| agent.wait_ready())?;
    lab.play(SHOP)?;
    let judge_on_a = |lab: &Lab, line, family, works| {
        judge(lab, line, family, works, &answers(lab, &[Node::A], line, family)?)
    };
    judge_on_a(&lab, "client -> on-a:80", Family::V4, true)?;
    judge_on_a(&lab, "client -> on-b:80", Family::V4, false)?;

    let tunnel = Node::A.pods().host(0);
    lab.play(&NODES_TOO.replace("node-a", &format!("{tunnel}/32")))?;
    for family in Family::ALL {
        judge_on_a(&lab, "client -> on-b:80", family, true)?;
        judge_on_a(&lab, "outside -> on-b@node-a:80", family, true)?;
    }
    let notes = answers(&lab, &Node::ALL, "outside -> on-b@node-a:80", Family::V4)?;
    let is_guess = Vec::from_iter(notes.iter().map(|answer| answer["notes"].to_string().contains("a guess")));
    assert_eq!(is_guess, [false, true]);
    Ok(())
}
