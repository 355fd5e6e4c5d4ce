//! The state of the connection to the API server, for `status` and the metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;
use prometheus::{Gauge, IntCounter, IntCounterVec, IntGaugeVec, Opts};

use super::failure::Failure;
use super::flow_control::{Class, Classes};
use crate::Kind;

/// A watch counts as working after this long: a server accepts it before it reports that it cannot resume.
const PROBATION: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Contact {
    kinds: Arc<Mutex<BTreeMap<Kind, Freshness>>>,
    pub(super) classes: Arc<Classes>,
    staleness: Gauge,
    failures: IntCounterVec,
    failovers: IntCounter,
    class_info: IntGaugeVec,
}

struct Freshness {
    /// When the agent last knew that it had missed nothing, or else when it began to ask.
    confirmed: Instant,
    /// No request has failed since.
    is_current: bool,
    watching_since: Option<Instant>,
}

impl Freshness {
    fn proven_watch(&self) -> Option<Instant> {
        self.watching_since.filter(|since| since.elapsed() >= PROBATION)
    }

    fn staleness(&self) -> Option<Duration> {
        (!self.is_current && self.proven_watch().is_none()).then(|| self.confirmed.elapsed())
    }
}

impl Contact {
    pub(super) fn new() -> prometheus::Result<Self> {
        let failures = Opts::new("tidegate_api_failures_total", "Lists and watches that failed.");
        let failures = IntCounterVec::new(failures, &["reason"])?;
        Failure::REASONS.iter().for_each(|reason| failures.with_label_values(&[reason]).reset());
        Ok(Self {
            kinds: Arc::default(),
            classes: Arc::default(),
            staleness: Gauge::new(
                "tidegate_api_staleness_seconds",
                "How far behind the API server the agent may be; 0 while every watch works.",
            )?,
            failures,
            failovers: IntCounter::new("tidegate_api_failovers_total", "Moves to another server address.")?,
            class_info: IntGaugeVec::new(
                Opts::new(
                    "tidegate_api_flow_control_info",
                    "How the API server classes the agent's requests.",
                ),
                &["flow_schema", "priority_level"],
            )?,
        })
    }

    /// The staleness of the resource that is furthest behind.
    pub fn staleness(&self) -> Duration {
        self.kinds().values().filter_map(Freshness::staleness).max().unwrap_or_default()
    }

    pub fn stale_resources(&self) -> BTreeSet<String> {
        let kinds = self.kinds();
        let stale = kinds.iter().filter(|(_, freshness)| freshness.staleness().is_some());
        stale.map(|(kind, _)| kind.resource().into()).collect()
    }

    pub fn classes(&self) -> BTreeSet<Class> {
        self.classes.named()
    }

    /// The kind is stale until it is confirmed.
    pub(super) fn follow(&self, kind: Kind) {
        self.kinds()
            .insert(kind, Freshness { confirmed: Instant::now(), is_current: false, watching_since: None });
    }

    pub(super) fn forget(&self, kind: Kind) {
        self.kinds().remove(&kind);
        self.classes.forget(kind);
    }

    pub(super) fn confirm(&self, kind: Kind) {
        self.kinds().entry(kind).and_modify(|it| (it.confirmed, it.is_current) = (Instant::now(), true));
    }

    pub(super) fn watching(&self, kind: Kind) {
        self.kinds().entry(kind).and_modify(|it| it.watching_since = Some(Instant::now()));
    }

    pub(super) fn failed(&self, kind: Kind, failure: &Failure) {
        self.failures.with_label_values(&[failure.reason()]).inc();
        self.set_stale(kind);
    }

    pub(super) fn set_stale(&self, kind: Kind) {
        self.kinds().entry(kind).and_modify(|it| {
            it.confirmed = it.confirmed.max(it.proven_watch().unwrap_or(it.confirmed));
            (it.is_current, it.watching_since) = (false, None);
        });
    }

    pub(super) fn count_failover(&self) {
        self.failovers.inc();
    }

    fn kinds(&self) -> MutexGuard<'_, BTreeMap<Kind, Freshness>> {
        self.kinds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn metrics(&self) -> [&dyn Collector; 4] {
        [&self.staleness, &self.failures, &self.failovers, &self.class_info]
    }
}

impl Collector for Contact {
    fn desc(&self) -> Vec<&Desc> {
        self.metrics().into_iter().flat_map(Collector::desc).collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        self.staleness.set(self.staleness().as_secs_f64());
        self.class_info.reset();
        for Class { flow_schema, priority_level } in self.classes() {
            self.class_info.with_label_values(&[flow_schema, priority_level]).set(1);
        }
        self.metrics().into_iter().flat_map(Collector::collect).collect()
    }
}
