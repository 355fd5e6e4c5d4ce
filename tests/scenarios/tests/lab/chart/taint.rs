//! The admission policy that narrows the right to patch Nodes.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::{eventually, output_of};

use super::release::{Release, items};

pub const KEY: &str = "node.tidegate/not-ready";

/// Both Nodes have the taint. `pod` is on node `a`.
pub fn an_agent_may_only_untaint_its_own_node(release: &Release, pod: &Value) -> Result<()> {
    let token = release.token(pod)?;
    let try_patch = |node: &str, patch: &Value| {
        let mut kubectl = release.api.kubectl();
        kubectl.args([
            "--token",
            &token,
            "patch",
            "node",
            node,
            "--type=merge",
            "--dry-run=server",
            "--patch",
        ]);
        output_of(kubectl.arg(patch.to_string()))
    };
    let taints = items(&release.get("node node-a")?["spec"]["taints"]).to_vec();
    let others: Vec<_> = taints.iter().filter(|taint| taint["key"] != KEY).cloned().collect();
    ensure!(!others.is_empty() && others.len() < taints.len());
    let with_another = [&others[..], &[json!({"key": "new", "effect": "NoExecute"})]].concat();

    let refused = [
        ("node-b", json!({"spec": {"taints": others}}), "only its own Node"),
        ("node-a", json!({"spec": {"taints": []}}), "only remove the taint"),
        ("node-a", json!({"spec": {"taints": with_another}}), "only remove the taint"),
        ("node-a", json!({"spec": {"taints": others, "unschedulable": true}}), "nothing but taints"),
        (
            "node-a",
            json!({"spec": {"taints": others}, "metadata": {"labels": {"a": "b"}}}),
            "nothing but taints",
        ),
        ("node-a", json!({"spec": {"taints": others}, "metadata": {"labels": null}}), "nothing but taints"),
        (
            "node-a",
            json!({"spec": {"taints": others}, "metadata": {"finalizers": ["a.b/c"]}}),
            "nothing but taints",
        ),
    ];
    for (node, patch, reason) in refused {
        // The server takes a moment to load a policy.
        eventually(|| match try_patch(node, &patch) {
            Err(error) if error.to_string().contains(reason) => Ok(()),
            other => anyhow::bail!("{patch} for {node}: {other:?}"),
        })?;
    }
    try_patch("node-a", &json!({"spec": {"taints": others}})).map(drop)
}
