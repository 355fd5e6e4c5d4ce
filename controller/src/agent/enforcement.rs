//! Proves enforcement from the other side: starts from each local pod that a policy selects, and asks the kernel.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate_common::InterfaceIndex;
use tidegate_core::model::Event;
use tidegate_core::{Engine, Owner};
use tokio::time::{Instant, sleep_until};

use super::sync::Syncer;
use tidegate_datapath::bpf::Standing;

/// So that many changes share one check.
const DELAY: Duration = Duration::from_secs(1);

pub(super) const NO_VETH: &str = "no veth of this node leads to its address";

/// A pod whose policy is not in force, or cannot be shown to be.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Unenforced {
    pub pod: String,
    pub reason: String,
}

/// Says when a check is due.
#[derive(Default)]
pub(super) struct Schedule {
    due: Option<Instant>,
    logged: BTreeSet<Unenforced>,
}

impl Schedule {
    pub fn soon(&mut self) {
        self.due.get_or_insert_with(|| Instant::now() + DELAY);
    }

    /// For an event that the engine has yet to observe.
    pub fn note(&mut self, event: &Event, engine: &Engine) {
        let matters = match event {
            Event::Pod(name, pod) => pod.iter().chain(engine.pod(name)).any(|pod| pod.uid.is_some()),
            other => {
                matches!(other, Event::Namespace(..) | Event::NetworkPolicy(..) | Event::ClusterPolicy(..))
            }
        };
        if matters {
            self.soon();
        }
    }

    /// It can be cancelled and called again.
    pub async fn next(&mut self) {
        match self.due {
            Some(due) => sleep_until(due).await,
            None => std::future::pending().await,
        }
        self.due = None;
    }
}

/// As [`check`], and logs what is new.
pub(super) fn check_and_log(syncer: &mut Syncer) {
    let found = check(syncer);
    for Unenforced { pod, reason } in found.difference(&syncer.enforcement.logged) {
        tracing::warn!("the policy of Pod {pod} is not in force: {reason}");
    }
    syncer.enforcement.logged = found;
    syncer.needs_hooks |= syncer.shaping.is_waiting();
}

/// Also sets the metric. Until the first sync the agent knows no pod's veth, and says nothing.
pub(super) fn check(syncer: &Syncer) -> BTreeSet<Unenforced> {
    let Syncer { engine, last_report, .. } = syncer;
    if syncer.topology.devices.is_empty() {
        return BTreeSet::new();
    }
    let failure = last_report.failures.iter().find(|failure| failure.owner == Owner::Policy);
    let unwritten = || failure.map(|failure| format!("policy changes cannot be written: {failure}"));
    let behind_veths = engine.local_pods().filter(|(_, name, pod)| engine.is_selected(name, pod));
    let faulty =
        behind_veths.filter_map(|(veth, name, _)| Some((name, hook_fault(syncer, veth).or_else(unwritten)?)));
    // A pod with no address has no network yet, and one that is terminating may have none any more.
    let running = engine.scheduled_pods().filter(|(_, pod)| !pod.addresses.is_empty() && !pod.terminating);
    let lost = running.filter(|(name, pod)| engine.veth_of(name).is_none() && engine.is_selected(name, pod));

    let all = faulty.chain(lost.map(|(name, _)| (name, NO_VETH.into())));
    let found = BTreeSet::from_iter(all.map(|(name, reason)| Unenforced { pod: name.to_string(), reason }));
    syncer.shared.metrics.repairs.unenforced(BTreeSet::from_iter(found.iter().map(|it| &it.pod)).len());
    found
}

/// Why the kernel, asked now, does not run all of a device's hooks first.
pub(super) fn hook_fault(syncer: &Syncer, index: InterfaceIndex) -> Option<String> {
    let Some(device) = syncer.topology.devices.get(&index) else { return Some("its veth has gone".into()) };
    let name = &device.name;
    match syncer.attacher.standing(index, device) {
        Ok(Standing::First) => None,
        Ok(Standing::Behind) => Some(format!("another program runs before the hook on {name}")),
        Ok(Standing::Absent) => Some(format!("a hook is missing on {name}")),
        Err(error) => Some(format!("the hooks on {name} cannot be checked: {error:#}")),
    }
}
