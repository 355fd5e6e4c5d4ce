//! The ring buffer of verdicts, and the leases without which the programs send none.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use tidegate_common::{Lease, Record, maps};

use super::{RawMap, Verdict, VerdictEvent, pins, uptime};

/// How long the programs go on sending after a listener last asked.
pub const LEASE: Duration = Duration::from_secs(5);

pub struct Verdicts {
    ring: RingBuf<MapData>,
    leases: RawMap,
}

impl Verdicts {
    /// The ring buffer has room for one reader.
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let pin = pin_dir.join(maps::VERDICTS.name);
        let ring = MapData::from_pin(&pin).and_then(|map| Map::RingBuf(map).try_into());
        Ok(Self {
            ring: ring.with_context(|| format!("cannot open the map at {}", pin.display()))?,
            leases: pins::open(pin_dir, &maps::VERDICT_LEASES)?,
        })
    }

    /// Asks for this verdict for the next [`LEASE`], at most `rate` times a second from each CPU.
    pub fn renew(&self, verdict: Verdict, rate: u32) -> Result<()> {
        let lease = Lease { deadline: (uptime()? + LEASE).as_secs() as u32 + 1, rate };
        Ok(self.leases.put(&(verdict as u32).to_ne_bytes(), bytemuck::bytes_of(&lease))?)
    }

    /// Takes what is there. It ends even if the programs write as fast as it reads.
    pub fn drain(&mut self) -> impl Iterator<Item = VerdictEvent> {
        let records = std::iter::from_fn(|| self.ring.next().map(|record| VerdictEvent::read(&record)));
        records.take(maps::VERDICTS.capacity / size_of::<Record>()).flatten()
    }
}
