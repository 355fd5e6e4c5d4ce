//! How full the maps are. `tidegate_map_entries` has the entries of the controller's own.

use std::path::Path;

use anyhow::Result;
use prometheus::{IntGauge, IntGaugeVec, Opts, Registry};
use tidegate_core::MapId;
use tidegate_datapath::bpf::{FlowCounts, SWEPT_MAPS, pinned_capacity};

use super::registered;

pub struct FillMetrics {
    capacity: IntGaugeVec,
    entries: IntGaugeVec,
    largest_share: IntGauge,
}

fn maps_that_fill() -> impl Iterator<Item = &'static str> {
    MapId::ALL.iter().map(|map| map.name()).chain(SWEPT_MAPS)
}

impl FillMetrics {
    pub(super) fn new(registry: &Registry) -> Result<Self> {
        let gauges = |name, help| registered(registry, IntGaugeVec::new(Opts::new(name, help), &["map"]));
        let metrics = Self {
            capacity: gauges("tidegate_map_capacity", "Entries that the map can hold.")?,
            entries: gauges(
                "tidegate_kernel_map_entries",
                "Entries of a map that the kernel programs fill, at the last sweep.",
            )?,
            largest_share: registered(
                registry,
                IntGauge::new(
                    "tidegate_pod_flow_entries_max",
                    "The most entries of lasting flows that one pod had at the last sweep.",
                ),
            )?,
        };
        maps_that_fill().for_each(|map| metrics.capacity.with_label_values(&[map]).set(0));
        metrics.swept(FlowCounts::default());
        Ok(metrics)
    }

    pub fn installed(&self, pin_dir: &Path) -> Result<()> {
        for map in maps_that_fill() {
            self.capacity.with_label_values(&[map]).set(pinned_capacity(pin_dir, map)?.into());
        }
        Ok(())
    }

    pub fn swept(&self, counts: FlowCounts) {
        for (map, entries) in SWEPT_MAPS.into_iter().zip(counts.entries) {
            self.entries.with_label_values(&[map]).set(entries as i64);
        }
        self.largest_share.set(counts.largest_share.into());
    }
}
