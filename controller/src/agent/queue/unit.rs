//! Changes that must reach the maps in one sync.

use std::collections::BTreeMap;
use std::time::Instant;

use tidegate_core::model::{Event, Name, Object, Rule, Text};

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

/// The event's object, and a slice's Service: endpoints move between slices, so those of a Service stay together.
pub fn ties(event: &Event) -> impl Iterator<Item = Object> + use<> {
    let service = match event {
        Event::EndpointSlice(name, Some(slice)) => {
            Some(Event::Service(Name::new(&name.namespace, &slice.service), None).object())
        }
        _ => None,
    };
    service.into_iter().chain([event.object()])
}

/// A deleted slice does not name its Service, so only its place in its namespace's lane keeps it behind its
/// replacement. A change that spans namespaces waits in one lane, and so holds these ties to them all.
pub fn namespace_tie(event: &Event) -> Object {
    Object { kind: "Namespace", name: Name::new("", &event.object().name.namespace) }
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

    /// Takes in the events of a later unit, and returns how many of its own they replaced.
    pub fn absorb(&mut self, later: Self) -> usize {
        let apart = self.events.len() + later.events.len();
        self.events.extend(later.events);
        self.since = self.since.min(later.since);
        apart - self.events.len()
    }
}

/// Roughly what it costs to plan and write.
pub fn weight(event: &Event) -> usize {
    match event {
        Event::EndpointSlice(_, Some(slice)) => 1 + slice.endpoints.len() * slice.ports.len(),
        Event::NetworkPolicy(_, Some(policy)) => {
            let rules = [&policy.ingress, &policy.egress].into_iter().flatten().flatten();
            let listed = |rule: &Rule| {
                rule.peers.as_ref().map_or(1, Vec::len) + rule.ports.as_ref().map_or(1, Vec::len)
            };
            1 + rules.map(listed).sum::<usize>()
        }
        // The Service's endpoints, or those that go, are not known here.
        _ => 8,
    }
}

/// The parts of one change of [`Level::Service`] that are safe apart. Only slices come apart, by namespace:
/// an address can pass from a Service to any other.
pub fn split(events: Vec<Event>) -> Vec<Vec<Event>> {
    if !events.iter().all(|event| matches!(event, Event::EndpointSlice(..))) {
        return vec![events];
    }
    let mut parts: BTreeMap<Text, Vec<Event>> = BTreeMap::new();
    for event in events {
        parts.entry(event.object().name.namespace).or_default().push(event);
    }
    parts.into_values().collect()
}
