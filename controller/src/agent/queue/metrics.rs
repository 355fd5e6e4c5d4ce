//! The queue's metrics. They count objects.

use anyhow::Result;
use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntGauge, Opts, exponential_buckets};

use super::unit::Level;

#[derive(Clone)]
pub struct QueueMetrics([LevelMetrics; 2]);

#[derive(Clone)]
pub(super) struct LevelMetrics {
    pub waiting: Watermarked,
    pub executing: Watermarked,
    pub coalesced: IntCounter,
    pub wait: Histogram,
}

#[derive(Clone)]
pub(super) struct Watermarked {
    pub now: IntGauge,
    pub highest: IntGauge,
}

impl Watermarked {
    /// The first lists leave no mark: they would hide all that follows.
    pub fn add(&self, objects: i64, leaves_mark: bool) {
        self.now.add(objects);
        if leaves_mark {
            self.highest.set(self.highest.get().max(self.now.get()));
        }
    }

    pub fn clear(&self) {
        self.now.set(0);
    }
}

impl QueueMetrics {
    pub fn new() -> Result<Self> {
        Ok(Self([LevelMetrics::new(Level::Policy)?, LevelMetrics::new(Level::Service)?]))
    }

    pub(super) fn of(&self, level: Level) -> &LevelMetrics {
        &self.0[level as usize]
    }

    pub fn collectors(&self) -> Vec<Box<dyn Collector>> {
        let mut all: Vec<Box<dyn Collector>> = Vec::new();
        for LevelMetrics { waiting, executing, coalesced, wait } in self.0.clone() {
            for gauge in [waiting.now, waiting.highest, executing.now, executing.highest] {
                all.push(Box::new(gauge));
            }
            all.push(Box::new(coalesced));
            all.push(Box::new(wait));
        }
        all
    }
}

impl LevelMetrics {
    fn new(level: Level) -> Result<Self> {
        let options = |name: &str, help: &str| {
            Opts::new(format!("tidegate_queue_{name}"), help).const_label("level", level.name())
        };
        let watermarked = |name, help| {
            let highest = options(&format!("{name}_high_watermark"), "The most since the first sync.");
            anyhow::Ok(Watermarked {
                now: IntGauge::with_opts(options(name, help))?,
                highest: IntGauge::with_opts(highest)?,
            })
        };
        let wait =
            HistogramOpts::from(options("wait_seconds", "How long changed objects waited for a sync."));
        Ok(Self {
            waiting: watermarked("waiting", "Changed objects that wait for a sync.")?,
            executing: watermarked("executing", "Changed objects in the running sync.")?,
            coalesced: IntCounter::with_opts(options(
                "coalesced_total",
                "Changes that replaced a waiting one.",
            ))?,
            wait: Histogram::with_opts(wait.buckets(exponential_buckets(4e-6, 4.0, 12)?))?,
        })
    }
}
