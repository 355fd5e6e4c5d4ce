//! What follows the engine beside the maps: routes, the snapshot, the history, health checks, and kube-proxy's metrics of changes.

use std::collections::BTreeSet;
use std::mem;
use std::net::IpAddr;
use std::time::SystemTime;

use anyhow::Result;
use tidegate_core::model::{Event, Trigger};
use tidegate_core::{Engine, SyncReport};
use tidegate_datapath::host::Topology;

use super::router::Router;
use crate::agent::historian::Historian;
use crate::agent::shared::Shared;
use crate::config::Options;
use crate::health::ServiceHealth;
use crate::snapshot::Recorder;

pub struct Followers {
    pub router: Router,
    /// `None` in `tidegate apply`, and with `--only services`.
    pub historian: Option<Historian>,
    has_synced: bool,
    /// `None` while the snapshot itself is the source.
    recorder: Option<Recorder>,
    service_health: ServiceHealth,
    /// Those of the slices that wait for a sync.
    triggers: Vec<Trigger>,
    /// An earlier agent was to write the changes from before this, so they say nothing of our speed.
    started: SystemTime,
    /// A Node object is optional among manifests.
    needs_node: bool,
    shared: Shared,
}

impl Followers {
    pub fn start(options: &Options, shared: Shared) -> Result<Self> {
        Ok(Self {
            router: Router::start(shared.problems.clone())?,
            historian: None,
            has_synced: false,
            recorder: None,
            service_health: ServiceHealth::new(shared.health.clone(), shared.problems.clone()),
            triggers: Vec::new(),
            started: SystemTime::now(),
            needs_node: options.manifests.is_none(),
            shared,
        })
    }

    pub fn start_snapshot(&mut self, options: &Options) -> Result<()> {
        self.recorder = Some(Recorder::start(options, self.shared.problems.clone())?);
        Ok(())
    }

    pub(super) fn queued(&self) {
        self.shared.metrics.kube_proxy.queued();
    }

    /// Has the engine observe the event. Some followers compare its state before and after.
    pub(super) fn observe(&mut self, event: Event, engine: &mut Engine) {
        let metrics = &self.shared.metrics.kube_proxy;
        if let Some(recorder) = &mut self.recorder {
            recorder.note(&event);
        }
        match &event {
            Event::Service(name, _) => {
                metrics.service_changes.count();
                let (name, old) = (name.clone(), engine.served(name).cloned());
                engine.observe(event);
                return self.router.note_service(old.as_ref(), engine.served(&name));
            }
            Event::EndpointSlice(name, slice) => {
                metrics.endpoint_changes.count();
                // A new list repeats the times of changes that are long since in the maps.
                let known = engine.slice(name).and_then(|slice| slice.trigger);
                let trigger = slice.as_ref().and_then(|slice| slice.trigger);
                self.triggers.extend(trigger.filter(|new| Some(*new) != known && new.time > self.started));
            }
            Event::Pod(name, new) => {
                if let Some((historian, old)) = self.historian.as_ref().zip(engine.pod(name)) {
                    historian.departures().note(name, old, new.as_ref(), jiff::Timestamp::now());
                }
            }
            Event::Node(node) => {
                self.shared
                    .health
                    .set_node_eligible(node.as_ref().map_or(!self.needs_node, |it| !it.leaving));
            }
            _ => {}
        }
        engine.observe(event);
    }

    pub fn set_node_port_addresses(&mut self, addresses: BTreeSet<IpAddr>) {
        self.service_health.set_addresses(addresses);
    }

    /// A Service that a plan refused loses its routes, and gets them back when a plan admits it again.
    pub(super) fn planned(&mut self, engine: &mut Engine) {
        for name in engine.take_turned_services() {
            let (service, served) = (engine.service(&name), engine.served(&name));
            self.router.note_service(service.filter(|_| served.is_none()), served);
        }
    }

    pub(super) fn synced(
        &mut self,
        engine: &mut Engine,
        report: &SyncReport,
        topology: &Topology,
        has_succeeded: bool,
    ) {
        if let Some(recorder) = &mut self.recorder {
            recorder.synced(report, topology, engine.tables());
        }
        if !mem::replace(&mut self.has_synced, true) {
            self.historian.iter().for_each(Historian::begin);
        }
        let triggers = mem::take(&mut self.triggers).into_iter().filter(|_| has_succeeded);
        triggers.for_each(|trigger| self.shared.metrics.kube_proxy.programmed(trigger));
        for (service, check) in engine.take_changed_health_checks() {
            self.service_health.set_check(service, check);
        }
    }
}
