//! The loop of a change: event, index, plan, apply.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use tidegate_common::Family;
use tidegate_core::model::{Event, Node, Trigger};
use tidegate_core::{Engine, Noting, SyncReport, Tables};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, sleep_until};

use super::attach::Attacher;
use super::control::{Listener, Request};
use super::follow::Follower;
use super::gate::{self, Gate};
use super::node_ports::NodePortFilter;
use super::policies::RuleCounters;
use super::queue::Queue;
use super::repair::{Inspector, repair};
use super::snapshot::Recorder;
use super::{Options, Shared, names, view, what_if};
use crate::bpf::{Hooks, KernelStore, Programs};
use crate::host::{Network, Switch, Topology};
use crate::http::ServiceHealth;
use crate::source::Update;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(10);

pub struct Syncer<'a> {
    pub(super) options: &'a Options,
    pub(super) shared: Shared,
    pub(super) engine: Engine,
    pub(super) attacher: Attacher,
    pub(super) topology: Topology,
    pub(super) last_report: SyncReport,
    /// Until every source has listed, the maps know better than we do.
    pub(super) has_listed: bool,
    pub(super) gate: Gate,
    /// `None` while the snapshot itself is the source.
    pub(super) recorder: Option<Recorder>,
    pub(super) store: KernelStore,
    inspector: Inspector,
    network: watch::Receiver<Network>,
    /// From the Node's status.
    node_addresses: Vec<IpAddr>,
    node_ports: NodePortFilter,
    service_health: ServiceHealth,
    rule_counters: RuleCounters,
    follower: Follower,
    /// Changes from before this were an earlier agent's to write, and say nothing of our speed.
    started: SystemTime,
    /// Those of the slices that wait for a sync.
    triggers: Vec<Trigger>,
    pub(super) needs_sync: bool,
    needs_hooks: bool,
}

impl<'a> Syncer<'a> {
    pub(super) fn adopt(
        options: &'a Options,
        programs: Programs,
        network: watch::Receiver<Network>,
        shared: Shared,
    ) -> Result<Self> {
        let pin_dir = &options.folders.pin_dir;
        let store = KernelStore::open(pin_dir)?;
        let tables =
            Tables::read(&store).with_context(|| format!("cannot read the maps in {}", pin_dir.display()))?;
        shared.metrics.adopted(&tables);
        Ok(Self {
            options,
            service_health: ServiceHealth::new(shared.health.clone(), shared.problems.clone()),
            shared,
            engine: Engine::new(options.config(), tables),
            attacher: Attacher::new(programs, Hooks::new(pin_dir), options.xdp),
            topology: Topology::default(),
            last_report: SyncReport::default(),
            has_listed: false,
            gate: Gate::adopt(pin_dir),
            recorder: None,
            store,
            inspector: Inspector::new(pin_dir.clone(), options.check_period),
            network,
            node_addresses: Vec::new(),
            node_ports: NodePortFilter::new(&options.proxy),
            rule_counters: RuleCounters::open(pin_dir)?,
            follower: Follower::open(pin_dir)?,
            started: SystemTime::now(),
            triggers: Vec::new(),
            needs_sync: true,
            needs_hooks: true,
        })
    }

    pub(super) async fn run(
        mut self,
        mut batch: Vec<Update>,
        updates: mpsc::Receiver<Update>,
        mut control: Listener,
    ) -> Result<()> {
        self.take_charge()?;
        let queue = Queue::start(updates, batch.contains(&Update::Listed), self.shared.queue_metrics.clone());
        let (mut retry_at, mut pause) = (None, FIRST_RETRY);
        let period = self.options.proxy.sync_period;
        let mut periodic = tokio::time::interval_at(Instant::now() + period, period);
        periodic.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.shared.health.loop_turned();
            batch.drain(..).for_each(|update| self.take(update));
            if self.has_listed && (self.needs_sync || self.needs_hooks) {
                if self.reconcile()? {
                    (retry_at, pause) = (None, FIRST_RETRY);
                } else {
                    retry_at.get_or_insert(Instant::now() + pause);
                }
            }
            tokio::select! {
                turn = queue.next() => batch = turn,
                Ok(()) = self.network.changed() => self.needs_hooks = true,
                () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {
                    (retry_at, pause) = (None, LAST_RETRY.min(pause * 2));
                    self.needs_sync = !self.last_report.failures.is_empty();
                    self.needs_hooks = true;
                }
                _ = periodic.tick() => if self.has_listed && self.last_report.failures.is_empty() {
                    self.write_maps();
                },
                finding = self.inspector.next(), if self.has_listed => {
                    repair(&mut self, finding);
                    self.needs_hooks = true;
                }
                call = control.next() => match call.request.clone() {
                    Request::Admit(sandbox) => call.answer(&gate::answer(&mut self, &sandbox)),
                    Request::Status => call.answer(&view::status(&self)),
                    Request::Services => call.answer(&view::services(&self.engine)),
                    Request::Policies => call.answer(&self.rule_counters.report(&self.engine)),
                    Request::Names { of } => call.answer(&names::look_up(&self.engine, &of)),
                    Request::Verdicts(poll) => self.follower.answer(poll, call),
                    Request::WhatIf(request) => what_if::answer(&mut self, request, call),
                },
            }
        }
    }

    fn take(&mut self, update: Update) {
        match update {
            Update::Changes(events) => {
                self.needs_sync = true;
                self.shared.metrics.kube_proxy.queued();
                events.into_iter().for_each(|event| self.observe(event));
            }
            Update::Listed => self.has_listed = true,
            Update::Problem { key, message } => {
                drop(self.shared.problems.set_logged(&key, message.into_iter().collect()))
            }
        }
    }

    pub(super) fn observe(&mut self, mut event: Event) {
        let metrics = &self.shared.metrics.kube_proxy;
        self.options.narrow(&mut event);
        match &mut event {
            Event::Service(..) => metrics.service_changes.count(),
            Event::EndpointSlice(name, slice) => {
                metrics.endpoint_changes.count();
                // A new list repeats the times of changes that are long since in the maps.
                let known = self.engine.slice(name).and_then(|slice| slice.trigger);
                let trigger = slice.as_ref().and_then(|slice| slice.trigger);
                self.triggers.extend(trigger.filter(|new| Some(*new) != known && new.time > self.started));
            }
            Event::Pod(name, Some(pod)) => self.gate.amend(name, pod),
            Event::Node(node) => self.follow_node(node.as_ref()),
            &mut Event::NodeAddress(address, is_present) => {
                event = self.node_ports.set_present(address, is_present);
            }
            _ => {}
        }
        if let Some(recorder) = &mut self.recorder {
            recorder.note(&event);
        }
        self.engine.observe(event);
    }

    fn follow_node(&mut self, node: Option<&Node>) {
        let is_eligible = node.map_or(self.options.manifests.is_some(), |node| !node.leaving);
        self.shared.health.set_node_eligible(is_eligible);
        self.node_addresses = node.map(|node| node.addresses.clone()).unwrap_or_default();
        self.needs_hooks = true;
        // Losing the Node must not open NodePorts on every address.
        if node.is_some() {
            for event in self.node_ports.set_node_addresses(&self.node_addresses) {
                self.engine.observe(event);
            }
        }
    }

    /// Returns whether nothing is left to retry.
    pub(super) fn reconcile(&mut self) -> Result<bool> {
        if self.needs_hooks {
            self.follow_network()?;
        }
        if self.needs_sync {
            self.write_maps();
        }
        let is_complete = self.last_report.failures.is_empty() && self.is_hooked();
        if is_complete && !self.shared.health.is_ready() {
            tracing::info!("ready: the first sync wrote {} entries", self.last_report.written.total());
            self.shared.health.set_ready();
        }
        Ok(is_complete)
    }

    fn is_hooked(&self) -> bool {
        self.topology.devices.keys().all(|&index| self.attacher.get(index).is_some())
    }

    fn follow_network(&mut self) -> Result<()> {
        self.needs_hooks = false;
        let mut topology = self.topology.next(
            &self.network.borrow_and_update(),
            &self.options.uplinks,
            &self.node_addresses,
        );
        let failures = self.attacher.reconcile(&topology.devices)?;
        topology.xdp_targets = self.attacher.xdp_targets(&topology.devices);
        for event in topology.events_since(&self.topology) {
            self.observe(event);
            self.needs_sync = true;
        }
        self.needs_sync |= self.gate.prune(&topology, &mut self.engine);
        self.service_health.set_addresses(self.node_ports.listen_addresses());
        let problems =
            failures.into_iter().chain(topology.problems.clone()).chain(forwarding_problems(&topology));
        self.shared.problems.set("network", problems);
        self.topology = topology;
        Ok(())
    }

    /// Without `needs_sync` it is the periodic one, which shows kube-proxy's alerts that the loop turns.
    fn write_maps(&mut self) {
        let is_periodic = !std::mem::take(&mut self.needs_sync);
        let Shared { metrics, health, problems, .. } = &self.shared;
        health.sync_started();
        let started = Instant::now();
        if is_periodic {
            self.engine.retry_oversized();
        }
        let report = self.engine.sync(&mut Noting(&mut self.store, self.inspector.written()));
        let duration = started.elapsed();
        if let Some(recorder) = &mut self.recorder {
            recorder.synced(&report, &self.topology, self.engine.tables());
        }
        problems.set("policy", self.engine.oversized().map(ToString::to_string));
        let triggers = std::mem::take(&mut self.triggers);
        if report.failures.is_empty() {
            health.sync_succeeded();
            self.rule_counters.follow(&self.engine, metrics, is_periodic);
            triggers.into_iter().for_each(|trigger| metrics.kube_proxy.programmed(trigger));
        }
        if is_periodic && report == SyncReport::default() {
            return metrics.idled(&self.engine, duration);
        }
        metrics.synced(&self.engine, &report, duration);
        problems.set("sync", report.failures.iter().map(|failure| format!("{failure}; retrying")));
        for (service, check) in self.engine.take_changed_health_checks() {
            self.service_health.set_check(service, check);
        }
        tracing::debug!(written = report.written.total(), deleted = report.deleted.total(), "synced");
        self.last_report = report;
    }
}

/// The programs ask the kernel where it would forward a packet, so it must be willing to.
fn forwarding_problems(topology: &Topology) -> impl Iterator<Item = String> {
    let needed =
        Family::ALL.into_iter().filter(|&family| topology.has_family(family)).map(Switch::forwarding);
    let off = needed.filter(|switch| switch.is_on().is_ok_and(|is_on| !is_on));
    off.map(|switch| {
        format!("forwarding is off, so no backend can be reached: `sysctl -w {}=1`", switch.name)
    })
}
