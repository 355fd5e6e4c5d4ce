//! Turns one Kubernetes object into a model value, with the API server's defaults and checks.

mod cluster_policy;
mod cluster_ports;
mod decode;
mod endpoint_slice;
mod field;
mod kind;
mod network_policy;
mod node;
mod pod;
mod raw;
mod selector;
mod service;
#[cfg(test)]
mod tests;
mod workload;

use std::collections::BTreeMap;
use std::fmt;

use decode::{Fault, Parts, Unknown};
use field::{Time, is_dns_name};
pub use field::{network as parse_network, parse_address};
pub use kind::{Key, Kind};
pub use pod::Placement;
pub use pod::awaits_shaping;
pub use raw::RawObject;
pub use selector::check_spelling as check_label;
use serde::Deserialize;
use serde_json::Value;
pub use service::{Target, Wiring};
use tidegate_core::model::{ClusterPolicy, Event, Name, Namespace, NetworkPolicy, Selector};

/// A Service or slice with this label belongs to another proxy.
pub const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
const AUDIT_ANNOTATION: &str = "tidegate.io/audit";

/// For whom objects are read.
#[derive(Clone, Copy, Debug)]
pub struct Scope<'a> {
    pub node_name: &'a str,
    /// Also reads what only a cluster would bring to life: workloads, and pods and Services with no address.
    pub drafts: bool,
}

impl<'a> Scope<'a> {
    pub fn agent(node_name: &'a str) -> Self {
        Self { node_name, drafts: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Already checked, by a server that may be newer than we are.
    Server,
    /// From a server, in a version of the API that we do not know: an unknown field may mean anything.
    OtherVersion,
    /// Checked by nobody: an unknown field in a policy is a typing mistake.
    Manifest,
}

impl Origin {
    fn unknown_policy_fields(self) -> Unknown {
        if self == Self::Server { Unknown::Ignore } else { Unknown::Refuse }
    }
}

/// What `explain` needs of an object, and the model does not.
#[derive(Clone, Debug)]
pub enum Aside {
    Pod(Placement),
    Service(Wiring),
}

#[derive(Debug)]
pub struct Accepted {
    pub event: Event,
    pub aside: Option<Box<Aside>>,
    /// The object is valid, but cannot be what its author meant.
    pub warning: Option<Fault>,
}

#[derive(Debug)]
pub struct Rejected {
    pub fault: Fault,
    /// What is safe to enforce of a bad policy or pod.
    pub salvage: Option<Box<Event>>,
}

impl From<Fault> for Rejected {
    fn from(fault: Fault) -> Self {
        Self { fault, salvage: None }
    }
}

impl Rejected {
    pub fn field(field: &str, reason: impl fmt::Display) -> Self {
        Fault::new(field, reason).into()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: String,
    labels: BTreeMap<String, String>,
    annotations: Annotations,
    creation_timestamp: Time,
    deletion_timestamp: Option<Time>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "service.beta.kubernetes.io/load-balancer-source-ranges")]
    source_ranges: String,
    #[serde(rename = "endpoints.kubernetes.io/last-change-trigger-time")]
    trigger_time: String,
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror_of: String,
    #[serde(rename = "kubernetes.io/egress-bandwidth")]
    egress_bandwidth: Value,
    #[serde(rename = "tidegate.io/maglev")]
    maglev: Value,
}

/// [`convert`] for an object from a server, with a short cut for the kinds that a cluster has most of.
pub fn convert_text(
    key: &Key,
    object: &RawObject,
    origin: Origin,
    node_name: &str,
) -> Result<Accepted, Rejected> {
    let (name, scope, metadata) = (key.name.clone(), Scope::agent(node_name), || object.part("metadata"));
    let (event, warning) = match key.kind {
        Kind::EndpointSlice => {
            (Event::EndpointSlice(name, endpoint_slice::convert(&metadata()?, object, origin)?), None)
        }
        Kind::Pod => match pod::convert(metadata()?, object, scope) {
            Ok((pod, _)) => (Event::Pod(name, pod), None),
            Err(fault) => {
                let salvage = pod::without_bad_ports(metadata()?, object.tree()?, scope);
                return Err(Rejected {
                    fault,
                    salvage: salvage.map(|pod| Event::Pod(name, Some(pod)).into()),
                });
            }
        },
        Kind::Service => {
            let metadata = metadata()?;
            let service = service::convert(&metadata, object)?;
            let warning = service.as_ref().and_then(|service| service::warning(&metadata, service));
            (Event::Service(name, service), warning)
        }
        _ => return convert(key, &object.tree()?, origin, scope),
    };
    Ok(Accepted { event, aside: None, warning })
}

pub fn convert(key: &Key, object: &Value, origin: Origin, scope: Scope) -> Result<Accepted, Rejected> {
    if origin == Origin::Manifest {
        check_name(key)?;
    }
    if key.kind.is_policy() {
        return convert_policy(key, object, origin);
    }
    let metadata = || object.part::<Metadata>("metadata");
    let name = key.name_in_model();
    let (mut aside, mut warning) = (None, None);
    let event = match key.kind {
        Kind::Namespace => {
            let mut labels = metadata()?.labels;
            labels.insert(Namespace::NAME_LABEL.into(), name.name.to_string());
            Event::Namespace(name.name, Some(Namespace { labels: labels.into_iter().collect() }))
        }
        Kind::Node => Event::Node(Some(node::convert(&metadata()?, object)?)),
        Kind::PeerNode => Event::PeerNode(name.name, Some(node::convert_peer(metadata()?, object)?)),
        Kind::EndpointSlice => {
            Event::EndpointSlice(name, endpoint_slice::convert(&metadata()?, object, origin)?)
        }
        Kind::Service => {
            let metadata = metadata()?;
            let service = service::convert(&metadata, object)?;
            if scope.drafts && service.is_some() {
                aside = Some(Aside::Service(service::wiring(object)?));
            } else {
                warning = service.as_ref().and_then(|service| service::warning(&metadata, service));
            }
            Event::Service(name, service)
        }
        _ => {
            let (pod, placement) = match key.kind {
                Kind::Pod => pod::convert(metadata()?, object, scope)?,
                _ => workload::convert(key, object, scope)?,
            };
            aside = Some(Aside::Pod(placement));
            Event::Pod(name, pod)
        }
    };
    Ok(Accepted { event, aside: aside.map(Box::new), warning })
}

fn convert_policy(key: &Key, object: &Value, origin: Origin) -> Result<Accepted, Rejected> {
    let name = key.name.clone();
    let audit = is_audited(object);
    let audited = audit == Ok(true);
    let (event, fault, unsupported) = match key.kind.cluster_policy() {
        None => {
            let (policy, fault) = network_policy::convert(object, origin)?;
            (Event::NetworkPolicy(name, Some(NetworkPolicy { audited, ..policy })), fault, None)
        }
        Some(kind) => {
            let read = cluster_policy::convert(kind, &name.name, object, origin)?;
            let policy = ClusterPolicy { audited, ..read.policy };
            (Event::ClusterPolicy(kind, name.name, Some(policy)), read.fault, read.unsupported)
        }
    };
    match fault {
        Some(fault) => Err(Rejected { fault, salvage: Some(Box::new(event)) }),
        None => Ok(Accepted { event, aside: None, warning: audit.err().or(unsupported) }),
    }
}

/// Stands in for a NetworkPolicy of which there is no telling which pods it selects.
pub fn isolate_all(key: &Key) -> Event {
    let (ingress, egress) = (Some(Vec::new()), Some(Vec::new()));
    let policy = NetworkPolicy { pods: Selector::default(), ingress, egress, audited: false };
    Event::NetworkPolicy(key.name.clone(), Some(policy))
}

fn is_audited(policy: &Value) -> Result<bool, Fault> {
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

fn check_name(key: &Key) -> Result<(), Fault> {
    let Name { namespace, name } = &key.name;
    if !is_dns_name(name) {
        return Err(Fault::new(
            "metadata.name",
            "must be at most 253 lower-case letters, digits, '-' and '.'",
        ));
    }
    if key.kind.is_namespaced()
        && (!is_dns_name(namespace) || namespace.len() > 63 || namespace.contains('.'))
    {
        return Err(Fault::new(
            "metadata.namespace",
            "must be at most 63 lower-case letters, digits and '-'",
        ));
    }
    Ok(())
}
