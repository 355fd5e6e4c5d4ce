//! Where a plan is written: the kernel's maps, or memory.

use std::collections::BTreeMap;

use tidegate_common::Epoch;
use tidegate_common::maps::MapId;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the map is full")]
    Full,
    #[error("{0}")]
    Other(String),
}

/// A write that fails must have changed nothing.
pub trait MapStore {
    fn put(&mut self, map: MapId, key: &[u8], value: &[u8]) -> Result<(), StoreError>;

    /// An optional batch write. It puts some of the entries, in order from the first, and returns how many.
    fn put_many(&mut self, _map: MapId, _entries: &[(&[u8], &[u8])]) -> usize {
        0
    }

    /// Deleting an absent key succeeds.
    fn delete(&mut self, map: MapId, key: &[u8]) -> Result<(), StoreError>;

    fn visit(&self, map: MapId, visitor: &mut dyn FnMut(&[u8], &[u8])) -> Result<(), StoreError>;

    /// 0 in a fresh kernel.
    fn epoch(&self) -> Result<Epoch, StoreError>;

    fn commit(&mut self, epoch: Epoch) -> Result<(), StoreError>;
}

/// Which writes a [`MemoryStore`] refuses. Puts, deletes and commits all count as writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The one write that follows this many good ones.
    OnceAfter(usize),
    /// Every write that follows this many good ones, as in a crash.
    AlwaysAfter(usize),
    /// Every write to one map.
    Map(MapId),
    Commit,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemoryStore {
    maps: [BTreeMap<Vec<u8>, Vec<u8>>; MapId::ALL.len()],
    capacities: [Option<usize>; MapId::ALL.len()],
    epoch: Epoch,
    fault: Option<Fault>,
}

impl MemoryStore {
    pub fn len(&self, map: MapId) -> usize {
        self.maps[map as usize].len()
    }

    /// `None` is no limit.
    pub fn set_capacity(&mut self, map: MapId, capacity: Option<usize>) {
        self.capacities[map as usize] = capacity;
    }

    /// `None` repairs the store.
    pub fn set_fault(&mut self, fault: Option<Fault>) {
        self.fault = fault;
    }

    fn check_fault(&mut self, map: Option<MapId>) -> Result<(), StoreError> {
        let fails = match &mut self.fault {
            None => false,
            Some(Fault::OnceAfter(0)) => {
                self.fault = None;
                true
            }
            Some(Fault::AlwaysAfter(0)) => true,
            Some(Fault::OnceAfter(writes) | Fault::AlwaysAfter(writes)) => {
                *writes -= 1;
                false
            }
            Some(Fault::Map(faulty)) => map == Some(*faulty),
            Some(Fault::Commit) => map.is_none(),
        };
        if fails { Err(StoreError::Other("injected fault".into())) } else { Ok(()) }
    }
}

impl MapStore for MemoryStore {
    fn put(&mut self, map: MapId, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        self.check_fault(Some(map))?;
        let entries = &mut self.maps[map as usize];
        let is_full = self.capacities[map as usize].is_some_and(|capacity| entries.len() >= capacity);
        if is_full && !entries.contains_key(key) {
            return Err(StoreError::Full);
        }
        entries.insert(key.into(), value.into());
        Ok(())
    }

    fn delete(&mut self, map: MapId, key: &[u8]) -> Result<(), StoreError> {
        self.check_fault(Some(map))?;
        self.maps[map as usize].remove(key);
        Ok(())
    }

    fn visit(&self, map: MapId, visitor: &mut dyn FnMut(&[u8], &[u8])) -> Result<(), StoreError> {
        self.maps[map as usize].iter().for_each(|(key, value)| visitor(key, value));
        Ok(())
    }

    fn epoch(&self) -> Result<Epoch, StoreError> {
        Ok(self.epoch)
    }

    fn commit(&mut self, epoch: Epoch) -> Result<(), StoreError> {
        self.check_fault(None)?;
        self.epoch = epoch;
        Ok(())
    }
}
