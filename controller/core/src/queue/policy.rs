//! The policy changes that wait.
//!
//! NetworkPolicies bear on their own namespace alone, so those of different namespaces may pass each other.
//! Pods, namespaces, nodes and cluster policies bear on all: any part of such a change alone could be a state
//! that the cluster never had, and open a hole.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::unit::{TURN_WEIGHT, Unit, weight};
use crate::model::{Event, Text};

#[derive(Default)]
pub(super) struct PolicyLanes {
    /// All up to the last change that bears on more than one namespace. It goes first.
    shared: Option<Unit>,
    lanes: BTreeMap<Text, Lane>,
    /// The namespaces in `lanes`, in order of arrival.
    rota: VecDeque<Text>,
    /// Whether the last turn let light lanes pass a heavy one, whose turn it now is.
    has_passed: bool,
    objects: usize,
}

struct Lane {
    unit: Unit,
    weight: usize,
}

impl PolicyLanes {
    pub(super) fn len(&self) -> usize {
        self.objects
    }

    /// Returns how many of the events replaced one that waited.
    pub(super) fn push(&mut self, events: Vec<Event>, may_take_turns: bool, now: Instant) -> usize {
        let Some(first) = events.first().map(|event| event.object().name.namespace) else { return 0 };
        let is_its =
            |event: &Event| matches!(event, Event::NetworkPolicy(name, _) if name.namespace == first);
        let before = self.objects + events.len();
        let unit = if may_take_turns && events.iter().all(is_its) {
            let lane = self.lanes.entry(first.clone()).or_insert_with(|| {
                self.rota.push_back(first);
                Lane { unit: Unit::new(now), weight: 0 }
            });
            lane.weight += events.iter().map(weight).sum::<usize>();
            &mut lane.unit
        } else {
            let shared = self.shared.get_or_insert_with(|| Unit::new(now));
            for namespace in self.rota.drain(..) {
                let Some(lane) = self.lanes.remove(&namespace) else { continue };
                self.objects -= shared.absorb(lane.unit);
            }
            shared
        };
        for event in events {
            self.objects += usize::from(!unit.events.push(event));
        }
        before - self.objects
    }

    /// A heavy lane has a turn to itself, and between two such turns the light ones have theirs.
    pub(super) fn take(&mut self) -> Option<Unit> {
        let turn = self.shared.take().or_else(|| self.take_lanes())?;
        self.objects -= turn.events.len();
        Some(turn)
    }

    fn take_lanes(&mut self) -> Option<Unit> {
        let is_heavy = |namespace: &Text| self.lanes[namespace].weight > TURN_WEIGHT;
        let (heavy, light): (VecDeque<_>, VecDeque<_>) = self.rota.drain(..).partition(is_heavy);
        self.rota = heavy;
        let chosen = if light.is_empty() || (self.has_passed && !self.rota.is_empty()) {
            let next = self.rota.pop_front();
            self.rota.extend(light);
            self.has_passed = false;
            next.into_iter().collect()
        } else {
            self.has_passed = !self.rota.is_empty();
            light
        };
        let units = chosen.iter().filter_map(|namespace| Some(self.lanes.remove(namespace)?.unit));
        units.reduce(|mut turn, unit| {
            turn.absorb(unit);
            turn
        })
    }
}
