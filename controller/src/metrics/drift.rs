//! What the drift check and the enforcement check have found.

use anyhow::Result;
use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts, Registry};
use tidegate_core::MapId;

use super::registered;

pub struct DriftMetrics {
    checks: IntCounter,
    entries: IntCounterVec,
    hooks: IntCounter,
    unenforced: IntGauge,
}

impl DriftMetrics {
    pub(super) fn new(registry: &Registry) -> Result<Self> {
        let counter = |name, help| registered(registry, IntCounter::new(name, help));
        let entries =
            Opts::new("tidegate_repaired_entries_total", "Entries that something else had changed.");
        let entries = registered(registry, IntCounterVec::new(entries, &["map"]))?;
        MapId::ALL.iter().for_each(|map| entries.with_label_values(&[map.name()]).reset());
        Ok(Self {
            checks: counter("tidegate_checks_total", "Background checks of the maps and hooks.")?,
            entries,
            hooks: counter("tidegate_repaired_hooks_total", "Hooks that something else had removed.")?,
            unenforced: registered(
                registry,
                IntGauge::new("tidegate_unenforced_pods", "Local pods whose policy is not in force."),
            )?,
        })
    }

    pub fn entry(&self, map: MapId) {
        self.entries.with_label_values(&[map.name()]).inc();
    }

    pub fn hooks(&self, hooks: u64) {
        self.hooks.inc_by(hooks);
    }

    pub fn unenforced(&self, pods: usize) {
        self.unenforced.set(pods as i64);
    }

    pub fn checked(&self, repaired_hooks: u64) {
        self.hooks.inc_by(repaired_hooks);
        self.checks.inc();
    }
}
