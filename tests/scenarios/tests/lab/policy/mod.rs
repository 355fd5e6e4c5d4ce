//! Cluster policies with a real API server, and `explain` and `plan` on a running node.

mod explain;
mod mistakes;
mod plan;
mod tiers;
mod versions;
mod watches;
mod ways_in;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::{eventually, output_of};
use tidegate_scenarios::Lab;

const GROUP: &str = "policy.networking.k8s.io";

const SHOP: &str = "
pods:
  client: {node: a}
  stranger: {node: a}
  near: {node: a, labels: {app: web}}
  far: {node: b, labels: {app: web}}
services:
  web: {backends: [near]}
  empty: {}
";

fn version(kind: &str) -> &'static str {
    if kind == "ClusterNetworkPolicy" { "v1alpha2" } else { "v1alpha1" }
}

/// It checks nothing, so it also lets through what a newer CRD would.
pub fn crd(kind: &str) -> Value {
    let plural = kind.to_lowercase().replace("policy", "policies");
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{GROUP}"), "annotations": {"api-approved.kubernetes.io": "unapproved, a test"}},
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version(kind), "served": true, "storage": true, "schema": schema}],
        },
    })
}

pub fn policy(kind: &str, name: &str, spec: &str) -> Result<Value> {
    let spec: Value = serde_saphyr::from_str(spec)?;
    Ok(
        json!({"apiVersion": format!("{GROUP}/{}", version(kind)), "kind": kind, "metadata": {"name": name}, "spec": spec}),
    )
}

/// A new CRD takes a moment to be served.
pub fn apply(lab: &mut Lab, objects: &[Value]) -> Result<()> {
    let api = lab.api()?;
    eventually(|| api.apply(objects))
}

/// The exit status of a command on a node, and what it printed as JSON.
fn run(lab: &Lab, node: Node, subcommand: &str, arguments: &str) -> Result<(i32, Value)> {
    let output = lab
        .agent(node)
        .command(subcommand)
        .args(arguments.split_whitespace())
        .args(["-o", "json"])
        .output()?;
    let printed = serde_json::from_slice(&output.stdout);
    Ok((
        output.status.code().unwrap_or(-1),
        printed.unwrap_or_else(|_| String::from_utf8_lossy(&output.stderr).into()),
    ))
}

fn explain(lab: &Lab, node: Node, from: &str, to: &str, port: u16) -> Result<(i32, Value)> {
    let end = |name: &str| if name.contains(['.', ':']) { name.into() } else { format!("default/{name}") };
    run(lab, node, "explain", &format!("--from {} --to {} --port {port}", end(from), end(to)))
}

/// Waits until both agents give a reason that holds `text`, and their kernels do not disagree.
fn await_reason(lab: &Lab, from: &str, to: &str, port: u16, text: &str) -> Result<()> {
    Node::ALL.into_iter().try_for_each(|node| {
        eventually(|| {
            let (code, answer) = explain(lab, node, from, to, port)?;
            ensure!(
                code == 0 && answer["connections"].to_string().contains(text),
                "no {text:?} in {answer:#}"
            );
            Ok(())
        })
    })
}

fn await_status(lab: &Lab, holds: impl Fn(&Value) -> bool) -> Result<()> {
    eventually(|| {
        let status =
            serde_json::from_str(&output_of(lab.agent(Node::A).command("status").args(["-o", "json"]))?)?;
        ensure!(holds(&status), "the status is {status:#}");
        Ok(())
    })
}

fn has_problem(status: &Value, text: &str) -> bool {
    status["problems"].to_string().contains(text)
}
