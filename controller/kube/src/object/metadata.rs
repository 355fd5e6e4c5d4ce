//! An object's `metadata`, with the labels and annotations that Tidegate reads.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tidegate_core::{Algorithm, Forwarding};

use super::decode::Fault;
use super::field::Time;

/// A Service or slice with this label belongs to another proxy.
pub(crate) const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub(crate) const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
const AUDIT_ANNOTATION: &str = "tidegate.io/audit";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: Annotations,
    pub creation_timestamp: Time,
    pub deletion_timestamp: Option<Time>,
    /// A `Value`, so that a bad one cannot cost a pod its policy.
    owner_references: Value,
}

impl Metadata {
    /// The kind and name of a pod's workload. A ReplicaSet's Deployment and a Job's CronJob are known by the
    /// names that their controllers make, since the agent watches neither.
    pub(super) fn workload(&self) -> Option<(&str, &str)> {
        let owner = self.owner_references.as_array()?.iter().find(|it| it["controller"] == true)?;
        let (kind, name) = (owner["kind"].as_str()?, owner["name"].as_str()?);
        let (base, suffix) = name.rsplit_once('-').unwrap_or_default();
        // A CronJob's suffix is its scheduled time, in minutes since 1970.
        let is_minutes =
            suffix.len() == 8 && suffix.starts_with(['2', '3', '4']) && suffix.parse::<u32>().is_ok();
        match kind {
            "ReplicaSet" if self.labels.get("pod-template-hash").is_some_and(|hash| hash == suffix) => {
                Some(("Deployment", base))
            }
            "Job" if is_minutes => Some(("CronJob", base)),
            // The mirror of a static pod.
            "Node" => None,
            _ => Some((kind, name)),
        }
    }
}

/// Those that are read. A `Value` cannot fail to decode, so a bad one does not reject its object.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Annotations {
    #[serde(rename = "service.beta.kubernetes.io/load-balancer-source-ranges")]
    pub source_ranges: String,
    #[serde(rename = "endpoints.kubernetes.io/last-change-trigger-time")]
    pub trigger_time: String,
    #[serde(rename = "kubernetes.io/config.mirror")]
    pub mirror_of: String,
    #[serde(rename = "kubernetes.io/egress-bandwidth")]
    pub egress_bandwidth: Value,
    #[serde(rename = "tidegate.io/maglev")]
    maglev: Value,
    #[serde(rename = "tidegate.io/algorithm")]
    algorithm: Value,
    #[serde(rename = "tidegate.io/forwarding")]
    forwarding: Value,
}

impl Annotations {
    pub(super) fn maglev(&self) -> Result<Option<bool>, Fault> {
        switch("tidegate.io/maglev", &self.maglev, "the Service is balanced as without it")
    }

    pub(super) fn algorithm(&self) -> Result<Option<Algorithm>, Fault> {
        choice("tidegate.io/algorithm", &self.algorithm, Algorithm::ALL, Algorithm::as_str)
    }

    pub(super) fn forwarding(&self) -> Result<Option<Forwarding>, Fault> {
        choice("tidegate.io/forwarding", &self.forwarding, Forwarding::ALL, Forwarding::as_str)
    }
}

/// An annotation that overrides the flag of its name.
fn choice<T: Copy>(
    annotation: &str,
    value: &Value,
    all: &[T],
    name: fn(T) -> &'static str,
) -> Result<Option<T>, Fault> {
    let found = all.iter().copied().find(|&it| value == name(it));
    if found.is_some() || value.is_null() {
        return Ok(found);
    }
    let names = Vec::from_iter(all.iter().copied().map(name)).join(", ");
    Err(Fault::new(
        format!("metadata.annotations[{annotation}]"),
        format!("{value} is not one of {names}; the Service is balanced as without it"),
    ))
}

/// Reads the tree, so that a policy is enforced however bad the rest of its metadata is.
pub(super) fn is_audited(policy: &Value) -> Result<bool, Fault> {
    let value = &policy["metadata"]["annotations"][AUDIT_ANNOTATION];
    Ok(switch(AUDIT_ANNOTATION, value, "the policy is enforced")? == Some(true))
}

/// An annotation that turns something on or off. `otherwise` says what comes of a bad one.
fn switch(annotation: &str, value: &Value, otherwise: &str) -> Result<Option<bool>, Fault> {
    match value {
        Value::Null => Ok(None),
        value if value == "true" || value == "false" => Ok(Some(value == "true")),
        value => Err(Fault::new(
            format!("metadata.annotations[{annotation}]"),
            format!(r#"{value} is neither "true" nor "false", in quotes; {otherwise}"#),
        )),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn workload(owners: Value) -> Option<String> {
        let metadata = json!({"labels": {"pod-template-hash": "5d9c"}, "ownerReferences": owners});
        let metadata: Metadata = serde_json::from_value(metadata).unwrap();
        metadata.workload().map(|(kind, name)| format!("{kind}/{name}"))
    }

    #[test]
    fn the_workload_is_the_topmost_controller() {
        for (kind, name, expected) in [
            ("ReplicaSet", "my-web-5d9c", Some("Deployment/my-web")),
            ("ReplicaSet", "my-web", Some("ReplicaSet/my-web")),
            ("ReplicaSet", "web", Some("ReplicaSet/web")),
            ("Job", "report-29000000", Some("CronJob/report")),
            ("Job", "report-2900000", Some("Job/report-2900000")),
            ("Job", "report-19991231", Some("Job/report-19991231")),
            ("StatefulSet", "db-5d9c", Some("StatefulSet/db-5d9c")),
            ("Node", "node-a", None),
        ] {
            let other = json!({"kind": "ConfigMap", "name": "other"});
            let owners = json!([other, {"kind": kind, "name": name, "controller": true}]);
            assert_eq!(workload(owners).as_deref(), expected, "{kind} {name}");
        }
    }

    #[test]
    fn owners_that_cannot_be_read_give_none_and_no_error() {
        let no_controller = json!([{"kind": "Job", "name": "report", "controller": false}]);
        for owners in [json!(null), json!("web"), json!([7]), json!([{"controller": true}]), no_controller] {
            assert_eq!(workload(owners), None);
        }
    }
}
