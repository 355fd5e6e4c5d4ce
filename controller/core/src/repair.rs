//! Undoes what somebody else has done to the maps.
//!
//! Reading them takes a while, and syncs go on meanwhile. What those write is noted, and left out of the comparison.

use std::collections::BTreeSet;

use tidegate_common::Epoch;

use crate::{MapId, MapStore, Op, StoreError, Table, Tables};

/// What has been written since a reading of the maps began.
#[derive(Debug, Default)]
pub struct Written {
    keys: [BTreeSet<Vec<u8>>; MapId::ALL.len()],
    pub(crate) committed: bool,
}

impl Written {
    pub(crate) fn keys(&self) -> impl Iterator<Item = (MapId, &[u8])> {
        MapId::ALL
            .into_iter()
            .zip(&self.keys)
            .flat_map(|(map, keys)| keys.iter().map(move |key| (map, &key[..])))
    }
}

/// A store that notes its writes, if there is a [`Written`] to note them in.
pub struct Noting<'a, S>(pub &'a mut S, pub Option<&'a mut Written>);

impl<S> Noting<'_, S> {
    fn note(&mut self, map: MapId, key: &[u8]) {
        if let Some(written) = &mut self.1 {
            written.keys[map as usize].insert(key.into());
        }
    }
}

impl<S: MapStore> MapStore for Noting<'_, S> {
    fn put(&mut self, map: MapId, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        self.note(map, key);
        self.0.put(map, key, value)
    }

    fn put_many(&mut self, map: MapId, entries: &[(&[u8], &[u8])]) -> usize {
        entries.iter().for_each(|(key, _)| self.note(map, key));
        self.0.put_many(map, entries)
    }

    fn delete(&mut self, map: MapId, key: &[u8]) -> Result<(), StoreError> {
        self.note(map, key);
        self.0.delete(map, key)
    }

    fn visit(&self, map: MapId, visitor: &mut dyn FnMut(&[u8], &[u8])) -> Result<(), StoreError> {
        self.0.visit(map, visitor)
    }

    fn epoch(&self) -> Result<Epoch, StoreError> {
        self.0.epoch()
    }

    fn commit(&mut self, epoch: Epoch) -> Result<(), StoreError> {
        self.1.iter_mut().for_each(|written| written.committed = true);
        self.0.commit(epoch)
    }
}

/// The operations that make `found` equal to `desired` again.
pub(crate) fn plan(desired: &Tables, found: &Tables, written: &Written) -> Vec<Op> {
    let mut ops = desired.differences(found, |map, key| written.keys[map as usize].contains(key));
    // Deletions first, to make room.
    ops.sort_by_key(|op| !op.is_delete());
    // Connections that began under the damaged policy must be decided again.
    let touches_policy = ops.iter().any(|op| op.map().and_then(MapId::table) == Some(Table::Filter));
    if touches_policy || (found.epoch != desired.epoch && !written.committed) {
        ops.push(Op::Commit(found.epoch.max(desired.epoch).wrapping_add(1)));
    }
    ops
}
