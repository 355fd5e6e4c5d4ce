//! The `kubeproxy_` metrics. One sync serves both families, so it counts once under each.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use axum::http::StatusCode;
use prometheus::{
    GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    exponential_buckets,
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
    entries: IntGaugeVec,
    last_written: IntGaugeVec,
    duration: HistogramVec,
    full_duration: HistogramVec,
    partial_duration: HistogramVec,
    programming_duration: HistogramVec,
    last_synced: GaugeVec,
    last_queued: GaugeVec,
    no_local_endpoints: IntGaugeVec,
    failures: IntCounterVec,
}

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

        let metrics = Self {
            service_changes: Changes::new(registry, "service", "Service")?,
            endpoint_changes: Changes::new(registry, "endpoint", "EndpointSlice")?,
            healthz: counters("proxy_healthz_total", "Answers of /healthz.", &["code"])?,
            livez: counters("proxy_livez_total", "Answers of /livez.", &["code"])?,
            entries: gauges(
                "sync_proxy_rules_iptables_total",
                "Entries that the controller owns now.",
                &["table", "ip_family"],
            )?,
            last_written: gauges(
                "sync_proxy_rules_iptables_last",
                "Entries that the last sync created or changed.",
                &["table", "ip_family"],
            )?,
            duration: durations("sync_proxy_rules_duration_seconds", "Time to plan and write one sync.")?,
            full_duration: durations("sync_full_proxy_rules_duration_seconds", "Time of the first sync.")?,
            partial_duration: durations("sync_partial_proxy_rules_duration_seconds", "Time of later syncs.")?,
            programming_duration: histograms(
                "network_programming_duration_seconds",
                "Time from a change to a pod or Service until its slice is in the maps.",
                programming_buckets(),
            )?,
            last_synced: times("sync_proxy_rules_last_timestamp_seconds", "When a sync last succeeded.")?,
            last_queued: times("sync_proxy_rules_last_queued_timestamp_seconds", "When a change last came.")?,
            no_local_endpoints: gauges(
                "sync_proxy_rules_no_local_endpoints_total",
                "Service ports with a Local traffic policy whose endpoints are all on other nodes.",
                &["traffic_policy", "ip_family"],
            )?,
            failures: counters(
                "sync_proxy_rules_iptables_restore_failures_total",
                "Syncs in which a write failed.",
                FAMILY,
            )?,
        };
        metrics.start_series();
        Ok(metrics)
    }

    /// The time of the last sync is left out: at 0 it would fire every alert on its age.
    fn start_series(&self) {
        for family in Family::ALL.map(label) {
            for histogram in
                [&self.duration, &self.full_duration, &self.partial_duration, &self.programming_duration]
            {
                histogram.with_label_values(&[family]);
            }
            self.failures.with_label_values(&[family]);
        }
        for code in [StatusCode::OK, StatusCode::SERVICE_UNAVAILABLE] {
            self.healthz.with_label_values(&[code.as_str()]);
            self.livez.with_label_values(&[code.as_str()]);
        }
        self.queued();
    }

    pub fn queued(&self) {
        for family in Family::ALL {
            self.last_queued.with_label_values(&[label(family)]).set(unix_time());
        }
    }

    pub fn programmed(&self, trigger: Trigger) {
        let delay = SystemTime::now().duration_since(trigger.time).unwrap_or_default();
        self.programming_duration.with_label_values(&[label(trigger.family)]).observe(delay.as_secs_f64());
    }

    /// For every sync, the periodic ones too.
    pub(super) fn synced(&self, engine: &Engine, report: &SyncReport, duration: Duration) {
        let succeeded = report.failures.is_empty();
        for family in Family::ALL {
            let labels = [label(family)];
            let all = self.duration.with_label_values(&labels);
            let by_kind =
                if all.get_sample_count() == 0 { &self.full_duration } else { &self.partial_duration };
            by_kind.with_label_values(&labels).observe(duration.as_secs_f64());
            all.observe(duration.as_secs_f64());
            if succeeded {
                self.last_synced.with_label_values(&labels).set(unix_time());
            } else {
                self.failures.with_label_values(&labels).inc();
            }
            for (traffic, policy) in [(Traffic::Internal, "internal"), (Traffic::External, "external")] {
                let ports = engine.ports_without_local_endpoints(traffic, family);
                self.no_local_endpoints.with_label_values(&[policy, label(family)]).set(ports as i64);
            }
        }
        if succeeded {
            self.service_changes.pending.set(0);
            self.endpoint_changes.pending.set(0);
        }
    }

    pub(super) fn show(&self, tables: &Tables, report: &SyncReport) {
        for table in Table::ALL {
            let sum = |count: &dyn Fn(MapId) -> usize| {
                MapId::ALL.into_iter().filter(|map| map.table() == Some(table)).map(count).sum::<usize>()
                    as i64
            };
            let written_ipv6 = sum(&|map| report.written_ipv6[map]);
            let written_ipv4 = sum(&|map| report.written[map]) - written_ipv6;
            for (family, written) in [(Family::V4, written_ipv4), (Family::V6, written_ipv6)] {
                let labels = [table.name(), label(family)];
                self.entries.with_label_values(&labels).set(sum(&|map| tables.len_by_family(map, family)));
                self.last_written.with_label_values(&labels).set(written);
            }
        }
    }
}
