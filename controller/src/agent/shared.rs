//! What the sync loop shares with the agent's other tasks.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use tidegate_core::Problems;
use tidegate_datapath::bpf::Counters;
use tidegate_kube::cluster::Servers;

use crate::health::Health;
use crate::metrics::Metrics;

#[derive(Clone)]
pub struct Shared {
    pub metrics: Arc<Metrics>,
    pub health: Arc<Health>,
    pub problems: Problems,
    /// `None` with manifests.
    pub api: Option<Servers>,
}

impl Shared {
    pub fn new(
        pin_dir: &Path,
        health: Arc<Health>,
        problems: Problems,
        api: Option<Servers>,
    ) -> Result<Self> {
        let metrics = Arc::new(Metrics::new(Counters::open(pin_dir)?, problems.clone())?);
        api.iter().try_for_each(|api| metrics.register(Box::new(api.contact.clone())))?;
        Ok(Self { metrics, health, problems, api })
    }
}
