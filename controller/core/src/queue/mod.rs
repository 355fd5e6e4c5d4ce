//! The changes that wait between the sources and the engine.
//!
//! Changes to one object coalesce, policy goes before Services, and namespaces take turns.

mod batch;
mod policy;
mod services;
#[cfg(test)]
mod tests;
mod unit;

use std::mem;
use std::time::Instant;

pub use batch::Batch;
use policy::PolicyLanes;
use services::ServiceLanes;

use crate::model::Event;

/// How many objects may wait. Past that the sources must pause.
const CAPACITY: usize = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// Whatever may revoke a permission or hold up a starting pod.
    Policy,
    Service,
}

impl Level {
    pub const ALL: [Self; 2] = [Self::Policy, Self::Service];

    fn of(event: &Event) -> Self {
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

/// How many objects one level holds.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Load {
    pub waiting: usize,
    pub executing: usize,
    /// The high watermarks leave out the first lists, which would hide all that follows.
    pub most_waiting: usize,
    pub most_executing: usize,
    /// Changes that replaced a waiting one, since the start.
    pub coalesced: usize,
}

/// The work of one sync, or the policy that joins a running one. With no events it still asks for a sync.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Turn {
    pub policy: Vec<Event>,
    pub services: Vec<Event>,
    /// With these events, every source has listed once.
    pub completes_lists: bool,
    /// How many objects have waited since when.
    pub waits: Vec<(Level, usize, Instant)>,
}

#[derive(Default)]
pub struct Queue {
    policy: PolicyLanes,
    services: ServiceLanes,
    /// A standby's copy of the whole cluster, until its first turn.
    standby: Option<Batch>,
    loads: [Load; 2],
    /// A source has reported, if only that nothing changed.
    needs_sync: bool,
    lists: Lists,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Lists {
    #[default]
    Incomplete,
    Queued,
    /// Until then nothing is written, so namespaces need not take turns.
    Taken,
}

impl Queue {
    /// For an agent that may wait for days before its first turn. Until then the queue is never full.
    pub fn for_standby() -> Self {
        Self { standby: Some(Batch::default()), ..Self::default() }
    }

    pub fn is_full(&self) -> bool {
        self.policy.len() + self.services.len() >= CAPACITY || self.services.is_bulk_full()
    }

    /// Whether every source has listed once.
    pub fn has_listed(&self) -> bool {
        self.lists != Lists::Incomplete
    }

    pub fn load(&self, level: Level) -> Load {
        self.loads[level as usize]
    }

    /// Adds one change. Its events of one level reach the maps in one sync.
    pub fn push(&mut self, mut events: Vec<Event>, now: Instant) {
        self.needs_sync = true;
        if let Some(standby) = &mut self.standby {
            return events.into_iter().for_each(|event| standby.push_unseen(event));
        }
        let policy = Vec::from_iter(events.extract_if(.., |event| Level::of(event) == Level::Policy));
        let pushed = [policy.len(), events.len()];
        let coalesced =
            [self.policy.push(policy, self.lists == Lists::Taken, now), self.services.push(events, now)];
        for ((load, pushed), coalesced) in self.loads.iter_mut().zip(pushed).zip(coalesced) {
            load.waiting = load.waiting + pushed - coalesced;
            load.coalesced += coalesced;
            if self.lists == Lists::Taken {
                load.most_waiting = load.most_waiting.max(load.waiting);
            }
        }
    }

    pub fn push_end_of_lists(&mut self) {
        if self.lists == Lists::Incomplete {
            self.lists = Lists::Queued;
        }
    }

    /// Takes policy, and a share of the Services unless a sync `is_running`. They count as executing until the
    /// next call with no sync running.
    pub fn take(&mut self, is_running: bool) -> Option<Turn> {
        let mut turn = Turn::default();
        if let Some(standby) = self.standby.take() {
            (turn.policy, turn.services) =
                standby.into_events().partition(|it| Level::of(it) == Level::Policy);
        } else if let Some(unit) = self.policy.take() {
            turn.waits.push((Level::Policy, unit.events.len(), unit.since));
            turn.policy.extend(unit.events.into_events());
        }
        let mut needs_sync = false;
        if !is_running {
            self.loads.iter_mut().for_each(|load| load.executing = 0);
            self.services.take(self.lists == Lists::Taken, &mut turn);
            needs_sync = mem::take(&mut self.needs_sync);
            turn.completes_lists = self.lists == Lists::Queued;
        }
        for &(level, objects, _) in &turn.waits {
            let load = &mut self.loads[level as usize];
            load.waiting -= objects;
            load.executing += objects;
            if self.lists == Lists::Taken {
                load.most_executing = load.most_executing.max(load.executing);
            }
        }
        if turn.completes_lists {
            self.lists = Lists::Taken;
        }
        (needs_sync || turn.completes_lists || !turn.waits.is_empty()).then_some(turn)
    }
}
