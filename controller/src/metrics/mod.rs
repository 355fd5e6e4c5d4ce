//! `/metrics`. Every series of our own exists from the start.

mod drift;
mod fill;
mod kube_proxy;
mod process;
mod queue;
mod routes;
mod rules;
mod services;
mod tenants;
mod workloads;

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    TextEncoder, exponential_buckets,
};
use tidegate_common::table::Eviction;
use tidegate_common::{DropReason, Event, dns, dsr};
use tidegate_core::Problems;
use tidegate_core::model::Name;
use tidegate_core::{Engine, MapId, SyncReport, Tables};
use tidegate_datapath::bpf::Counters;

use self::drift::DriftMetrics;
use self::fill::FillMetrics;
use self::kube_proxy::KubeProxyMetrics;
use self::process::ProcessMetrics;
pub use self::queue::QueueMetrics;
pub use self::routes::routes;
use self::rules::RuleMetrics;
use self::services::ServiceMetrics;
use self::tenants::TenantMetrics;
pub use self::workloads::WorkloadMetrics;

pub struct Metrics {
    pub kube_proxy: KubeProxyMetrics,
    pub drift: DriftMetrics,
    pub rules: RuleMetrics,
    pub fill: FillMetrics,
    pub tenants: TenantMetrics,
    pub queue: QueueMetrics,
    pub workloads: WorkloadMetrics,
    /// Held while gauges change and while they are read, so that a scrape never shows half a sync.
    registry: Mutex<Registry>,
    services: ServiceMetrics,
    kernel: Counters,
    problems: Problems,
    maps: [MapSeries; MapId::ALL.len()],
    syncs: IntCounter,
    failed_syncs: IntCounter,
    commits: IntCounter,
    sync_duration: Histogram,
    last_sync_time: Gauge,
    problem_count: IntGauge,
    packets: IntCounterVec,
    drops: IntCounterVec,
    would_drop: IntCounterVec,
    verdicts_lost: IntCounter,
    flows_opened: IntCounter,
    flows_evicted: IntCounterVec,
    flow_table_full: IntCounter,
    flow_quota_reached: IntCounter,
    dns_answers: IntCounterVec,
    dns_evictions: IntCounter,
    dsr_packets: IntCounterVec,
}

/// One map's series. Looking them up by label in every sync would take as long as its writes.
struct MapSeries {
    entries: IntGauge,
    last_written: IntGauge,
    last_deleted: IntGauge,
    writes: IntCounter,
    deletes: IntCounter,
}

fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn registered<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<M>,
) -> Result<M> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

impl Metrics {
    pub fn new(kernel: Counters, problems: Problems) -> Result<Self> {
        let registry = Registry::new();
        registry.register(Box::new(ProcessMetrics::default()))?;
        let gauge = |name, help| registered(&registry, IntGauge::new(name, help));
        let counter = |name, help| registered(&registry, IntCounter::new(name, help));
        let gauges =
            |name, help, labels| registered(&registry, IntGaugeVec::new(Opts::new(name, help), labels));
        let counters =
            |name, help, labels| registered(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let sync_duration =
            HistogramOpts::new("tidegate_sync_duration_seconds", "Time to plan and write one sync.")
                .buckets(exponential_buckets(4e-6, 4.0, 12)?);
        let entries = gauges("tidegate_map_entries", "Entries that the controller owns now.", &["map"])?;
        let last_written = gauges(
            "tidegate_last_sync_written_entries",
            "Entries that the last sync created or changed.",
            &["map"],
        )?;
        let last_deleted =
            gauges("tidegate_last_sync_deleted_entries", "Entries that the last sync removed.", &["map"])?;
        let operations = counters(
            "tidegate_map_operations_total",
            "Map writes and deletions since the start.",
            &["map", "op"],
        )?;

        let metrics = Self {
            kube_proxy: KubeProxyMetrics::new(&registry)?,
            tenants: TenantMetrics::new(&registry)?,
            drift: DriftMetrics::new(&registry)?,
            rules: RuleMetrics::new(&registry)?,
            fill: FillMetrics::new(&registry)?,
            services: ServiceMetrics::new(&registry)?,
            workloads: WorkloadMetrics::new(&registry)?,
            queue: QueueMetrics::new(&registry)?,
            kernel,
            problems,
            maps: MapId::ALL.map(|map| MapSeries {
                entries: entries.with_label_values(&[map.name()]),
                last_written: last_written.with_label_values(&[map.name()]),
                last_deleted: last_deleted.with_label_values(&[map.name()]),
                writes: operations.with_label_values(&[map.name(), "write"]),
                deletes: operations.with_label_values(&[map.name(), "delete"]),
            }),
            syncs: counter("tidegate_syncs_total", "Syncs since the start.")?,
            failed_syncs: counter("tidegate_sync_failures_total", "Syncs in which a write failed.")?,
            commits: counter("tidegate_policy_commits_total", "Writes to the policy epoch.")?,
            sync_duration: registered(&registry, Histogram::with_opts(sync_duration))?,
            last_sync_time: registered(
                &registry,
                Gauge::new("tidegate_last_sync_timestamp_seconds", "When the last sync ended."),
            )?,
            problem_count: gauge("tidegate_problems", "Problems that `tidegate status` lists.")?,
            packets: counters(
                "tidegate_packets_total",
                "Translated or host-routed packets, by who sent them on.",
                &["path"],
            )?,
            drops: counters("tidegate_drops_total", "Dropped packets.", &["reason"])?,
            would_drop: counters(
                "tidegate_would_drop_total",
                "Packets that passed only because of audit mode.",
                &["reason"],
            )?,
            verdicts_lost: counter(
                "tidegate_verdicts_lost_total",
                "Verdicts that the kernel kept from a listener.",
            )?,
            flows_opened: counter("tidegate_flows_opened_total", "Flows entered in the flow table.")?,
            flows_evicted: counters(
                "tidegate_flows_evicted_total",
                "Flows that gave way to a new one before their time.",
                &["kind"],
            )?,
            flow_table_full: counter(
                "tidegate_flow_table_full_total",
                "New flows that found no record to take.",
            )?,
            flow_quota_reached: counter(
                "tidegate_flow_quota_reached_total",
                "Packets of a lasting flow that found its owner's share of the flow table used up.",
            )?,
            dns_answers: counters(
                "tidegate_dns_answers_total",
                "DNS answers to pods that a domainNames rule selects.",
                &["outcome"],
            )?,
            dns_evictions: counter(
                "tidegate_dns_evictions_total",
                "Names and addresses that a pod lost to its quota while a rule needed them.",
            )?,
            dsr_packets: counters(
                "tidegate_dsr_packets_total",
                "Packets of direct server return, by what was done.",
                &["event"],
            )?,
            registry: Mutex::new(registry),
        };
        metrics.show(&Tables::default(), &SyncReport::default());
        Ok(metrics)
    }

    /// For a part of the agent that keeps metrics of its own.
    pub fn register(&self, collector: Box<dyn Collector>) -> Result<()> {
        Ok(self.registry.lock().unwrap_or_else(PoisonError::into_inner).register(collector)?)
    }

    /// Shows what an earlier agent left in the maps.
    pub fn adopted(&self, tables: &Tables) {
        let _whole = self.registry.lock();
        self.show(tables, &SyncReport::default());
    }

    pub fn show_services(&self, connections: BTreeMap<Name, i64>, total: i64) {
        let _whole = self.registry.lock();
        self.services.show(connections, total);
    }

    /// A periodic sync that found nothing to do. The figures of the last real one stay.
    pub fn idled(&self, engine: &Engine, duration: Duration) {
        let _whole = self.registry.lock();
        self.kube_proxy.synced(engine, &SyncReport::default(), duration);
    }

    pub fn synced(&self, engine: &Engine, report: &SyncReport, duration: Duration) {
        let _whole = self.registry.lock();
        self.show(engine.tables(), report);
        self.kube_proxy.synced(engine, report, duration);
        self.syncs.inc();
        self.failed_syncs.inc_by(u64::from(!report.failures.is_empty()));
        self.commits.inc_by(u64::from(report.committed));
        self.sync_duration.observe(duration.as_secs_f64());
        self.last_sync_time.set(unix_time());
    }

    fn show(&self, tables: &Tables, report: &SyncReport) {
        for (map, series) in MapId::ALL.into_iter().zip(&self.maps) {
            series.entries.set(tables.len(map) as i64);
            series.last_written.set(report.written[map] as i64);
            series.last_deleted.set(report.deleted[map] as i64);
            series.writes.inc_by(report.puts[map] as u64);
            series.deletes.inc_by(report.deleted[map] as u64);
        }
        self.kube_proxy.show(tables, report);
    }

    pub fn render(&self) -> Result<String> {
        let registry = self.registry.lock().unwrap_or_else(PoisonError::into_inner);
        let raise = |counter: &IntCounter, total: u64| counter.inc_by(total.saturating_sub(counter.get()));
        for (path, event) in
            [("xdp", Event::ForwardedXdp), ("tc", Event::ForwardedTc), ("stack", Event::Translated)]
        {
            raise(&self.packets.with_label_values(&[path]), self.kernel.events(event)?);
        }
        raise(&self.packets.with_label_values(&["host_routing"]), self.kernel.host_routed_packets()?);
        for &reason in DropReason::ALL {
            raise(&self.drops.with_label_values(&[reason.label()]), self.kernel.drops(reason)?);
        }
        for event in Event::WOULD_DROP {
            raise(&self.would_drop.with_label_values(&[event.label()]), self.kernel.events(event)?);
        }
        raise(&self.verdicts_lost, self.kernel.events(Event::VerdictLost)?);
        self.rules.refresh(self.kernel.rules()?);
        raise(&self.flows_opened, self.kernel.events(Event::FlowOpened)?);
        for (label, kind) in [("live", Eviction::Live), ("spent", Eviction::Spent)] {
            raise(&self.flows_evicted.with_label_values(&[label]), self.kernel.evictions(kind)?);
        }
        raise(&self.flow_table_full, self.kernel.events(Event::FlowTableFull)?);
        raise(&self.flow_quota_reached, self.kernel.events(Event::FlowQuotaReached)?);
        for outcome in dns::Answer::ALL {
            raise(&self.dns_answers.with_label_values(&[outcome.label()]), self.kernel.dns_answers(outcome)?);
        }
        for event in dsr::Event::ALL {
            raise(&self.dsr_packets.with_label_values(&[event.label()]), self.kernel.dsr_packets(event)?);
        }
        raise(&self.dns_evictions, self.kernel.dns_evictions()?);
        self.problem_count.set(self.problems.count() as i64);
        Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
    }
}
