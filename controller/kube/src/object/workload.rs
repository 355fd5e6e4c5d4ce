//! A workload, read as the first pod that its controller would make.

use serde_json::Value;
use tidegate_core::model::Pod;

use super::decode::{Fault, Unknown, decode};
use super::kind::{Key, Kind};
use super::metadata::Metadata;
use super::pod::{self, Placement};
use super::scope::Scope;

pub(super) fn convert(key: &Key, object: &Value, scope: Scope) -> Result<(Option<Pod>, Placement), Fault> {
    let field = if key.kind == Kind::CronJob { "spec.jobTemplate.spec.template" } else { "spec.template" };
    let template = field.split('.').fold(object, |value, part| &value[part]);
    if !template.is_object() {
        return Err(Fault::new(field, "is required, and must be a mapping"));
    }
    let mut metadata: Metadata =
        decode(&format!("{field}.metadata"), &template["metadata"], Unknown::Ignore)?;
    let name = &key.name.name;
    let added_by_controller: &[_] = match key.kind {
        Kind::StatefulSet => &[
            ("statefulset.kubernetes.io/pod-name", format!("{name}-0")),
            ("apps.kubernetes.io/pod-index", "0".into()),
        ],
        Kind::Job => &[("job-name", name.to_string()), ("batch.kubernetes.io/job-name", name.to_string())],
        _ => &[],
    };
    metadata.labels.extend(added_by_controller.iter().map(|(key, value)| (key.to_string(), value.clone())));
    pod::convert(metadata, template.into(), scope).map_err(|fault| fault.within(field))
}
