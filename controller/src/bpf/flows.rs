//! Lists the flow table, and clears out expired entries. The programs already ignore those.

use std::path::Path;

use anyhow::Result;
use bytemuck::try_pod_read_unaligned;
use tidegate_common::Flow;

use super::{Connection, RawMap, uptime};

/// Entries that a sweep kept and removed. A connection has two at each hook that tracks it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowCounts {
    pub confirmed: usize,
    pub expired: usize,
}

pub struct FlowTable {
    confirmed: RawMap,
    pending: RawMap,
}

impl FlowTable {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let open = |name| RawMap::open(&pin_dir.join(name));
        Ok(Self { confirmed: open("flows")?, pending: open("flows_pending")? })
    }

    /// Every connection that has not expired, once for each hook that tracks it.
    pub fn visit(&self, mut visitor: impl FnMut(Connection)) -> Result<()> {
        let now = uptime()?.as_secs() as u32;
        let read = |key: &[u8], value: &[u8]| {
            let flow: Flow = try_pod_read_unaligned(value).ok()?;
            let key = try_pod_read_unaligned(key).ok()?;
            (flow.deadline > now && !flow.has(Flow::REPLY)).then(|| Connection::of(&key, &flow))
        };
        self.confirmed.visit(|key, value| read(key, value).into_iter().for_each(&mut visitor))?;
        // A confirmed flow leaves its pending entries to age out.
        let is_copy = |key: &[u8]| matches!(self.confirmed.get(key), Ok(Some(_)));
        self.pending.visit(|key, value| {
            read(key, value).filter(|_| !is_copy(key)).into_iter().for_each(&mut visitor)
        })?;
        Ok(())
    }

    /// `flows_pending` needs no sweep: it evicts its oldest entries.
    pub fn sweep(&self) -> Result<FlowCounts> {
        let now = uptime()?.as_secs() as u32;
        let is_expired =
            |value: &[u8]| try_pod_read_unaligned(value).is_ok_and(|flow: Flow| flow.deadline <= now);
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
