//! Checks that policy is in force: starts from each local pod that a policy selects, and asks the kernel.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tidegate_api::status::Unenforced;
use tidegate_core::{Engine, Failure};
use tokio::time::{Instant, sleep_until};

use super::devices::Devices;
use crate::metrics::Metrics;

/// So that many changes share one check.
const DELAY: Duration = Duration::from_secs(1);

pub const NO_VETH: &str = "no veth of this node leads to its address";

pub struct Enforcement {
    due: Option<Instant>,
    logged: BTreeSet<Unenforced>,
    metrics: Arc<Metrics>,
}

impl Enforcement {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { due: None, logged: BTreeSet::new(), metrics }
    }

    pub fn soon(&mut self) {
        self.due.get_or_insert_with(|| Instant::now() + DELAY);
    }

    /// Waits until a check is due. It is cancel safe.
    pub async fn next(&mut self) {
        match self.due {
            Some(due) => sleep_until(due).await,
            None => std::future::pending().await,
        }
        self.due = None;
    }

    pub fn log_new(&mut self, found: BTreeSet<Unenforced>) {
        for Unenforced { pod, reason } in found.difference(&self.logged) {
            tracing::warn!("the policy of Pod {pod} is not in force: {reason}");
        }
        self.logged = found;
    }

    /// Also sets the metric. Until the first sync the agent knows no pod's veth, and finds nothing.
    pub fn check(
        &self,
        engine: &Engine,
        devices: &Devices,
        failure: Option<&Failure>,
    ) -> BTreeSet<Unenforced> {
        if devices.topology().devices.is_empty() {
            return BTreeSet::new();
        }
        let unwritten = || failure.map(|failure| format!("policy changes cannot be written: {failure}"));
        let behind_veths = engine.local_pods().filter(|(_, name, pod)| engine.is_selected(name, pod));
        let faulty = behind_veths
            .filter_map(|(veth, name, _)| Some((name, devices.hook_fault(veth).or_else(unwritten)?)));
        // A pod with no address has no network yet, and one that is terminating may have none any more.
        let running =
            engine.scheduled_pods().filter(|(_, pod)| !pod.addresses.is_empty() && !pod.terminating);
        let lost =
            running.filter(|(name, pod)| engine.veth_of(name).is_none() && engine.is_selected(name, pod));

        let all = faulty.chain(lost.map(|(name, _)| (name, NO_VETH.into())));
        let found =
            BTreeSet::from_iter(all.map(|(name, reason)| Unenforced { pod: name.to_string(), reason }));
        self.metrics.drift.unenforced(BTreeSet::from_iter(found.iter().map(|it| &it.pod)).len());
        found
    }
}
