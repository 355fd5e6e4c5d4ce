//! The `kubeproxy_` metrics. One sync serves both families, so it counts once under each.

use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use axum::http::StatusCode;
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge,
    IntGaugeVec, Opts, Registry, exponential_buckets,
};
use tidegate_common::Family;
use tidegate_core::model::Trigger;
use tidegate_core::{Engine, MapId, SyncReport, Table, Tables, Traffic};

use super::{registered, unix_time};

pub struct KubeProxyMetrics {
    pub service_changes: Changes,
    pub endpoint_changes: Changes,
    pub healthz: IntCounterVec,
    pub livez: IntCounterVec,
    programming_duration: HistogramVec,
    last_synced: GaugeVec,
    no_local_endpoints: IntGaugeVec,
    /// In the order of [`Family::ALL`].
    families: [FamilySeries; 2],
}

/// Each sync writes these, and finding a series by its labels costs more than writing it.
struct FamilySeries {
    /// In the order of [`Table::ALL`].
    entries: [IntGauge; 2],
    last_written: [IntGauge; 2],
    duration: Histogram,
    full_duration: Histogram,
    partial_duration: Histogram,
    /// It starts with the first sync: at 0 it would fire every alert on its age.
    last_synced: OnceLock<Gauge>,
    last_queued: Gauge,
    /// In the order of [`TRAFFIC`].
    no_local_endpoints: OnceLock<[IntGauge; 2]>,
    failures: IntCounter,
}

const TRAFFIC: [(Traffic, &str); 2] = [(Traffic::Internal, "internal"), (Traffic::External, "external")];

pub struct Changes {
    total: IntCounter,
    pending: IntGauge,
}

impl Changes {
    fn new(registry: &Registry, subject: &str, kind: &str) -> Result<Self> {
        let name = |suffix| format!("kubeproxy_sync_proxy_rules_{subject}_changes_{suffix}");
        let total = IntCounter::new(name("total"), format!("{kind} changes since the start."));
        let pending = IntGauge::new(name("pending"), format!("{kind} changes since the last complete sync."));
        Ok(Self { total: registered(registry, total)?, pending: registered(registry, pending)? })
    }

    pub fn count(&self) {
        self.total.inc();
        self.pending.inc();
    }
}

fn label(family: Family) -> &'static str {
    match family {
        Family::V4 => "IPv4",
        Family::V6 => "IPv6",
    }
}

fn programming_buckets() -> Vec<f64> {
    let seconds = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30));
    [0.25, 0.5].into_iter().chain(seconds.map(f64::from)).collect()
}

impl KubeProxyMetrics {
    pub(super) fn new(registry: &Registry) -> Result<Self> {
        const FAMILY: &[&str] = &["ip_family"];
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("kubeproxy");
        let gauges = |name, help, labels| registered(registry, IntGaugeVec::new(opts(name, help), labels));
        let counters =
            |name, help, labels| registered(registry, IntCounterVec::new(opts(name, help), labels));
        let times = |name, help| registered(registry, GaugeVec::new(opts(name, help), FAMILY));
        let histograms = |name, help, buckets| {
            registered(
                registry,
                HistogramVec::new(HistogramOpts::from(opts(name, help)).buckets(buckets), FAMILY),
            )
        };
        let durations = |name, help| histograms(name, help, exponential_buckets(0.001, 2.0, 15)?);

        let by_table = &["table", "ip_family"][..];
        let entries =
            gauges("sync_proxy_rules_iptables_total", "Entries that the controller owns now.", by_table)?;
        let last_written = gauges(
            "sync_proxy_rules_iptables_last",
            "Entries that the last sync created or changed.",
            by_table,
        )?;
        let duration = durations("sync_proxy_rules_duration_seconds", "Time to plan and write one sync.")?;
        let full = durations("sync_full_proxy_rules_duration_seconds", "Time of the first sync.")?;
        let partial = durations("sync_partial_proxy_rules_duration_seconds", "Time of later syncs.")?;
        let last_queued =
            times("sync_proxy_rules_last_queued_timestamp_seconds", "When a change last came.")?;
        let failures = counters(
            "sync_proxy_rules_iptables_restore_failures_total",
            "Syncs in which a write failed.",
            FAMILY,
        )?;
        let series = |family| FamilySeries {
            entries: Table::ALL.map(|table| entries.with_label_values(&[table.name(), family])),
            last_written: Table::ALL.map(|table| last_written.with_label_values(&[table.name(), family])),
            duration: duration.with_label_values(&[family]),
            full_duration: full.with_label_values(&[family]),
            partial_duration: partial.with_label_values(&[family]),
            last_synced: OnceLock::new(),
            last_queued: last_queued.with_label_values(&[family]),
            no_local_endpoints: OnceLock::new(),
            failures: failures.with_label_values(&[family]),
        };

        let metrics = Self {
            service_changes: Changes::new(registry, "service", "Service")?,
            endpoint_changes: Changes::new(registry, "endpoint", "EndpointSlice")?,
            healthz: counters("proxy_healthz_total", "Answers of /healthz.", &["code"])?,
            livez: counters("proxy_livez_total", "Answers of /livez.", &["code"])?,
            programming_duration: histograms(
                "network_programming_duration_seconds",
                "Time from a change to a pod or Service until its slice is in the maps.",
                programming_buckets(),
            )?,
            last_synced: times("sync_proxy_rules_last_timestamp_seconds", "When a sync last succeeded.")?,
            no_local_endpoints: gauges(
                "sync_proxy_rules_no_local_endpoints_total",
                "Service ports with a Local traffic policy whose endpoints are all on other nodes.",
                &["traffic_policy", "ip_family"],
            )?,
            families: Family::ALL.map(label).map(series),
        };
        metrics.start_series();
        Ok(metrics)
    }

    fn start_series(&self) {
        for family in Family::ALL {
            self.programming_duration.with_label_values(&[label(family)]);
        }
        for code in [StatusCode::OK, StatusCode::SERVICE_UNAVAILABLE] {
            self.healthz.with_label_values(&[code.as_str()]);
            self.livez.with_label_values(&[code.as_str()]);
        }
        self.queued();
    }

    pub fn queued(&self) {
        let now = unix_time();
        self.families.iter().for_each(|series| series.last_queued.set(now));
    }

    pub fn programmed(&self, trigger: Trigger) {
        let delay = SystemTime::now().duration_since(trigger.time).unwrap_or_default();
        self.programming_duration.with_label_values(&[label(trigger.family)]).observe(delay.as_secs_f64());
    }

    /// For every sync, the periodic ones too.
    pub(super) fn synced(&self, engine: &Engine, report: &SyncReport, duration: Duration) {
        let succeeded = report.failures.is_empty();
        for (family, series) in Family::ALL.into_iter().zip(&self.families) {
            let is_first = series.duration.get_sample_count() == 0;
            let by_kind = if is_first { &series.full_duration } else { &series.partial_duration };
            by_kind.observe(duration.as_secs_f64());
            series.duration.observe(duration.as_secs_f64());
            if succeeded {
                let start = || self.last_synced.with_label_values(&[label(family)]);
                series.last_synced.get_or_init(start).set(unix_time());
            } else {
                series.failures.inc();
            }
            let start = |(_, policy)| self.no_local_endpoints.with_label_values(&[policy, label(family)]);
            let gauges = series.no_local_endpoints.get_or_init(|| TRAFFIC.map(start));
            for ((traffic, _), gauge) in TRAFFIC.into_iter().zip(gauges) {
                gauge.set(engine.ports_without_local_endpoints(traffic, family) as i64);
            }
        }
        if succeeded {
            self.service_changes.pending.set(0);
            self.endpoint_changes.pending.set(0);
        }
    }

    pub(super) fn show(&self, tables: &Tables, report: &SyncReport) {
        for (place, table) in Table::ALL.into_iter().enumerate() {
            let sum = |count: &dyn Fn(MapId) -> usize| {
                MapId::ALL.into_iter().filter(|map| map.table() == Some(table)).map(count).sum::<usize>()
                    as i64
            };
            let written_ipv6 = sum(&|map| report.written_ipv6[map]);
            let written_ipv4 = sum(&|map| report.written[map]) - written_ipv6;
            for (family, series) in Family::ALL.into_iter().zip(&self.families) {
                series.entries[place].set(sum(&|map| tables.len_by_family(map, family)));
                series.last_written[place].set(if family == Family::V6 {
                    written_ipv6
                } else {
                    written_ipv4
                });
            }
        }
    }
}
