//! A cheap first look for damage to the maps. It compares hashes, so it needs no sorted copy of them.

use std::collections::HashSet;
use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use tidegate_common::Epoch;

use crate::{MapId, MapStore, StoreError, Tables, Written};

/// A hash of each entry of a store.
#[derive(Debug)]
pub struct Fingerprints {
    entries: Vec<Fingerprint>,
    epoch: Epoch,
}

#[derive(Clone, Copy, Debug)]
struct Fingerprint {
    of_key: u64,
    of_entry: u64,
}

impl Fingerprint {
    fn of(map: MapId, key: &[u8], value: &[u8]) -> Self {
        let of_key = FixedState::default().hash_one((map, key));
        Self { of_key, of_entry: FixedState::default().hash_one((of_key, value)) }
    }
}

impl Fingerprints {
    pub fn read(store: &(impl MapStore + ?Sized)) -> Result<Self, StoreError> {
        let mut entries = Vec::new();
        for map in MapId::ALL {
            store.visit(map, &mut |key, value| entries.push(Fingerprint::of(map, key, value)))?;
        }
        Ok(Self { entries, epoch: store.epoch()? })
    }

    /// Whether the store held what `desired` does, except for what was `written` since it began to be read.
    pub fn agree_with(&self, desired: &Tables, written: &Written) -> bool {
        let skipped: HashSet<_> =
            written.keys().map(|(map, key)| Fingerprint::of(map, key, &[]).of_key).collect();
        let share = |it: Fingerprint| if skipped.contains(&it.of_key) { 0 } else { it.of_entry };
        // A sum does not depend on the order of the entries.
        let mut sum = self.entries.iter().copied().map(share).fold(0, u64::wrapping_add);
        desired.visit(|map, key, value| sum = sum.wrapping_sub(share(Fingerprint::of(map, key, value))));
        sum == 0 && (self.epoch == desired.epoch || written.committed)
    }
}
