//! The drift check: reads the maps now and then, to find entries that something else has changed.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use tidegate_core::{Engine, MapId, Tables, Written};
use tidegate_datapath::bpf::KernelStore;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use crate::agent::shared::Shared;

pub(super) struct DriftCheck {
    pin_dir: PathBuf,
    period: Duration,
    due: Instant,
    reading: Option<(JoinHandle<Result<Tables>>, Written)>,
}

/// The maps as they were read, and what the agent has written since it began to read them.
pub struct Reading(Result<Tables>, Written);

impl DriftCheck {
    pub fn new(pin_dir: PathBuf, period: Duration) -> Self {
        Self { pin_dir, period, due: Instant::now() + period, reading: None }
    }

    /// Reads the maps on another thread, once a period. It is cancel safe.
    pub async fn next(&mut self) -> Reading {
        sleep_until(self.due).await;
        let (task, written) = self.reading.get_or_insert_with(|| {
            let pin_dir = self.pin_dir.clone();
            let read = move || Ok(Tables::read(&KernelStore::open(&pin_dir)?)?);
            (tokio::task::spawn_blocking(read), Written::default())
        });
        let reading = Reading(task.await.context("the reading panicked").flatten(), std::mem::take(written));
        (self.reading, self.due) = (None, Instant::now() + self.period);
        reading
    }

    /// Where a sync notes its writes, while a reading is under way.
    pub fn written(&mut self) -> Option<&mut Written> {
        self.reading.as_mut().map(|(_, written)| written)
    }
}

impl Reading {
    /// Returns how many entries it put back.
    pub(super) fn repair(self, engine: &mut Engine, store: &mut KernelStore, shared: &Shared) -> u64 {
        let (Self(found, written), mut entries, mut problems) = (self, 0, Vec::new());
        let repairs = found.map(|found| engine.repair(&found, &written, store));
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
