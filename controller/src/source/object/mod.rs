//! Turns one Kubernetes object into a model value, with the API server's defaults and checks.

mod decode;
mod endpoint_slice;
mod field;
mod network_policy;
mod node;
mod pod;
mod selector;
mod service;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;

use decode::{Fault, Unknown, decode};
use field::{Time, is_dns_name};
pub use field::{network as parse_network, parse_address};
pub use pod::Placement;
use serde::Deserialize;
use serde_json::Value;
use tidegate_core::model::{Event, Name, Namespace};

/// A Service or slice with this label belongs to another proxy.
pub const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Namespace,
    Node,
    Pod,
    NetworkPolicy,
    EndpointSlice,
    Service,
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::Namespace, Self::Node, Self::Pod, Self::NetworkPolicy, Self::EndpointSlice, Self::Service];

    pub fn name(self) -> &'static str {
        match self {
            Self::Namespace => "Namespace",
            Self::Node => "Node",
            Self::Pod => "Pod",
            Self::NetworkPolicy => "NetworkPolicy",
            Self::EndpointSlice => "EndpointSlice",
            Self::Service => "Service",
        }
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::NetworkPolicy => "networking.k8s.io/v1",
            Self::EndpointSlice => "discovery.k8s.io/v1",
            _ => "v1",
        }
    }

    fn is_namespaced(self) -> bool {
        !matches!(self, Self::Namespace | Self::Node)
    }
}

/// Which object. The namespace is empty for the kinds that have none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub kind: Kind,
    pub name: Name,
}

impl Key {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        let namespace = match namespace {
            _ if !kind.is_namespaced() => "",
            "" => "default",
            given => given,
        };
        Self { kind, name: Name::new(namespace, name) }
    }

    pub fn removal(&self) -> Event {
        let name = self.name.clone();
        match self.kind {
            Kind::Namespace => Event::Namespace(name.name, None),
            Kind::Node => Event::Node(None),
            Kind::Pod => Event::Pod(name, None),
            Kind::NetworkPolicy => Event::NetworkPolicy(name, None),
            Kind::EndpointSlice => Event::EndpointSlice(name, None),
            Kind::Service => Event::Service(name, None),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kind.is_namespaced() {
            write!(f, "{} {}", self.kind.name(), self.name)
        } else {
            write!(f, "{} {}", self.kind.name(), self.name.name)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Already checked, by a server that may be newer than we are.
    Server,
    /// Checked by nobody: an unknown field in a policy is a typing mistake.
    Manifest,
}

#[derive(Debug)]
pub struct Accepted {
    pub event: Event,
    pub placement: Option<Box<Placement>>,
    /// The object is valid, but cannot be what its author meant.
    pub warning: Option<Fault>,
}

#[derive(Debug)]
pub struct Rejected {
    pub fault: Fault,
    /// What is safe to enforce of a bad policy.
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
}

pub fn convert(key: &Key, object: &Value, origin: Origin) -> Result<Accepted, Rejected> {
    if origin == Origin::Manifest {
        check_name(key)?;
    }
    let metadata = || decode::<Metadata>("metadata", &object["metadata"], Unknown::Ignore);
    let name = key.name.clone();
    let (mut placement, mut warning) = (None, None);
    let event = match key.kind {
        Kind::Namespace => {
            let mut labels = metadata()?.labels;
            labels.insert(Namespace::NAME_LABEL.into(), name.name.to_string());
            Event::Namespace(name.name, Some(Namespace { labels: labels.into_iter().collect() }))
        }
        Kind::Node => Event::Node(Some(node::convert(&metadata()?, object)?)),
        Kind::Pod => {
            let (pod, place) = pod::convert(metadata()?, object)?;
            placement = Some(Box::new(place));
            Event::Pod(name, pod)
        }
        Kind::NetworkPolicy => match network_policy::convert(object, origin)? {
            (policy, None) => Event::NetworkPolicy(name, Some(policy)),
            (policy, Some(fault)) => {
                return Err(Rejected {
                    fault,
                    salvage: Some(Box::new(Event::NetworkPolicy(name, Some(policy)))),
                });
            }
        },
        Kind::EndpointSlice => {
            Event::EndpointSlice(name, endpoint_slice::convert(&metadata()?, object, origin)?)
        }
        Kind::Service => {
            let service = service::convert(&metadata()?, object)?;
            warning = service.as_ref().and_then(service::nothing_to_serve);
            Event::Service(name, service)
        }
    };
    Ok(Accepted { event, placement, warning })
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
