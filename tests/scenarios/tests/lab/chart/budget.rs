//! Which disruption budgets work for a DaemonSet, by the real controller and the Eviction API.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::{Cluster, eventually};

use super::release::{Release, name, text};

/// Both pods are ready, and the chart's budget asks for one.
pub fn only_a_whole_minimum_works(cluster: &Cluster, release: &Release, pod: &Value) -> Result<()> {
    let file = cluster.folder().join("eviction.json");
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name(pod)}});
    fs::write(&file, eviction.to_string())?;
    let path = format!("/api/v1/namespaces/kube-system/pods/{}/eviction?dryRun=All", name(pod));
    let evict = || release.kubectl(&format!("create --raw={path} --filename={}", file.display()));
    let settle = |reason: &str| {
        eventually(|| {
            let budget = release.get("poddisruptionbudget tidegate")?;
            let condition = &budget["status"]["conditions"][0];
            ensure!(condition["reason"] == reason, "{}", budget["status"]);
            Ok(text(&condition["message"]).to_owned())
        })
    };
    let set = |minimum: Value, maximum: Value| {
        let patch = json!({"spec": {"minAvailable": minimum, "maxUnavailable": maximum}});
        release.kubectl(&format!("patch poddisruptionbudget tidegate --type=merge --patch={patch}"))
    };
    let refusal = || evict().err().map(|error| error.to_string()).unwrap_or_default();

    settle("SufficientPods")?;
    evict()?;
    // Each of these would let one of two pods go, if it worked.
    for (minimum, maximum) in
        [(json!("50%"), json!(null)), (json!(null), json!(1)), (json!(null), json!("50%"))]
    {
        set(json!(2), json!(null))?;
        settle("InsufficientPods")?;
        ensure!(refusal().contains("disruption budget"), "{}", refusal());

        set(minimum, maximum)?;
        let message = settle("SyncFailed")?;
        ensure!(message.contains("does not implement the scale subresource"), "{message}");
        ensure!(refusal().contains("disruption budget"), "{}", refusal());
    }
    Ok(())
}
