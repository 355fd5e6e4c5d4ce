//! What waits, and whose turn it is.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Instant;

use tidegate_core::model::{Event, Object, Text};

use super::metrics::QueueMetrics;
use super::policy::PolicyLanes;
use super::unit::{Level, Unit, namespace_tie, split, ties, weight};
use tidegate_kube::Update;

/// How many objects and problems may wait. Past that the sources pause.
pub const CAPACITY: usize = 65_536;
/// A sync takes no further Service work once it has this weight.
pub const TURN_WEIGHT: usize = 256;

/// How many changes may wait in [`Bulk`]: the lists of Services and of slices. A further one pauses the sources.
const BULK_CHANGES: usize = 2;

/// In order of arrival.
type UnitId = u64;

/// Service changes that are too large to sort in without holding policy up, and all that came before them.
struct Bulk {
    events: Vec<Event>,
    changes: usize,
    since: Instant,
}

pub struct Backlog {
    policy: PolicyLanes,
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
    problems: BTreeMap<String, Option<String>>,
    /// A source spoke, if only to say that nothing has changed.
    needs_sync: bool,
    /// `Listed` waits, behind everything.
    listed_waits: bool,
    /// `Listed` has been taken. Until then nothing is written, so there are no turns to take.
    has_listed: bool,
    metrics: QueueMetrics,
}

impl Backlog {
    pub fn new(has_listed: bool, metrics: QueueMetrics) -> Self {
        Self {
            policy: PolicyLanes::default(),
            bulk: None,
            units: BTreeMap::new(),
            unit_of: BTreeMap::new(),
            last_id: 0,
            lanes: BTreeMap::new(),
            lane_of: BTreeMap::new(),
            rota: VecDeque::new(),
            problems: BTreeMap::new(),
            needs_sync: false,
            listed_waits: false,
            has_listed,
            metrics,
        }
    }

    pub fn is_full(&self) -> bool {
        self.policy.len() + self.unit_of.len() + self.problems.len() >= CAPACITY
            || self.bulk.as_ref().is_some_and(|bulk| bulk.changes > BULK_CHANGES)
    }

    pub fn push(&mut self, update: Update) {
        match update {
            Update::Changes(mut events) => {
                self.needs_sync = true;
                let policy = Vec::from_iter(events.extract_if(.., |event| Level::of(event) == Level::Policy));
                let (pushed, replaced) = (policy.len(), self.policy.push(policy, self.has_listed));
                let level = self.metrics.of(Level::Policy);
                level.coalesced.inc_by(replaced as u64);
                level.waiting.add(pushed as i64 - replaced as i64, self.has_listed);
                if events.len() > TURN_WEIGHT {
                    self.add_bulk(events);
                } else {
                    split(events).into_iter().for_each(|part| self.add(part));
                }
            }
            Update::Listed => self.listed_waits = true,
            Update::Problem { key, message } => drop(self.problems.insert(key, message)),
        }
    }

    fn count(&self, level: Level, replaced: bool) {
        let level = self.metrics.of(level);
        if replaced { level.coalesced.inc() } else { level.waiting.add(1, self.has_listed) }
    }

    fn add_bulk(&mut self, events: Vec<Event>) {
        self.metrics.of(Level::Service).waiting.add(events.len() as i64, self.has_listed);
        let mut bulk =
            self.bulk.take().unwrap_or(Bulk { events: Vec::new(), changes: 0, since: Instant::now() });
        while let Some(unit) = self.next_in_turn() {
            bulk.since = bulk.since.min(unit.since);
            bulk.events.extend(unit.events.into_values());
        }
        if bulk.events.is_empty() {
            bulk.events = events;
        } else {
            bulk.events.extend(events);
        }
        self.bulk = Some(Bulk { changes: bulk.changes + 1, ..bulk });
    }

    /// The events become one unit with all that they are tied to, in the place of the earliest.
    fn add(&mut self, events: Vec<Event>) {
        let spans = events.windows(2).any(|pair| namespace_tie(&pair[0]) != namespace_tie(&pair[1]));
        let held = |event: &Event| ties(event).chain(spans.then(|| namespace_tie(event)));
        let deleted = events.iter().filter(|event| matches!(event, Event::EndpointSlice(_, None)));
        let sought = events.iter().flat_map(held).chain(deleted.map(namespace_tie));
        let mut tied: BTreeSet<UnitId> = sought.filter_map(|tie| self.unit_of.get(&tie).copied()).collect();
        let id = tied.pop_first().unwrap_or_else(|| self.join_lane(&events[0].object().name.namespace));
        let mut unit = self.units.remove(&id).unwrap_or_else(Unit::new);
        for other in tied {
            let Some(mut other) = self.remove(other) else { continue };
            self.unit_of.extend(other.ties.iter().map(|tie| (tie.clone(), id)));
            unit.ties.append(&mut other.ties);
            unit.absorb(other);
        }
        for event in events {
            unit.ties.extend(held(&event).filter(|tie| self.unit_of.insert(tie.clone(), id).is_none()));
            self.count(Level::Service, unit.events.insert(event.object(), event).is_some());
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

    /// Policy, and then a turn of Services unless a sync `is_under_way`. It is empty if nothing waits.
    pub fn take(&mut self, is_under_way: bool) -> Vec<Update> {
        let problems = mem::take(&mut self.problems).into_iter();
        let mut turn: Vec<_> = problems.map(|(key, message)| Update::Problem { key, message }).collect();
        if !is_under_way {
            Level::ALL.into_iter().for_each(|level| self.metrics.of(level).executing.clear());
        }
        let policy = self.policy.take().map(|unit| self.start(Level::Policy, unit));
        let has_policy = policy.is_some();
        turn.extend(policy.map(Update::Changes));
        if is_under_way {
            return turn;
        }

        let services = self.take_services();
        if (mem::take(&mut self.needs_sync) && !has_policy) || !services.is_empty() {
            turn.push(Update::Changes(services));
        }
        if mem::take(&mut self.listed_waits) {
            self.has_listed = true;
            turn.push(Update::Listed);
        }
        turn
    }

    fn take_services(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        if let Some(bulk) = self.bulk.take() {
            self.count_start(Level::Service, bulk.events.len(), bulk.since);
            events = bulk.events;
        }
        let mut room = if self.has_listed { TURN_WEIGHT.saturating_sub(events.len()) } else { usize::MAX };
        while room > 0
            && let Some(unit) = self.next_in_turn()
        {
            room = room.saturating_sub(unit.events.values().map(weight).sum());
            events.extend(self.start(Level::Service, unit));
        }
        events
    }

    fn start(&self, level: Level, unit: Unit) -> Vec<Event> {
        self.count_start(level, unit.events.len(), unit.since);
        unit.events.into_values().collect()
    }

    fn count_start(&self, level: Level, objects: usize, since: Instant) {
        let (level, waited) = (self.metrics.of(level), since.elapsed().as_secs_f64());
        level.waiting.add(-(objects as i64), false);
        level.executing.add(objects as i64, self.has_listed);
        (0..objects).for_each(|_| level.wait.observe(waited));
    }
}
