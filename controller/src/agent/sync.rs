//! The loop of a change: event, index, plan, apply.
//!
//! A sync writes policy at once and Services in parts. Between two parts the loop turns, so new policy, a new veth
//! or a starting pod waits for one part at most.

use std::collections::VecDeque;
use std::mem;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use tidegate_common::Family;
use tidegate_core::model::{Event, Node, Trigger};
use tidegate_core::{Engine, MapId, Noting, SyncReport, Tables};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, sleep_until};

use super::attach::Attacher;
use super::control::{Listener, Request};
use super::enforcement::{self, Schedule};
use super::errands::Errands;
use super::follow::Follower;
use super::gate::{self, Gate};
use super::node_ports::NodePortFilter;
use super::older_flows::OlderFlows;
use super::policies::RuleCounters;
use super::queue::{Level, Queue};
use super::repair::{Inspector, repair, restore_hooks};
use super::router::Router;
use super::shaping::Shaping;
use super::snapshot::Recorder;
use super::tenants::{Tenants, is_the_nodes};
use super::veths::Veths;
use super::{Options, Shared, names, view, what_if};
use crate::http::ServiceHealth;
use tidegate_datapath::bpf::{Hooks, KernelStore, Programs, RoutingTables};
use tidegate_datapath::host::{Device, Network, Role, Switch, Topology};
use tidegate_kube::Update;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(10);
/// One part of a sync indexes this many objects, or looks at about this many entries.
const PART_OBJECTS: usize = 256;
const PART_ENTRIES: usize = 1024;

/// A sync that has parts to come.
#[derive(Default)]
struct Progress {
    report: SyncReport,
    spent: Duration,
    has_news: bool,
}

pub struct Syncer<'a> {
    pub(super) options: &'a Options,
    pub(super) shared: Shared,
    pub(super) engine: Engine,
    pub(super) attacher: Attacher,
    pub(super) topology: Topology,
    pub(super) last_report: SyncReport,
    /// Until every source has listed, the maps know better than we do.
    pub(super) has_listed: bool,
    pub(super) has_synced: bool,
    pub(super) gate: Gate,
    veths: Veths,
    older_flows: OlderFlows,
    pub(super) shaping: Shaping,
    pub(super) enforcement: Schedule,
    /// `None` while the snapshot itself is the source.
    pub(super) recorder: Option<Recorder>,
    pub(super) store: KernelStore,
    pub(super) router: Router,
    /// What the programs' routing maps hold.
    routing_tables: RoutingTables,
    inspector: Inspector,
    network: watch::Receiver<Network>,
    /// From the Node's status.
    node_addresses: Vec<IpAddr>,
    node_ports: NodePortFilter,
    service_health: ServiceHealth,
    rule_counters: RuleCounters,
    follower: Follower,
    tenants: Tenants,
    pub(super) errands: Errands,
    /// Changes from before this were an earlier agent's to write, and say nothing of our speed.
    started: SystemTime,
    /// Those of the slices that wait for a sync.
    triggers: Vec<Trigger>,
    /// The rest of a Service change. Half of one is never planned: it may be a state that never existed.
    unobserved: VecDeque<Event>,
    progress: Option<Progress>,
    pub(super) needs_sync: bool,
    pub(super) needs_hooks: bool,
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
        let (mut engine, node_ports) =
            (Engine::new(options.config(), tables), NodePortFilter::new(&options.proxy));
        let mut quotas = options.maps.quotas.quotas();
        MapId::ALL.into_iter().for_each(|map| quotas.set_capacity(map, store.capacity(map)));
        engine.set_quotas(quotas);
        engine.hold_failures();
        engine.observe(NodePortFilter::localhost(&options.proxy));
        Ok(Self {
            options,
            veths: Veths::adopt(options, &mut engine, shared.problems.clone())?,
            older_flows: OlderFlows::adopt(pin_dir)?,
            shaping: Shaping::default(),
            enforcement: Schedule::default(),
            router: Router::start(shared.problems.clone())?,
            routing_tables: RoutingTables::default(),
            service_health: ServiceHealth::new(shared.health.clone(), shared.problems.clone()),
            shared,
            engine,
            attacher: Attacher::new(programs, Hooks::new(pin_dir), options.xdp),
            topology: Topology::default(),
            last_report: SyncReport::default(),
            has_listed: false,
            has_synced: false,
            gate: Gate::adopt(pin_dir).context("cannot list the notes about sandboxes")?,
            recorder: None,
            store,
            inspector: Inspector::new(pin_dir.clone(), options.check_period),
            network,
            node_addresses: Vec::new(),
            node_ports,
            rule_counters: RuleCounters::open(pin_dir)?,
            follower: Follower::open(pin_dir)?,
            tenants: Tenants::default(),
            errands: Errands::default(),
            started: SystemTime::now(),
            triggers: Vec::new(),
            unobserved: VecDeque::new(),
            progress: None,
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
            if self.has_listed && (self.needs_sync || self.needs_hooks || self.is_under_way()) {
                self.reconcile()?;
            }
            if self.is_complete() {
                (retry_at, pause) = (None, FIRST_RETRY);
            } else if !self.is_under_way() {
                retry_at.get_or_insert(Instant::now() + pause);
            }
            let is_under_way = self.is_under_way();
            tokio::select! {
                // It is not ready until all the others have been asked.
                () = tokio::task::yield_now(), if is_under_way => {}
                turn = queue.next(is_under_way) => batch = turn,
                Ok(()) = self.network.changed() => self.needs_hooks = true,
                () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {
                    (retry_at, pause) = (None, LAST_RETRY.min(pause * 2));
                    self.needs_sync |= self.has_node_failures() || self.tenants.has_failures();
                    if !is_under_way {
                        self.tenants.retry(&mut self.engine);
                    }
                    self.needs_hooks = true;
                }
                _ = periodic.tick(), if !is_under_way => if self.has_listed && !self.has_node_failures() {
                    self.write_maps();
                },
                finding = self.inspector.next(), if self.has_listed => {
                    repair(&mut self, finding);
                    self.router.check();
                    self.needs_hooks = true;
                }
                devices = self.attacher.disturbed() => restore_hooks(&mut self, devices),
                errand = self.errands.next() => errand(&self.engine),
                () = self.enforcement.next() => enforcement::check_and_log(&mut self),
                // A request can be large, so it is moved out.
                mut call = control.next() => match mem::replace(&mut call.request, Request::Status) {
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
                if self.has_listed && events.first().is_some_and(|event| Level::of(event) == Level::Service) {
                    self.unobserved = events.into();
                } else {
                    events.into_iter().for_each(|event| self.observe(event));
                }
            }
            Update::Listed => self.has_listed = true,
            // The source has written it to the registry.
            Update::Problem { .. } => {}
        }
    }

    pub(super) fn observe(&mut self, mut event: Event) {
        let metrics = &self.shared.metrics.kube_proxy;
        self.options.narrow(&mut event);
        self.enforcement.note(&event, &self.engine);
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
        if let Event::Service(name, _) = &event {
            let (name, old) = (name.clone(), self.engine.served(name).cloned());
            self.engine.observe(event);
            self.router.note_service(old.as_ref(), self.engine.served(&name));
        } else {
            self.engine.observe(event);
        }
    }

    /// A refused Service has no routes either.
    fn route_turned_services(&mut self) {
        for name in self.engine.take_turned_services() {
            let (service, served) = (self.engine.service(&name), self.engine.served(&name));
            self.router.note_service(service.filter(|_| served.is_none()), served);
        }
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

    /// It is due again at once while a sync [is under way](Self::is_under_way).
    pub(super) fn reconcile(&mut self) -> Result<()> {
        if self.needs_hooks || self.needs_sync && self.shaping.is_waiting() {
            self.follow_network()?;
        }
        if self.veths.note_pods(&mut self.engine) {
            self.needs_sync = true;
            self.enforcement.soon();
        }
        if self.needs_sync || self.is_under_way() {
            self.write_maps();
        }
        if self.veths.release(&self.engine) || self.older_flows.is_waiting() && self.has_synced {
            self.follow_network()?;
            self.write_maps();
        }
        if self.unobserved.is_empty() {
            self.router.send();
        }
        if !self.shared.health.is_ready() && self.is_node_programmed() {
            self.router.flush();
            tracing::info!("ready: the first sync wrote {} entries", self.last_report.written.total());
            self.shared.health.set_ready();
        }
        Ok(())
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.progress.is_some()
    }

    /// Whether nothing is left to do or to retry.
    pub(super) fn is_complete(&self) -> bool {
        self.is_node_programmed() && !self.tenants.has_failures() && self.is_hooked(|_| true)
    }

    /// As [`Self::is_complete`], but for what single Services and pods lack.
    fn is_node_programmed(&self) -> bool {
        !self.is_under_way() && !self.has_node_failures() && self.is_hooked(|device| device.role != Role::Pod)
    }

    fn has_node_failures(&self) -> bool {
        self.last_report.failures.iter().any(is_the_nodes)
    }

    fn is_hooked(&self, counts: fn(&Device) -> bool) -> bool {
        self.routing_tables == self.topology.routing_tables
            && self
                .topology
                .devices
                .iter()
                .all(|(&index, it)| !counts(it) || self.attacher.get(index).is_some())
    }

    fn follow_network(&mut self) -> Result<()> {
        self.needs_hooks = false;
        self.enforcement.soon();
        let network = self.network.borrow_and_update();
        let past = self.veths.review(&network, &self.topology, &mut self.attacher);
        let mut topology =
            self.topology.next_after(&past, &network, &self.options.uplinks, &self.node_addresses);
        drop(network);
        self.needs_sync |= self.gate.prune(&topology, &past, &mut self.engine);
        self.veths.note_devices(&topology, &past, &mut self.engine);
        let mut deferred = self.veths.held(&topology, &self.attacher);
        if self.attacher.needs_qdisc() {
            deferred.extend(self.shaping.deferred([&self.topology, &topology], &past, &self.engine));
        }
        let written =
            self.attacher.programs().write_routing(&mut self.routing_tables, &topology.routing_tables);
        self.older_flows.before_hooks(&topology.pod_addresses, self.has_synced);
        if self.older_flows.is_waiting() {
            deferred.extend(topology.devices.keys());
        }
        let mut failures = self.attacher.reconcile(&topology.devices, &deferred)?;
        self.older_flows.after_hooks(&topology.pod_addresses)?;
        failures.extend(written.err().map(|error| format!("{error:#}")));
        failures.extend(topology.routing.problem());
        failures.extend(self.gate.problems());
        self.router.note_topology(&topology);
        topology.xdp_targets = self.attacher.xdp_targets(&topology.devices);
        for event in topology.events_since(&self.topology) {
            self.observe(event);
            self.needs_sync = true;
        }
        self.service_health.set_addresses(self.node_ports.listen_addresses());
        let problems =
            failures.into_iter().chain(topology.problems.clone()).chain(forwarding_problems(&topology));
        self.shared.problems.set("network", problems);
        self.topology = topology;
        Ok(())
    }

    /// Writes policy if there is news, and the next part of the Services. A sync with no news is the periodic one,
    /// which shows kube-proxy's alerts that the loop turns.
    fn write_maps(&mut self) {
        let (has_news, is_first_part) = (mem::take(&mut self.needs_sync), !self.is_under_way());
        let (mut progress, started) = (self.progress.take().unwrap_or_default(), Instant::now());
        progress.has_news |= has_news;
        self.shared.health.sync_started();
        if is_first_part && !has_news {
            self.engine.retry_oversized();
        }
        if is_first_part || has_news {
            progress.report.failures.retain(|failure| !is_the_nodes(failure));
            let store = &mut Noting(&mut self.store, self.inspector.written());
            progress.report.add(self.engine.sync_policy(store));
        }
        for _ in 0..PART_OBJECTS {
            let Some(event) = self.unobserved.pop_front() else { break };
            self.observe(event);
        }
        let mut is_last_part = false;
        if self.unobserved.is_empty() {
            // Gives a list's memory back.
            self.unobserved = VecDeque::new();
            let store = &mut Noting(&mut self.store, self.inspector.written());
            let report;
            (report, is_last_part) = self.engine.sync_services(store, PART_ENTRIES);
            progress.report.add(report);
            self.route_turned_services();
        }
        progress.spent += started.elapsed();
        if is_last_part { self.finish(progress) } else { self.progress = Some(progress) }
    }

    fn finish(&mut self, Progress { report, spent: duration, has_news }: Progress) {
        let (Shared { metrics, health, problems, .. }, is_periodic) = (&self.shared, !has_news);
        self.has_synced = true;
        if let Some(recorder) = &mut self.recorder {
            recorder.synced(&report, &self.topology, self.engine.tables());
        }
        self.tenants.synced(&report.failures, &self.engine, &self.shared);
        let triggers = mem::take(&mut self.triggers);
        let node_failures = Vec::from_iter(report.failures.iter().filter(|it| is_the_nodes(it)));
        if node_failures.is_empty() {
            health.sync_succeeded();
            self.rule_counters.follow(&self.engine, metrics, is_periodic);
            triggers.into_iter().for_each(|trigger| metrics.kube_proxy.programmed(trigger));
        }
        if is_periodic && report == SyncReport::default() {
            return metrics.idled(&self.engine, duration);
        }
        metrics.synced(&self.engine, &report, duration);
        problems.set("sync", node_failures.iter().map(|failure| format!("{failure}; retrying")));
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
