//! What one sync did.

use std::fmt;
use std::ops::Index;

use crate::model::Name;
use crate::{MapId, Op, StoreError};

/// A number for each map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MapCounts([usize; MapId::ALL.len()]);

impl MapCounts {
    pub fn total(&self) -> usize {
        self.0.iter().sum()
    }

    fn add(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(count, more)| *count += more);
    }
}

impl Index<MapId> for MapCounts {
    type Output = usize;

    fn index(&self, map: MapId) -> &usize {
        &self.0[map as usize]
    }
}

/// Only operations that succeeded are counted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SyncReport {
    /// Entries created or changed.
    pub written: MapCounts,
    /// Entries removed. A plan deletes only keys that exist, so this is also the number of delete operations.
    pub deleted: MapCounts,
    /// Put operations: those in `written`, and those that staged an entry for deletion.
    pub puts: MapCounts,
    /// The entries of `written` that are IPv6, as [`crate::Tables::len_by_family`] counts them.
    pub written_ipv6: MapCounts,
    pub committed: bool,
    /// Failed work stays dirty, and the next sync retries it.
    pub failures: Vec<Failure>,
}

impl SyncReport {
    /// Puts, deletes and the commit.
    pub fn operations(&self) -> usize {
        self.puts.total() + self.deleted.total() + usize::from(self.committed)
    }

    /// Adds the report of another part of the same sync.
    pub fn add(&mut self, part: Self) {
        self.written.add(part.written);
        self.deleted.add(part.deleted);
        self.puts.add(part.puts);
        self.written_ipv6.add(part.written_ipv6);
        self.committed |= part.committed;
        self.failures.extend(part.failures);
    }

    pub(crate) fn record(&mut self, op: &Op, counts_as_written: bool) {
        match op.map().map(|map| map as usize) {
            None => self.committed = true,
            Some(map) if op.is_delete() => self.deleted.0[map] += 1,
            Some(map) => {
                self.puts.0[map] += 1;
                self.written.0[map] += usize::from(counts_as_written);
                self.written_ipv6.0[map] += usize::from(counts_as_written && op.puts_ipv6());
            }
        }
    }
}

/// On whose behalf an operation is made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owner {
    Service(Name),
    /// A Service that was deleted while no agent was running.
    FormerService,
    Policy,
    Node,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(name) => write!(f, "Service {name}"),
            Self::FormerService => f.write_str("a former Service"),
            Self::Policy => f.write_str("network policy"),
            Self::Node => f.write_str("this node"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{owner}: cannot write {}: {cause}", map.map_or("policy_epoch", MapId::name))]
pub struct Failure {
    pub owner: Owner,
    /// `None` if it was the commit that failed.
    pub map: Option<MapId>,
    pub cause: StoreError,
}
