//! Clears expired entries out of the flow table. The programs already ignore them.

use std::path::Path;

use anyhow::Result;
use nix::time::{ClockId, clock_gettime};
use tidegate_common::Flow;

use super::RawMap;

/// Entries that a sweep kept and removed. A connection has two at each hook that tracks it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowCounts {
    pub confirmed: usize,
    pub expired: usize,
}

pub struct FlowTable {
    confirmed: RawMap,
}

impl FlowTable {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        Ok(Self { confirmed: RawMap::open(&pin_dir.join("flows"))? })
    }

    /// `flows_pending` needs no sweep: it evicts its oldest entries.
    pub fn sweep(&self) -> Result<FlowCounts> {
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)?.tv_sec() as u32;
        let is_expired = |value: &[u8]| {
            bytemuck::try_pod_read_unaligned(value).is_ok_and(|flow: Flow| flow.deadline <= now)
        };
        let (mut counts, mut expired) = (FlowCounts::default(), Vec::new());
        self.confirmed.visit(|key, value| {
            if is_expired(value) {
                expired.push(key.to_vec());
            } else {
                counts.confirmed += 1;
            }
        })?;
        for key in expired {
            // A new connection may have taken the key since it was listed.
            if self.confirmed.get(&key)?.is_some_and(|value| is_expired(&value)) {
                self.confirmed.delete(&key)?;
                counts.expired += 1;
            }
        }
        Ok(counts)
    }
}
