//! Nodes that cannot be asked, and users who may not ask.

use anyhow::{Result, ensure};
use serde_json::json;
use tidegate_lab::{Plugin, eventually, output_of};
use tidegate_scenarios::Lab;

use super::{items, says};

pub fn forbidden_user(lab: &mut Lab, plugin: &Plugin) -> Result<()> {
    says(plugin, "status --context outsider", 1, &["forbidden", "--agent-namespace"])?;
    let api = lab.api()?;
    let grant = |name: &str, rights: &str| {
        let kubectl =
            |line: String| output_of(api.kubectl().args(line.split(' ')).arg("--namespace=kube-system"));
        kubectl(format!("create role {name} {rights}"))?;
        kubectl(format!("create rolebinding {name} --role={name} --user=outsider"))
    };
    let status = "status --context outsider --agent-namespace kube-system";
    grant("look", "--verb=list --resource=pods")?;
    eventually(|| says(plugin, status, 1, &["node-a: cannot exec", "node-b: cannot exec", "pods/exec"]))?;
    grant("enter", "--verb=get --resource=pods/exec")?;
    eventually(|| says(plugin, status, 4, &["node-a ready", "node-b ready", "may not list Nodes"]))?;
    says(plugin, &format!("{status} --node node-a"), 0, &["node-a ready"]).map(drop)
}

/// A pod that has not started does not hide the one that runs, and a tenant's pod is no agent.
pub fn second_pod(lab: &mut Lab, plugin: &Plugin) -> Result<()> {
    let (mut starting, mut tenants) =
        (Plugin::agent_pod("starting", "node-a"), Plugin::agent_pod("own", "node-a"));
    starting["status"]["phase"] = "Pending".into();
    (tenants["metadata"]["namespace"], tenants["spec"]["hostNetwork"]) = ("shop".into(), false.into());
    let pods = [starting, tenants, Plugin::agent_pod("standby", "node-b")];
    lab.api()?.apply(&pods)?;
    let status = plugin.json("status", 0)?;
    ensure!(status["answered"] == json!(["node-a", "node-b"]), "{status}");
    lab.api()?.delete(&pods)
}

pub fn silent_node(lab: &mut Lab, plugin: &Plugin) -> Result<()> {
    lab.agents[1].pause()?;
    let policies = plugin.json("policies -n shop --request-timeout 5", 4);
    lab.agents[1].resume()?;
    let policies = policies?;
    ensure!(policies["complete"] == false && policies["unused"].is_null(), "{policies}");
    ensure!(policies["unanswered"] == json!({"node-b": "no answer in 5s"}), "{policies}");
    Ok(())
}

pub fn node_without_agent(lab: &mut Lab, plugin: &Plugin) -> Result<()> {
    let node = |os: &str| json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": os, "labels": {"kubernetes.io/os": os}}});
    lab.api()?.create(&[node("linux"), node("windows")])?;
    let texts = ["linux no answer", "linux: no agent pod is on this node", "the answer is partial"];
    ensure!(!says(plugin, "status", 4, &texts)?.contains("windows"));
    says(plugin, "status --node linux", 1, &["no node answered"])?;
    says(plugin, "draft -n shop", 4, &["on linux is incomplete"])?;
    let history = plugin.json("flows -A --since 1h", 4)?;
    ensure!(items(&history["gaps"]).any(|gap| gap["node"] == "linux"), "{history}");
    Ok(())
}
