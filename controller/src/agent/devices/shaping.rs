//! Below Linux 6.6, leaves a new veth to the `bandwidth` plugin for a moment.
//!
//! To limit a pod's egress the plugin adds an ingress qdisc, and fails if our clsact is there. A veth is hooked as soon
//! as its pod is known, so no policy comes later for this.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tidegate_common::InterfaceIndex;
use tidegate_core::Engine;
use tidegate_datapath::host::tc::filter::{self, Filter, Side};
use tidegate_datapath::host::{Past, Role, Topology};
use tidegate_kube::awaits_shaping;

/// For a veth whose pod never becomes known, and which the plugin never changes.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Shaping {
    deadlines: BTreeMap<InterfaceIndex, Instant>,
}

impl Shaping {
    pub fn is_waiting(&self) -> bool {
        !self.deadlines.is_empty()
    }

    /// The veths that get no hooks yet. All new ones wait, since nothing tells which belongs to the pod with a limit.
    pub fn deferred(
        &mut self,
        [before, topology]: [&Topology; 2],
        past: &Past,
        engine: &Engine,
    ) -> BTreeSet<InterfaceIndex> {
        let now = Instant::now();
        // What a starting agent finds is not new.
        let is_new = |index| {
            !before.devices.is_empty()
                && (!before.devices.contains_key(index) || past.replaced.contains(index))
        };
        let pods =
            topology.devices.iter().filter(|(_, device)| device.role == Role::Pod).map(|(index, _)| index);
        self.deadlines.extend(pods.filter(|index| is_new(index)).map(|&index| (index, now + TIMEOUT)));
        if self.is_waiting() && !engine.scheduled_pods().any(|(_, pod)| awaits_shaping(pod)) {
            self.deadlines.clear();
        }
        for (&address, veth) in &topology.pod_addresses {
            if self.deadlines.contains_key(veth) && engine.pod_at(address).is_some() {
                self.deadlines.remove(veth);
            }
        }
        self.deadlines.retain(|index, deadline| {
            now < *deadline
                && topology.devices.get(index).is_some_and(|it| it.role == Role::Pod)
                && !is_shaped(*index)
        });
        self.deadlines.keys().copied().collect()
    }
}

/// The filter is the last thing that the plugin adds to the veth.
fn is_shaped(index: InterfaceIndex) -> bool {
    filter::list(index, Side::Ingress).is_ok_and(|filters| filters.iter().any(Filter::is_foreign))
}
