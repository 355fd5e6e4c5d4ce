//! Policy's drops for each workload, in a bounded number of series.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use prometheus::{IntCounterVec, Opts, Registry};
use tidegate_api::history::Entry;
use tidegate_core::connection::Verdict;
use tidegate_core::model::Direction;

use super::registered;

/// How many workloads have series of their own, and how many of those one namespace may have.
const MOST_WORKLOADS: usize = 200;
const MOST_IN_NAMESPACE: usize = 25;
/// A workload loses its series after this long without a drop.
const LIFE: SignedDuration = SignedDuration::from_hours(1);
const LABELS: [&str; 3] = ["workload_namespace", "workload", "direction"];

pub struct WorkloadMetrics {
    dropped: IntCounterVec,
    would_drop: IntCounterVec,
    /// The last drop of each namespace and workload that has series.
    shown: Mutex<BTreeMap<[String; 2], Timestamp>>,
}

impl WorkloadMetrics {
    pub fn new(registry: &Registry) -> Result<Self> {
        let counters = |name, help| registered(registry, IntCounterVec::new(Opts::new(name, help), &LABELS));
        let metrics = Self {
            dropped: counters(
                "tidegate_workload_drops_total",
                "Packets that policy dropped at a workload's pods.",
            )?,
            would_drop: counters(
                "tidegate_workload_would_drop_total",
                "Connections at a workload's pods that passed only because of audit mode.",
            )?,
            shown: Mutex::default(),
        };
        for series in [&metrics.dropped, &metrics.would_drop] {
            Direction::ALL.iter().for_each(|it| series.with_label_values(&["", "", it.as_str()]).reset());
        }
        Ok(metrics)
    }

    /// Past a limit, the drops go under an empty workload, and then also under an empty namespace.
    pub fn count(&self, Entry { path, usage }: &Entry, now: Timestamp) {
        let series = match path.verdict {
            Verdict::Allow => return,
            Verdict::Deny => &self.dropped,
            Verdict::WouldDrop => &self.would_drop,
        };
        let own = if path.direction == Direction::Egress { &path.client } else { &path.server };
        let mut labels = own.workload().map(|it| [it.namespace.clone(), it.name.clone()]).unwrap_or_default();
        let mut shown = self.shown.lock().unwrap_or_else(PoisonError::into_inner);
        if !shown.contains_key(&labels) {
            let neighbours = shown.keys().filter(|[namespace, _]| *namespace == labels[0]).count();
            if neighbours >= MOST_IN_NAMESPACE || shown.len() >= MOST_WORKLOADS {
                labels[1].clear();
            }
            if !shown.contains_key(&labels) && shown.len() >= MOST_WORKLOADS {
                labels[0].clear();
            }
        }
        series
            .with_label_values(&[labels[0].as_str(), &labels[1], path.direction.as_str()])
            .inc_by(usage.count);
        if !labels[0].is_empty() {
            shown.insert(labels, now);
        }
    }

    pub fn expire(&self, now: Timestamp) {
        let mut shown = self.shown.lock().unwrap_or_else(PoisonError::into_inner);
        for ([namespace, name], _) in shown.extract_if(.., |_, last| now.duration_since(*last) > LIFE) {
            for (series, direction) in
                [&self.dropped, &self.would_drop].into_iter().flat_map(|it| Direction::ALL.map(|d| (it, d)))
            {
                // It fails for a series that never had a drop.
                let _ = series.remove_label_values(&[namespace.as_str(), &name, direction.as_str()]);
            }
        }
    }
}
