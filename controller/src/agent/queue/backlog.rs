//! What waits, and whose turn it is.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Instant;

use tidegate_core::model::{Event, Text};

use super::metrics::QueueMetrics;
use super::unit::{Level, Object, Unit, split, weight};
use crate::source::Update;

/// How many objects and problems may wait. Past that the sources pause.
pub const CAPACITY: usize = 65_536;
/// A sync takes no further Service work once it has this weight.
pub const TURN_WEIGHT: usize = 256;

/// In order of arrival.
type UnitId = u64;
/// The one unit of [`Level::Policy`]. Any part of it alone could be a state that the cluster never had, and
/// open a hole. So all namespaces are served in the next sync.
const URGENT: UnitId = 0;

pub struct Backlog {
    units: BTreeMap<UnitId, Unit>,
    unit_of: BTreeMap<Object, UnitId>,
    last_id: UnitId,
    /// Each namespace's units of [`Level::Service`], in order of arrival.
    lanes: BTreeMap<Text, BTreeSet<UnitId>>,
    lane_of: BTreeMap<UnitId, Text>,
    /// The namespaces in `lanes`, in the order of their turns.
    rota: VecDeque<Text>,
    problems: BTreeMap<String, Option<String>>,
    /// A source spoke, if only to say that nothing has changed.
    needs_sync: bool,
    /// The last sync left Services waiting for policy's sake. The next one will not.
    services_stood_back: bool,
    /// `Listed` waits, behind everything.
    listed_waits: bool,
    /// `Listed` has been taken. Until then nothing is written, so there are no turns to take.
    has_listed: bool,
    metrics: QueueMetrics,
}

impl Backlog {
    pub fn new(has_listed: bool, metrics: QueueMetrics) -> Self {
        Self {
            units: BTreeMap::new(),
            unit_of: BTreeMap::new(),
            last_id: URGENT,
            lanes: BTreeMap::new(),
            lane_of: BTreeMap::new(),
            rota: VecDeque::new(),
            problems: BTreeMap::new(),
            needs_sync: false,
            services_stood_back: false,
            listed_waits: false,
            has_listed,
            metrics,
        }
    }

    pub fn is_full(&self) -> bool {
        self.unit_of.len() + self.problems.len() >= CAPACITY
    }

    pub fn push(&mut self, update: Update) {
        match update {
            Update::Changes(events) => {
                self.needs_sync = true;
                split(events).into_iter().for_each(|part| self.add(part));
            }
            Update::Listed => self.listed_waits = true,
            Update::Problem { key, message } => drop(self.problems.insert(key, message)),
        }
    }

    /// The events become one unit with all that they are tied to, in the place of the earliest.
    fn add(&mut self, events: Vec<Event>) {
        let ties = events.iter().flat_map(Object::tied_to);
        let mut tied: BTreeSet<UnitId> = ties.filter_map(|tie| self.unit_of.get(&tie).copied()).collect();
        if events.iter().any(|event| Level::of(event) == Level::Policy) {
            tied.insert(URGENT);
        }
        let id = tied.pop_first().unwrap_or_else(|| self.join_lane(Object::of(&events[0]).namespace()));
        let mut unit = self.units.remove(&id).unwrap_or_else(Unit::new);
        for other in tied {
            let Some(other) = self.remove(other) else { continue };
            self.unit_of.extend(other.ties.iter().map(|tie| (tie.clone(), id)));
            unit.ties.extend(other.ties);
            unit.events.extend(other.events);
            unit.since = unit.since.min(other.since);
        }
        for event in events {
            let ties = Object::tied_to(&event);
            unit.ties.extend(ties.filter(|tie| self.unit_of.insert(tie.clone(), id).is_none()));
            let level = self.metrics.of(Level::of(&event));
            match unit.events.insert(Object::of(&event), event) {
                Some(_) => level.coalesced.inc(),
                None => level.waiting.add(1, self.has_listed),
            }
        }
        self.units.insert(id, unit);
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

    /// The work of one sync, or nothing if nothing waits.
    pub fn take(&mut self) -> Vec<Update> {
        let mut units = Vec::from_iter(self.remove(URGENT));
        self.services_stood_back =
            self.has_listed && !units.is_empty() && !self.units.is_empty() && !self.services_stood_back;
        let mut room = if self.has_listed { TURN_WEIGHT } else { usize::MAX };
        while !self.services_stood_back
            && room > 0
            && let Some(unit) = self.next_in_turn()
        {
            room = room.saturating_sub(unit.events.values().map(weight).sum());
            units.push(unit);
        }

        let events = self.start(units);
        let needs_sync = mem::take(&mut self.needs_sync) || !events.is_empty();
        let problems = mem::take(&mut self.problems).into_iter();
        let mut turn: Vec<_> = problems.map(|(key, message)| Update::Problem { key, message }).collect();
        turn.extend(needs_sync.then_some(Update::Changes(events)));
        if mem::take(&mut self.listed_waits) {
            self.has_listed = true;
            turn.push(Update::Listed);
        }
        turn
    }

    fn start(&self, units: Vec<Unit>) -> Vec<Event> {
        Level::ALL.into_iter().for_each(|level| self.metrics.of(level).executing.clear());
        let now = Instant::now();
        let mut events = Vec::with_capacity(units.iter().map(|unit| unit.events.len()).sum());
        for unit in units {
            for event in unit.events.into_values() {
                let level = self.metrics.of(Level::of(&event));
                level.waiting.add(-1, false);
                level.executing.add(1, self.has_listed);
                level.wait.observe((now - unit.since).as_secs_f64());
                events.push(event);
            }
        }
        events
    }
}
