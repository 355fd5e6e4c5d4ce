//! Changes that must reach the maps in one sync.

use std::time::Instant;

use super::batch::Batch;
use crate::model::{Event, Object, Rule};

/// A sync takes no further unit once it has this weight.
pub(super) const TURN_WEIGHT: usize = 256;

pub(super) struct Unit {
    pub events: Batch,
    /// A later change that is tied to one of these joins the unit.
    pub ties: Vec<Object>,
    pub since: Instant,
}

impl Unit {
    pub(super) fn new(since: Instant) -> Self {
        Self { events: Batch::default(), ties: Vec::new(), since }
    }

    /// Takes in the events of a later unit, and returns how many of its own they replaced.
    pub(super) fn absorb(&mut self, later: Self) -> usize {
        self.since = self.since.min(later.since);
        self.events.append(later.events)
    }
}

/// Roughly what it costs to plan and write.
pub(super) fn weight(event: &Event) -> usize {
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
