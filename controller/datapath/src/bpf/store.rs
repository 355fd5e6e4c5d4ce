//! The kernel's maps as a [`MapStore`].

use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use nix::errno::Errno;
use tidegate_common::{Epoch, maps};
use tidegate_core::{MapId, MapStore, StoreError};

use super::filter::Filter;
use super::{check_layout, pins};
use crate::sys::{Mapping, RawMap};

const EPOCH_KEY: [u8; 4] = [0; 4];

pub struct KernelStore {
    /// In the order of [`MapId::ALL`].
    maps: Vec<RawMap>,
    epoch: RawMap,
    /// Layout 1 has neither.
    filter: Option<Filter>,
    turn: Option<Mapping>,
}

impl KernelStore {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        check_layout(pin_dir)?;
        let open_if_pinned = |map: &maps::Map| pins::open_if_pinned(&pin_dir.join(map.name));
        Ok(Self {
            maps: MapId::ALL
                .iter()
                .map(|map| RawMap::open(&pin_dir.join(map.name())))
                .collect::<Result<_>>()?,
            epoch: pins::open(pin_dir, &maps::POLICY_EPOCH)?,
            filter: open_if_pinned(&maps::FRONTEND_FILTER)?.map(Filter),
            turn: open_if_pinned(&maps::WRITE_TURN)?.map(|map| map.map(0..size_of::<u64>())).transpose()?,
        })
    }

    /// Takes the frontends that have gone out of the filter, and puts back those that something else took out.
    pub fn rebuild_filter(&self) -> io::Result<()> {
        self.filter.iter().try_for_each(|filter| filter.rebuild(&self.maps[MapId::Frontends as usize]))
    }

    fn announce(&self, map: MapId, key: &[u8]) -> io::Result<()> {
        self.filter.iter().filter(|_| map == MapId::Frontends).try_for_each(|filter| filter.add(key))
    }

    /// A write may reuse the memory of an entry that a program is reading. The turn is odd while it lasts, which
    /// makes the program look twice.
    fn write<T>(&self, map: MapId, write: impl FnOnce(&RawMap) -> T) -> T {
        let turn = self.turn.as_ref().map(|turn| &turn.words()[0]);
        turn.inspect(|turn| _ = turn.fetch_or(1, SeqCst));
        let outcome = write(&self.maps[map as usize]);
        turn.inspect(|turn| _ = turn.fetch_add(1, SeqCst));
        outcome
    }

    pub fn capacity(&self, map: MapId) -> usize {
        self.maps[map as usize].capacity() as usize
    }
}

fn store_error(error: io::Error) -> StoreError {
    match error.raw_os_error().map(Errno::from_raw) {
        // A full hash gives the first, a full trie the second.
        Some(Errno::E2BIG | Errno::ENOSPC) => StoreError::Full,
        _ => StoreError::Other(error.to_string()),
    }
}

impl MapStore for KernelStore {
    fn put(&mut self, map: MapId, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        self.announce(map, key).and_then(|()| self.write(map, |map| map.put(key, value))).map_err(store_error)
    }

    fn put_many(&mut self, map: MapId, entries: &[(&[u8], &[u8])]) -> usize {
        let announced = entries.iter().take_while(|(key, _)| self.announce(map, key).is_ok()).count();
        self.write(map, |map| map.put_many(&entries[..announced]))
    }

    fn delete(&mut self, map: MapId, key: &[u8]) -> Result<(), StoreError> {
        self.write(map, |map| map.delete(key)).map_err(store_error)
    }

    fn visit(&self, map: MapId, visitor: &mut dyn FnMut(&[u8], &[u8])) -> Result<(), StoreError> {
        self.maps[map as usize].visit(visitor).map_err(store_error)
    }

    fn epoch(&self) -> Result<Epoch, StoreError> {
        let bytes = self.epoch.get(&EPOCH_KEY).map_err(store_error)?.unwrap_or_default();
        bytemuck::try_pod_read_unaligned(&bytes)
            .map_err(|_| StoreError::Other(format!("{} has another layout", maps::POLICY_EPOCH.name)))
    }

    fn commit(&mut self, epoch: Epoch) -> Result<(), StoreError> {
        self.epoch.put(&EPOCH_KEY, &epoch.to_ne_bytes()).map_err(store_error)
    }
}
