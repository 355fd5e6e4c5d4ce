//! How many objects lack something on this node. No label holds a tenant's text.

use anyhow::Result;
use prometheus::{IntGauge, IntGaugeVec, Opts, Registry};
use tidegate_core::Refused;

use super::registered;

pub struct TenantMetrics {
    refused: Vec<(Refused, IntGauge)>,
    failed: IntGauge,
}

impl TenantMetrics {
    pub(super) fn new(registry: &Registry) -> Result<Self> {
        let refused = Opts::new("tidegate_refused_objects", "Objects that are left out to keep to a quota.");
        let failed =
            IntGauge::new("tidegate_failed_services", "Services whose map writes are being retried.");
        let refused = registered(registry, IntGaugeVec::new(refused, &["kind"]))?;
        Ok(Self {
            refused: Refused::ALL
                .iter()
                .map(|&what| (what, refused.with_label_values(&[what.as_str()])))
                .collect(),
            failed: registered(registry, failed)?,
        })
    }

    pub fn set_refused(&self, what: Refused, objects: usize) {
        self.refused
            .iter()
            .filter(|(kind, _)| *kind == what)
            .for_each(|(_, gauge)| gauge.set(objects as i64));
    }

    pub fn set_failed(&self, services: usize) {
        self.failed.set(services as i64);
    }
}
