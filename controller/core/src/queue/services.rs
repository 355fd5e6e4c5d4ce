//! The changes of Services and EndpointSlices that wait. Each namespace has a lane, and the lanes take turns.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use super::unit::{TURN_WEIGHT, Unit, weight};
use super::{Level, Turn};
use crate::model::{Event, Name, Object, Text};

/// How many changes may wait in [`Bulk`]: the lists of Services and of slices. A further one pauses the sources.
const BULK_CHANGES: usize = 2;

/// In order of arrival.
type UnitId = u64;

/// Changes that are too large to sort into lanes without delaying policy, and all that came before them.
struct Bulk {
    events: Vec<Event>,
    changes: usize,
    since: Instant,
}

#[derive(Default)]
pub(super) struct ServiceLanes {
    /// It goes before `units`, which are newer.
    bulk: Option<Bulk>,
    units: BTreeMap<UnitId, Unit>,
    unit_of: BTreeMap<Object, UnitId>,
    last_id: UnitId,
    /// Each namespace's units, in order of arrival.
    lanes: BTreeMap<Text, BTreeSet<UnitId>>,
    lane_of: BTreeMap<UnitId, Text>,
    /// The namespaces in `lanes`, in the order of their turns.
    rota: VecDeque<Text>,
}

impl ServiceLanes {
    pub(super) fn len(&self) -> usize {
        self.unit_of.len()
    }

    pub(super) fn is_bulk_full(&self) -> bool {
        self.bulk.as_ref().is_some_and(|bulk| bulk.changes > BULK_CHANGES)
    }

    /// Returns how many of the events replaced one that waited.
    pub(super) fn push(&mut self, events: Vec<Event>, now: Instant) -> usize {
        if events.len() > TURN_WEIGHT {
            self.add_bulk(events, now);
            return 0;
        }
        split(events).into_iter().map(|part| self.add(part, now)).sum()
    }

    /// Gives the turn the bulk and then whole units: all of them, or with `is_limited` up to [`TURN_WEIGHT`].
    pub(super) fn take(&mut self, is_limited: bool, turn: &mut Turn) {
        if let Some(bulk) = self.bulk.take() {
            turn.waits.push((Level::Service, bulk.events.len(), bulk.since));
            turn.services = bulk.events;
        }
        let mut room = if is_limited { TURN_WEIGHT.saturating_sub(turn.services.len()) } else { usize::MAX };
        while room > 0
            && let Some(unit) = self.next_in_turn()
        {
            turn.waits.push((Level::Service, unit.events.len(), unit.since));
            for event in unit.events.into_events() {
                room = room.saturating_sub(weight(&event));
                turn.services.push(event);
            }
        }
    }

    fn add_bulk(&mut self, events: Vec<Event>, now: Instant) {
        let mut bulk = self.bulk.take().unwrap_or(Bulk { events: Vec::new(), changes: 0, since: now });
        while let Some(unit) = self.next_in_turn() {
            bulk.since = bulk.since.min(unit.since);
            bulk.events.extend(unit.events.into_events());
        }
        if bulk.events.is_empty() {
            bulk.events = events;
        } else {
            bulk.events.extend(events);
        }
        self.bulk = Some(Bulk { changes: bulk.changes + 1, ..bulk });
    }

    /// The events become one unit with all that they are tied to, in the place of the earliest.
    fn add(&mut self, events: Vec<Event>, now: Instant) -> usize {
        let spans = events.windows(2).any(|pair| namespace_tie(&pair[0]) != namespace_tie(&pair[1]));
        let held = |event: &Event| ties(event).chain(spans.then(|| namespace_tie(event)));
        let deleted = events.iter().filter(|event| matches!(event, Event::EndpointSlice(_, None)));
        let sought = events.iter().flat_map(held).chain(deleted.map(namespace_tie));
        let mut tied: BTreeSet<UnitId> = sought.filter_map(|tie| self.unit_of.get(&tie).copied()).collect();
        let id = tied.pop_first().unwrap_or_else(|| self.join_lane(&events[0].object().name.namespace));
        let mut unit = self.units.remove(&id).unwrap_or_else(|| Unit::new(now));
        let mut coalesced = 0;
        for other in tied {
            let Some(mut other) = self.remove(other) else { continue };
            self.unit_of.extend(other.ties.iter().map(|tie| (tie.clone(), id)));
            unit.ties.append(&mut other.ties);
            coalesced += unit.absorb(other);
        }
        for event in events {
            unit.ties.extend(held(&event).filter(|tie| self.unit_of.insert(tie.clone(), id).is_none()));
            coalesced += usize::from(unit.events.push(event));
        }
        self.units.insert(id, unit);
        coalesced
    }

    fn join_lane(&mut self, namespace: &Text) -> UnitId {
        self.last_id += 1;
        if !self.lanes.contains_key(namespace) {
            self.rota.push_back(namespace.clone());
        }
        self.lanes.entry(namespace.clone()).or_default().insert(self.last_id);
        self.lane_of.insert(self.last_id, namespace.clone());
        self.last_id
    }

    /// A lane that it empties stays until its turn.
    fn remove(&mut self, id: UnitId) -> Option<Unit> {
        if let Some(lane) = self.lane_of.remove(&id).and_then(|namespace| self.lanes.get_mut(&namespace)) {
            lane.remove(&id);
        }
        let unit = self.units.remove(&id)?;
        for tie in &unit.ties {
            self.unit_of.remove(tie);
        }
        Some(unit)
    }

    /// The oldest unit of the namespace whose turn it is.
    fn next_in_turn(&mut self) -> Option<Unit> {
        loop {
            let namespace = self.rota.pop_front()?;
            let oldest = self.lanes[&namespace].first().copied();
            let unit = oldest.and_then(|id| self.remove(id));
            if self.lanes[&namespace].is_empty() {
                self.lanes.remove(&namespace);
            } else {
                self.rota.push_back(namespace);
            }
            if unit.is_some() {
                return unit;
            }
        }
    }
}

/// The event's object, and a slice's Service: endpoints move between slices, so those of a Service stay together.
fn ties(event: &Event) -> impl Iterator<Item = Object> + use<> {
    let service = match event {
        Event::EndpointSlice(name, Some(slice)) => {
            Some(Event::Service(Name::new(&name.namespace, &slice.service), None).object())
        }
        _ => None,
    };
    service.into_iter().chain([event.object()])
}

/// A deleted slice does not name its Service, so only the order of its namespace's lane keeps it behind its
/// replacement. A change that spans namespaces waits in a single lane, so it is tied to each of its namespaces.
fn namespace_tie(event: &Event) -> Object {
    Object { kind: "Namespace", name: Name::new("", &event.object().name.namespace) }
}

/// The parts of one change that are safe apart. Only slices come apart, by namespace:
/// an address can pass from a Service to any other.
fn split(events: Vec<Event>) -> Vec<Vec<Event>> {
    if !events.iter().all(|event| matches!(event, Event::EndpointSlice(..))) {
        return vec![events];
    }
    let mut parts: BTreeMap<Text, Vec<Event>> = BTreeMap::new();
    for event in events {
        parts.entry(event.object().name.namespace).or_default().push(event);
    }
    parts.into_values().collect()
}
