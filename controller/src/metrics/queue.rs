//! The queue's metrics. They count objects.

use anyhow::Result;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntGauge, Opts, Registry, exponential_buckets};
use tidegate_core::queue::{Level, Queue, Turn};

use super::registered;

#[derive(Clone)]
pub struct QueueMetrics([LevelMetrics; 2]);

#[derive(Clone)]
struct LevelMetrics {
    waiting: IntGauge,
    most_waiting: IntGauge,
    executing: IntGauge,
    most_executing: IntGauge,
    coalesced: IntCounter,
    wait: Histogram,
}

impl QueueMetrics {
    pub fn new(registry: &Registry) -> Result<Self> {
        Ok(Self([LevelMetrics::new(registry, Level::Policy)?, LevelMetrics::new(registry, Level::Service)?]))
    }

    pub fn show(&self, queue: &Queue) {
        for (series, load) in self.0.iter().zip(Level::ALL.map(|level| queue.load(level))) {
            series.waiting.set(load.waiting as i64);
            series.most_waiting.set(load.most_waiting as i64);
            series.executing.set(load.executing as i64);
            series.most_executing.set(load.most_executing as i64);
            series.coalesced.inc_by(load.coalesced as u64 - series.coalesced.get());
        }
    }

    pub fn started(&self, turn: &Turn) {
        for &(level, objects, since) in &turn.waits {
            let waited = since.elapsed().as_secs_f64();
            (0..objects).for_each(|_| self.0[level as usize].wait.observe(waited));
        }
    }
}

impl LevelMetrics {
    fn new(registry: &Registry, level: Level) -> Result<Self> {
        let options = |name: &str, help: &str| {
            Opts::new(format!("tidegate_queue_{name}"), help).const_label("level", level.name())
        };
        let gauge = |name, help| registered(registry, IntGauge::with_opts(options(name, help)));
        let most = "The most since the first sync.";
        let coalesced = options("coalesced_total", "Changes that replaced a waiting one.");
        let wait =
            HistogramOpts::from(options("wait_seconds", "How long changed objects waited for a sync."));
        Ok(Self {
            waiting: gauge("waiting", "Changed objects that wait for a sync.")?,
            most_waiting: gauge("waiting_high_watermark", most)?,
            executing: gauge("executing", "Changed objects in the running sync.")?,
            most_executing: gauge("executing_high_watermark", most)?,
            coalesced: registered(registry, IntCounter::with_opts(coalesced))?,
            wait: registered(
                registry,
                Histogram::with_opts(wait.buckets(exponential_buckets(4e-6, 4.0, 12)?)),
            )?,
        })
    }
}
