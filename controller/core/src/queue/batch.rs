//! Coalesces changes.

use std::collections::BTreeMap;

use crate::model::{Event, Object};

/// The latest change of each object.
#[derive(Debug, Default)]
pub struct Batch(BTreeMap<Object, Event>);

impl Batch {
    /// Returns whether the event replaced an earlier one.
    pub fn push(&mut self, event: Event) -> bool {
        self.0.insert(event.object(), event).is_some()
    }

    /// For a reader that has seen no object yet: a removal only cancels the change that waits.
    pub(super) fn push_unseen(&mut self, event: Event) {
        if event == event.removal() {
            self.0.remove(&event.object());
        } else {
            self.push(event);
        }
    }

    /// Returns how many of this batch's events the later one replaced.
    pub fn append(&mut self, later: Self) -> usize {
        let apart = self.len() + later.len();
        self.0.extend(later.0);
        apart - self.len()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// In order of kind and name.
    pub fn into_events(self) -> impl Iterator<Item = Event> {
        self.0.into_values()
    }
}
