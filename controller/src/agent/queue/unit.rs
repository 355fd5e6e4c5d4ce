//! Changes that must reach the maps in one sync.

use std::collections::BTreeMap;
use std::time::Instant;

use tidegate_core::model::{Event, Name, Text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Whatever may revoke a permission or hold up a starting pod.
    Policy,
    Service,
}

impl Level {
    pub const ALL: [Self; 2] = [Self::Policy, Self::Service];

    pub fn of(event: &Event) -> Self {
        if matches!(event, Event::Service(..) | Event::EndpointSlice(..)) {
            Self::Service
        } else {
            Self::Policy
        }
    }

    pub fn name(self) -> &'static str {
        ["policy", "service"][self as usize]
    }
}

/// An object's kind and name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Object(&'static str, Name);

impl Object {
    pub fn of(event: &Event) -> Self {
        let global = |kind, name: &str| Self(kind, Name::new("", name));
        match event {
            Event::Service(name, _) => Self("Service", name.clone()),
            Event::EndpointSlice(name, _) => Self("EndpointSlice", name.clone()),
            Event::Pod(name, _) => Self("Pod", name.clone()),
            Event::NetworkPolicy(name, _) => Self("NetworkPolicy", name.clone()),
            Event::Namespace(name, _) => global("Namespace", name),
            Event::ClusterPolicy(kind, name, _) => global(kind.as_str(), name),
            Event::PeerNode(name, _) => global("Node", name),
            Event::Node(_) => global("Node", ""),
            Event::Interface(index, _) => global("interface", &index.id.to_string()),
            Event::PodAddress(address, _) => global("pod address", &address.to_string()),
            Event::NodeAddress(address, _) => global("node address", &address.to_string()),
        }
    }

    /// The object, and a slice's Service: endpoints move between slices, so those of a Service stay together.
    pub fn tied_to(event: &Event) -> impl Iterator<Item = Self> + use<> {
        let service = match event {
            Event::EndpointSlice(name, Some(slice)) => {
                Some(Self("Service", Name::new(&name.namespace, &slice.service)))
            }
            _ => None,
        };
        service.into_iter().chain([Self::of(event)])
    }

    pub fn namespace(&self) -> &Text {
        &self.1.namespace
    }
}

pub struct Unit {
    /// The latest change of each object.
    pub events: BTreeMap<Object, Event>,
    /// A later change that is tied to one of these joins the unit.
    pub ties: Vec<Object>,
    pub since: Instant,
}

impl Unit {
    pub fn new() -> Self {
        Self { events: BTreeMap::new(), ties: Vec::new(), since: Instant::now() }
    }
}

/// Roughly what it costs to plan and write.
pub fn weight(event: &Event) -> usize {
    match event {
        Event::EndpointSlice(_, Some(slice)) => 1 + slice.endpoints.len() * slice.ports.len(),
        // The Service's endpoints, or those that go, are not known here.
        _ => 8,
    }
}

/// The parts of what a source sent together that are safe apart. Only slices come apart, by namespace:
/// an address can pass from a Service to any other, and a denial from a policy to any other.
pub fn split(events: Vec<Event>) -> Vec<Vec<Event>> {
    if !events.iter().all(|event| matches!(event, Event::EndpointSlice(..))) {
        return vec![events];
    }
    let mut parts: BTreeMap<Text, Vec<Event>> = BTreeMap::new();
    for event in events {
        parts.entry(Object::of(&event).namespace().clone()).or_default().push(event);
    }
    parts.into_values().collect()
}
