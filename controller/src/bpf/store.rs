//! The kernel's maps as a [`MapStore`].

use std::io;
use std::path::Path;

use anyhow::Result;
use nix::errno::Errno;
use tidegate_common::Epoch;
use tidegate_core::{MapId, MapStore, StoreError};

use super::filter::{self, Filter};
use super::{EPOCH_MAP, RawMap, check_layout};

const EPOCH_KEY: [u8; 4] = [0; 4];

pub struct KernelStore {
    /// In the order of [`MapId::ALL`].
    maps: Vec<RawMap>,
    epoch: RawMap,
    /// Layout 1 has none.
    filter: Option<Filter>,
}

impl KernelStore {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        check_layout(pin_dir)?;
        let open = |name| RawMap::open(&pin_dir.join(name));
        Ok(Self {
            maps: MapId::ALL.iter().map(|map| open(map.name())).collect::<Result<_>>()?,
            epoch: open(EPOCH_MAP)?,
            filter: pin_dir
                .join(filter::NAME)
                .exists()
                .then(|| open(filter::NAME).map(Filter))
                .transpose()?,
        })
    }

    /// Takes the frontends that have gone out of the filter, and puts back those that something else took out.
    pub(crate) fn rebuild_filter(&self) -> io::Result<()> {
        self.filter.iter().try_for_each(|filter| filter.rebuild(&self.maps[MapId::Frontends as usize]))
    }

    fn announce(&self, map: MapId, key: &[u8]) -> io::Result<()> {
        self.filter.iter().filter(|_| map == MapId::Frontends).try_for_each(|filter| filter.add(key))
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
        self.announce(map, key).and_then(|()| self.maps[map as usize].put(key, value)).map_err(store_error)
    }

    fn put_many(&mut self, map: MapId, entries: &[(&[u8], &[u8])]) -> usize {
        let announced = entries.iter().take_while(|(key, _)| self.announce(map, key).is_ok()).count();
        self.maps[map as usize].put_many(&entries[..announced])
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
