//! Whether one version of a policy is in force on this node.

use serde_json::Value;
use tidegate_api::policies::Progress;
use tidegate_core::model::{Event, Name};
use tidegate_kube::read_policy;

use crate::agent::sync::Syncer;
use crate::config::Duty;

/// It compares the contents, since an annotation such as `tidegate.io/audit` changes no generation.
pub fn answer(syncer: &Syncer, object: &Value) -> Progress {
    let policy = match read_policy(object) {
        Ok(policy) => policy,
        Err(fault) => return Progress::Refused(format!("the agent cannot read it: {fault}")),
    };
    let is_audited = match &policy {
        Event::NetworkPolicy(_, Some(it)) => it.audited,
        Event::ClusterPolicy(_, _, Some(it)) => it.audited,
        _ => false,
    };
    if syncer.options.only == Some(Duty::Services) {
        return Progress::Refused("the agent runs with --only services".into());
    }
    if syncer.options.policy.audit && !is_audited {
        return Progress::Refused("the agent runs with --policy-audit, and drops nothing".into());
    }
    let (engine, object) = (syncer.index.engine(), policy.object());
    if !syncer.writer.has_synced() || !engine.has_policy(&policy) {
        return Progress::Pending("the agent has not seen this version".into());
    }
    if !engine.policy_is_settled() {
        return Progress::Pending(
            syncer.writer.policy_failure().map_or("it is being written".into(), |it| it.to_string()),
        );
    }
    if let Some(oversized) = engine.oversized().find(|it| it.policy == object.name) {
        return Progress::Refused(oversized.to_string());
    }
    let view =
        engine.policies().into_iter().find(|it| it.kind.as_str() == object.kind && it.name == object.name);
    let pods = view.map(|view| view.pods).unwrap_or_default();
    let fault = |pod: &Name| Some(format!("Pod {pod}: {}", syncer.devices.hook_fault(engine.veth_of(pod)?)?));
    match pods.iter().find_map(fault) {
        Some(fault) => Progress::Pending(fault),
        None => Progress::InForce { pods: pods.iter().map(Name::to_string).collect() },
    }
}
