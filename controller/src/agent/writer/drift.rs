//! The drift check: reads the maps now and then, to find entries that something else has changed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use tidegate_core::{Engine, Fingerprints, MapId, StoreError, Tables, Written};
use tidegate_datapath::bpf::KernelStore;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use crate::agent::shared::Shared;

pub(super) struct DriftCheck {
    pin_dir: PathBuf,
    period: Duration,
    due: Instant,
    reading: Option<(JoinHandle<Result<Found>>, Written)>,
}

enum Found {
    Fingerprints(Fingerprints),
    Entries(Box<Tables>),
}

/// The maps as they were read, unless nothing is wrong with them, and what the agent has written since it began to
/// read them.
pub struct Reading(Result<Option<Box<Tables>>>, Written);

impl DriftCheck {
    pub fn new(pin_dir: PathBuf, period: Duration) -> Self {
        Self { pin_dir, period, due: Instant::now() + period, reading: None }
    }

    /// Reads the maps' fingerprints on another thread, once a period, and their entries if those show damage. It is
    /// cancel safe.
    pub async fn next(&mut self, desired: &Tables) -> Reading {
        sleep_until(self.due).await;
        loop {
            let first = || start(&self.pin_dir, |store| Fingerprints::read(store).map(Found::Fingerprints));
            let (task, written) = self.reading.get_or_insert_with(first);
            let damaged = match task.await.context("the reading panicked").flatten() {
                Ok(Found::Fingerprints(found)) if found.agree_with(desired, written) => Ok(None),
                Ok(Found::Fingerprints(_)) => {
                    self.reading =
                        Some(start(&self.pin_dir, |store| Ok(Found::Entries(Tables::read(store)?.into()))));
                    continue;
                }
                Ok(Found::Entries(found)) => Ok(Some(found)),
                Err(error) => Err(error),
            };
            let reading = Reading(damaged, std::mem::take(written));
            (self.reading, self.due) = (None, Instant::now() + self.period);
            return reading;
        }
    }

    /// Where a sync notes its writes, while a reading is under way.
    pub fn written(&mut self) -> Option<&mut Written> {
        self.reading.as_mut().map(|(_, written)| written)
    }
}

fn start(
    pin_dir: &Path,
    read: fn(&KernelStore) -> Result<Found, StoreError>,
) -> (JoinHandle<Result<Found>>, Written) {
    let pin_dir = pin_dir.to_owned();
    (tokio::task::spawn_blocking(move || Ok(read(&KernelStore::open(&pin_dir)?)?)), Written::default())
}

impl Reading {
    /// Returns how many entries it put back.
    pub(super) fn repair(self, engine: &mut Engine, store: &mut KernelStore, shared: &Shared) -> u64 {
        let (Self(found, written), mut entries, mut problems) = (self, 0, Vec::new());
        let repairs =
            found.map(|found| found.map_or_else(Vec::new, |found| engine.repair(&found, &written, store)));
        problems.extend(repairs.as_ref().err().map(|error| format!("cannot check the maps: {error:#}")));
        for (op, result) in repairs.into_iter().flatten() {
            match (op.map(), result) {
                (None, Ok(())) => {}
                (Some(map), Ok(())) => {
                    entries += 1;
                    shared.metrics.drift.entry(map);
                }
                (map, Err(error)) => {
                    problems
                        .push(format!("cannot repair {}: {error}", map.map_or("policy_epoch", MapId::name)));
                }
            }
        }
        problems.extend(
            store.rebuild_filter().err().map(|error| format!("cannot check frontend_filter: {error}")),
        );
        shared.problems.set("repair", problems);
        entries
    }
}
