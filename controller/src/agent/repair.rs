//! The slow background check, which finds entries and hooks that were changed behind the agent's back.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use tidegate_common::InterfaceIndex;
use tidegate_core::{MapId, Tables, Written};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use super::sync::Syncer;
use tidegate_datapath::bpf::KernelStore;

pub(super) struct Inspector {
    pin_dir: PathBuf,
    period: Duration,
    due: Instant,
    reading: Option<(JoinHandle<Result<Tables>>, Written)>,
}

/// The maps as they were read, and what the agent has written since it began to read them.
pub(super) struct Finding(Result<Tables>, Written);

impl Inspector {
    pub fn new(pin_dir: PathBuf, period: Duration) -> Self {
        Self { pin_dir, period, due: Instant::now() + period, reading: None }
    }

    /// Reads the maps on another thread, once a period. It can be cancelled and called again.
    pub async fn next(&mut self) -> Finding {
        sleep_until(self.due).await;
        let (task, written) = self.reading.get_or_insert_with(|| {
            let pin_dir = self.pin_dir.clone();
            let read = move || Ok(Tables::read(&KernelStore::open(&pin_dir)?)?);
            (tokio::task::spawn_blocking(read), Written::default())
        });
        let finding = Finding(task.await.context("the reading panicked").flatten(), std::mem::take(written));
        (self.reading, self.due) = (None, Instant::now() + self.period);
        finding
    }

    /// Where a sync notes its writes, while a reading is under way.
    pub fn written(&mut self) -> Option<&mut Written> {
        self.reading.as_mut().map(|(_, written)| written)
    }
}

pub(super) fn repair(syncer: &mut Syncer, Finding(found, written): Finding) {
    let (metrics, mut problems) = (&syncer.shared.metrics.repairs, Vec::new());
    let mut entries = 0;
    match found {
        Err(error) => problems.push(format!("cannot check the maps: {error:#}")),
        Ok(found) => {
            for (op, outcome) in syncer.engine.repair(&found, &written, &mut syncer.store) {
                match (op.map(), outcome) {
                    (None, Ok(())) => {}
                    (Some(map), Ok(())) => {
                        entries += 1;
                        metrics.entry(map);
                    }
                    (map, Err(error)) => {
                        problems.push(format!(
                            "cannot repair {}: {error}",
                            map.map_or("policy_epoch", MapId::name)
                        ));
                    }
                }
            }
        }
    }
    problems.extend(
        syncer.store.rebuild_filter().err().map(|error| format!("cannot check frontend_filter: {error}")),
    );
    let hooks = syncer.attacher.restore_hooks();
    if entries + hooks > 0 {
        tracing::warn!("repaired {entries} map entries and {hooks} hooks that something else had changed");
    }
    metrics.checked(hooks);
    problems.dedup();
    syncer.shared.problems.set("repair", problems);
}

/// Does not wait for the next check, on devices whose qdiscs or filters have just changed.
pub(super) fn restore_hooks(syncer: &mut Syncer, devices: BTreeSet<InterfaceIndex>) {
    let hooks = syncer.attacher.restore_hooks_of(devices);
    if hooks > 0 {
        tracing::warn!("repaired {hooks} hooks that something else had changed");
    }
    syncer.shared.metrics.repairs.hooks(hooks);
    syncer.needs_hooks = true;
}
