//! Turns one Kubernetes object into a model value, with the API server's defaults and checks.

mod cluster_policy;
mod cluster_ports;
mod decode;
mod endpoint_slice;
mod field;
mod kind;
mod metadata;
mod network_policy;
mod node;
mod pod;
mod scope;
mod selector;
mod service;
#[cfg(test)]
mod tests;
mod tree;
mod wiring;
mod workload;

use std::fmt;

pub(crate) use decode::Fault;
use field::is_dns_name;
pub use field::{network as parse_network, parse_address};
pub use kind::{Key, Kind};
pub(crate) use metadata::{HEADLESS_LABEL, PROXY_NAME_LABEL};
use metadata::{Metadata, is_audited};
pub use pod::{Placement, awaits_shaping};
pub(crate) use scope::Origin;
pub use scope::Scope;
pub use selector::check_spelling as check_label;
use serde_json::Value;
use tidegate_core::model::{ClusterPolicy, Event, Name, Namespace, NetworkPolicy, Selector};
pub(crate) use tree::Tree;
pub use wiring::{Target, Wiring};

/// What `explain` needs of an object, and the model does not.
#[derive(Clone, Debug)]
pub(crate) enum Details {
    Pod(Placement),
    Service(Wiring),
}

#[derive(Debug)]
pub(crate) struct Accepted {
    pub event: Event,
    pub details: Option<Box<Details>>,
    /// The object is valid, but cannot be what its author meant.
    pub warning: Option<Fault>,
}

#[derive(Debug)]
pub(crate) struct Rejected {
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
    pub(crate) fn field(field: &str, reason: impl fmt::Display) -> Self {
        Fault::new(field, reason).into()
    }
}

pub(crate) fn convert<'a>(
    key: &Key,
    object: impl Into<Tree<'a>>,
    origin: Origin,
    scope: Scope,
) -> Result<Accepted, Rejected> {
    let object = object.into();
    if origin == Origin::Manifest {
        check_name(key)?;
    }
    if key.kind.is_policy() {
        return convert_policy(key, &*object.json()?, origin);
    }
    let metadata = || object.part::<Metadata>("metadata");
    let name = key.name_in_model();
    let (mut details, mut warning) = (None, None);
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
                details = Some(Details::Service(wiring::convert(&*object.json()?)?));
            } else {
                warning = service.as_ref().and_then(|service| service::warning(&metadata, service));
            }
            Event::Service(name, service)
        }
        _ => {
            let (pod, placement) = match key.kind {
                Kind::Pod => pod::convert(metadata()?, object, scope).map_err(|fault| {
                    let pod = (origin != Origin::Manifest).then(|| pod::without_bad_ports(object, scope));
                    let salvage = pod.flatten().map(|pod| Event::Pod(name.clone(), Some(pod)).into());
                    Rejected { fault, salvage }
                })?,
                _ => workload::convert(key, &*object.json()?, scope)?,
            };
            details = Some(Details::Pod(placement));
            Event::Pod(name, pod)
        }
    };
    Ok(Accepted { event, details: details.map(Box::new), warning })
}

/// Reads a policy that an API server gave, as a watch does. Fails if any part of it would not be enforced as written.
pub fn read_policy(object: &Value) -> Result<Event, String> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let kind =
        Kind::called(&text(&object["kind"])).filter(|kind| kind.is_policy()).ok_or("it is no policy")?;
    let key = Key::new(kind, &text(&object["metadata"]["namespace"]), &text(&object["metadata"]["name"]));
    let origin =
        if object["apiVersion"] == kind.api_version() { Origin::Server } else { Origin::OtherVersion };
    convert_policy(&key, object, origin).map(|it| it.event).map_err(|it| it.fault.to_string())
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
        None => Ok(Accepted { event, details: None, warning: audit.err().or(unsupported) }),
    }
}

/// Replaces a NetworkPolicy whose pod selector cannot be read.
pub(crate) fn isolate_all(key: &Key) -> Event {
    let (ingress, egress) = (Some(Vec::new()), Some(Vec::new()));
    let policy = NetworkPolicy { pods: Selector::default(), ingress, egress, audited: false };
    Event::NetworkPolicy(key.name.clone(), Some(policy))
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
