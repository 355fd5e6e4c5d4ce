//! Plans and applies: writes what the index has made dirty to the maps, and reports on each sync.

mod drift;
mod tenants;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tidegate_core::{Engine, Failure, MapId, Noting, Owner, SyncReport, Tables};
use tidegate_datapath::bpf::{Counters, KernelStore};
use tidegate_datapath::host::Topology;

use self::drift::DriftCheck;
pub use self::drift::Reading;
use self::tenants::{Tenants, is_node_failure};
use super::index::Index;
use super::shared::Shared;
use crate::config::Options;

/// One part of a sync indexes this many objects, or looks at about this many entries.
const PART_OBJECTS: usize = 256;
const PART_ENTRIES: usize = 1024;

/// A sync that has parts to come.
#[derive(Default)]
struct Progress {
    report: SyncReport,
    spent: Duration,
    has_changes: bool,
}

pub struct Writer {
    store: KernelStore,
    progress: Option<Progress>,
    last_report: SyncReport,
    has_synced: bool,
    tenants: Tenants,
    drift: DriftCheck,
    counters: Counters,
    /// The engine's revision of its rules, when their counters were last pruned.
    rules_revision: Option<u64>,
    shared: Shared,
}

impl Writer {
    /// The engine starts from what the maps hold.
    pub fn adopt(options: &Options, shared: Shared) -> Result<(Self, Engine)> {
        let pin_dir = &options.folders.pin_dir;
        let store = KernelStore::open(pin_dir)?;
        let tables =
            Tables::read(&store).with_context(|| format!("cannot read the maps in {}", pin_dir.display()))?;
        shared.metrics.adopted(&tables);
        let mut engine = Engine::new(options.config(), tables);
        let mut quotas = options.maps.quotas.quotas();
        MapId::ALL.into_iter().for_each(|map| quotas.set_capacity(map, store.capacity(map)));
        engine.set_quotas(quotas);
        engine.hold_failures();
        let writer = Self {
            store,
            progress: None,
            last_report: SyncReport::default(),
            has_synced: false,
            tenants: Tenants::default(),
            drift: DriftCheck::new(pin_dir.clone(), options.check_period),
            counters: Counters::open(pin_dir)?,
            rules_revision: None,
            shared,
        };
        Ok((writer, engine))
    }

    /// Writes policy if anything has changed, and the next part of the Services.
    pub fn write_part(&mut self, index: &mut Index, topology: &Topology) {
        let (has_changes, is_first_part) = (index.take_dirty(), !self.is_running());
        let (mut progress, started) = (self.progress.take().unwrap_or_default(), Instant::now());
        progress.has_changes |= has_changes;
        self.shared.health.sync_started();
        if is_first_part && !has_changes {
            index.engine_mut().retry_oversized();
        }
        let store = &mut Noting(&mut self.store, self.drift.written());
        if is_first_part || has_changes {
            progress.report.failures.retain(|failure| !is_node_failure(failure));
            progress.report.add(index.engine_mut().sync_policy(store));
        }
        index.observe_waiting(PART_OBJECTS);
        let mut is_last_part = false;
        if !index.has_unobserved() {
            let report;
            (report, is_last_part) = index.engine_mut().sync_services(store, PART_ENTRIES);
            progress.report.add(report);
            index.planned();
        }
        progress.spent += started.elapsed();
        if is_last_part { self.finish(progress, index, topology) } else { self.progress = Some(progress) }
    }

    fn finish(
        &mut self,
        Progress { report, spent, has_changes }: Progress,
        index: &mut Index,
        topology: &Topology,
    ) {
        self.has_synced = true;
        let node_failures = Vec::from_iter(report.failures.iter().filter(|it| is_node_failure(it)));
        index.synced(&report, topology, node_failures.is_empty());
        let engine = index.engine();
        self.tenants.synced(&report.failures, engine, &self.shared);
        if node_failures.is_empty() {
            self.shared.health.sync_succeeded();
            self.follow_rules(engine, !has_changes);
        }
        if !has_changes && report == SyncReport::default() {
            return self.shared.metrics.idled(engine, spent);
        }
        self.shared.metrics.synced(engine, &report, spent);
        self.shared.problems.set("sync", node_failures.iter().map(|failure| format!("{failure}; retrying")));
        tracing::debug!(written = report.written.total(), deleted = report.deleted.total(), "synced");
        self.last_report = report;
    }

    /// Removes the counters of rules that have gone. A packet in flight or a kept connection can bring one
    /// back, so it is also done in each periodic sync.
    fn follow_rules(&mut self, engine: &Engine, is_periodic: bool) {
        let has_changed =
            self.rules_revision.replace(engine.rules_revision()) != Some(engine.rules_revision());
        if (has_changed || is_periodic)
            && let Err(error) = self.counters.prune_rules(|id| engine.rule(id).is_some())
        {
            tracing::warn!("cannot remove the counters of former rules: {error}");
        }
        if has_changed {
            self.shared.metrics.rules.set_names(engine.rules_in_force());
        }
    }

    /// Has the next sync try again what has failed.
    pub fn retry(&mut self, index: &mut Index) {
        if self.has_node_failures() || self.has_service_failures() {
            index.set_dirty();
        }
        if !self.is_running() {
            self.tenants.retry(index.engine_mut());
        }
    }

    /// Waits until the drift check has read the maps. It is cancel safe.
    pub async fn next_drift_check(&mut self, engine: &Engine) -> Reading {
        self.drift.next(engine.tables()).await
    }

    /// Returns how many entries it put back.
    pub fn repair(&mut self, engine: &mut Engine, reading: Reading) -> u64 {
        reading.repair(engine, &mut self.store, &self.shared)
    }

    /// Whether a sync has parts to come.
    pub fn is_running(&self) -> bool {
        self.progress.is_some()
    }

    pub fn has_synced(&self) -> bool {
        self.has_synced
    }

    pub fn last_report(&self) -> &SyncReport {
        &self.last_report
    }

    pub fn policy_failure(&self) -> Option<&Failure> {
        self.last_report.failures.iter().find(|failure| failure.owner == Owner::Policy)
    }

    pub fn has_node_failures(&self) -> bool {
        self.last_report.failures.iter().any(is_node_failure)
    }

    pub fn has_service_failures(&self) -> bool {
        self.tenants.has_failures()
    }
}
