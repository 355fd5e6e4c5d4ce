//! The kernel's maps as a [`MapStore`].

use std::io;
use std::path::Path;

use anyhow::Result;
use nix::errno::Errno;
use tidegate_common::Epoch;
use tidegate_core::{MapId, MapStore, StoreError};

use super::{EPOCH_MAP, RawMap, check_layout};

const EPOCH_KEY: [u8; 4] = [0; 4];

pub struct KernelStore {
    /// In the order of [`MapId::ALL`].
    maps: Vec<RawMap>,
    epoch: RawMap,
}

impl KernelStore {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        check_layout(pin_dir)?;
        let open = |name| RawMap::open(&pin_dir.join(name));
        Ok(Self {
            maps: MapId::ALL.iter().map(|map| open(map.name())).collect::<Result<_>>()?,
            epoch: open(EPOCH_MAP)?,
        })
    }

    pub(crate) fn capacity(&self, map: MapId) -> usize {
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
        self.maps[map as usize].put(key, value).map_err(store_error)
    }

    fn put_many(&mut self, map: MapId, entries: &[(&[u8], &[u8])]) -> usize {
        self.maps[map as usize].put_many(entries)
    }

    fn delete(&mut self, map: MapId, key: &[u8]) -> Result<(), StoreError> {
        self.maps[map as usize].delete(key).map_err(store_error)
    }

    fn visit(&self, map: MapId, visitor: &mut dyn FnMut(&[u8], &[u8])) -> Result<(), StoreError> {
        self.maps[map as usize].visit(visitor).map_err(store_error)
    }

    fn epoch(&self) -> Result<Epoch, StoreError> {
        let bytes = self.epoch.get(&EPOCH_KEY).map_err(store_error)?.unwrap_or_default();
        bytemuck::try_pod_read_unaligned(&bytes)
            .map_err(|_| StoreError::Other(format!("{EPOCH_MAP} has another layout")))
    }

    fn commit(&mut self, epoch: Epoch) -> Result<(), StoreError> {
        self.epoch.put(&EPOCH_KEY, &epoch.to_ne_bytes()).map_err(store_error)
    }
}
