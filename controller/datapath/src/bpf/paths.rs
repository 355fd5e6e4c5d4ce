//! Empties `paths`, in which the programs count new connections.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use tidegate_common::paths::{Bucket, SLOTS, Use, seal};
use tidegate_common::{DropReason, maps};

use super::{Connection, pins};
use crate::sys::Mapping;

const USE_WORDS: usize = size_of::<Use>() / size_of::<u64>();

/// Only one process may take from it.
pub struct Paths(Mapping);

/// Some connections on one path.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    pub connection: Connection,
    pub dropped: Option<DropReason>,
    pub count: u32,
    /// Seconds on the monotonic clock.
    pub first: u32,
    pub last: u32,
}

impl Paths {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let map = pins::open(pin_dir, &maps::PATHS)?;
        let memory = map.map(0..map.capacity() as usize * size_of::<Bucket>());
        Ok(Self(memory.context("cannot map the memory of paths")?))
    }

    /// The seal and the words of each slot that holds a path. One is still taken if an agent was killed as it read.
    fn filled(&self) -> impl Iterator<Item = (&AtomicU64, &[AtomicU64])> {
        let buckets = self.0.words().chunks_exact(size_of::<Bucket>() / size_of::<u64>());
        let slots = buckets.flat_map(|it| it[..SLOTS].iter().zip(it[SLOTS..].chunks_exact(USE_WORDS)));
        slots.filter(|(seal, _)| !matches!(seal.load(Ordering::Acquire), seal::FREE | seal::CLAIMED))
    }

    /// How many paths it has room for.
    pub fn slots(&self) -> usize {
        size_of_val(self.0.words()) / size_of::<Bucket>() * SLOTS
    }

    pub fn is_empty(&self) -> bool {
        self.filled().next().is_none()
    }

    /// Frees each slot that it yields. A connection that is counted in the very moment when its slot is taken can be
    /// missing from the count, but never a path.
    pub fn take(&self) -> impl Iterator<Item = Sighting> {
        self.filled().map(|(seal, words)| {
            seal.swap(seal::TAKEN, Ordering::SeqCst);
            let words: [u64; USE_WORDS] = std::array::from_fn(|word| words[word].load(Ordering::SeqCst));
            seal.store(seal::FREE, Ordering::SeqCst);
            let path: Use = bytemuck::cast(words);
            let dropped =
                DropReason::ALL.get(usize::from(path.reason)).filter(|_| path.flags & Use::DENIED != 0);
            let Use { count, first, last, .. } = path;
            Sighting { connection: Connection::of_path(&path), dropped: dropped.copied(), count, first, last }
        })
    }
}
