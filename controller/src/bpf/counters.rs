//! Reads what the kernel programs count.

use std::io;
use std::path::Path;

use anyhow::Result;
use tidegate_common::{DropReason, Event};

use super::RawMap;

pub struct Counters {
    drops: RawMap,
    events: RawMap,
}

impl Counters {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        Ok(Self {
            drops: RawMap::open(&pin_dir.join("drops"))?,
            events: RawMap::open(&pin_dir.join("events"))?,
        })
    }

    pub fn drops(&self, reason: DropReason) -> io::Result<u64> {
        sum_over_cpus(&self.drops, reason as u32)
    }

    pub fn events(&self, event: Event) -> io::Result<u64> {
        sum_over_cpus(&self.events, event as u32)
    }
}

fn sum_over_cpus(map: &RawMap, slot: u32) -> io::Result<u64> {
    let values = map.get(&slot.to_ne_bytes())?.unwrap_or_default();
    Ok(values.as_chunks().0.iter().map(|&value| u64::from_ne_bytes(value)).sum())
}
