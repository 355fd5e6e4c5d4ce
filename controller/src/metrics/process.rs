//! The standard `process_` metrics, which kube-proxy's dashboards plot.

use std::time::Duration;

use nix::time::ClockId;
use prometheus::core::{Collector, Desc};
use prometheus::process_collector::ProcessCollector;
use prometheus::proto::{Counter, MetricFamily};

/// The stock collector, but for its CPU time. That is in whole seconds, which a quiet agent takes many minutes to use.
pub struct ProcessMetrics(ProcessCollector);

impl Default for ProcessMetrics {
    fn default() -> Self {
        Self(ProcessCollector::for_self())
    }
}

impl Collector for ProcessMetrics {
    fn desc(&self) -> Vec<&Desc> {
        self.0.desc()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let mut families = self.0.collect();
        let cpu = families.iter_mut().find(|family| family.name() == "process_cpu_seconds_total");
        if let (Some(cpu), Ok(time)) = (cpu, ClockId::CLOCK_PROCESS_CPUTIME_ID.now()) {
            let mut counter = Counter::default();
            counter.set_value(Duration::from(time).as_secs_f64());
            cpu.mut_metric().iter_mut().for_each(|metric| metric.set_counter(counter.clone()));
        }
        families
    }
}

#[test]
fn cpu_time_keeps_its_fraction_of_a_second() {
    let metrics = ProcessMetrics::default();
    let cpu = || {
        let families = metrics.collect();
        let cpu = families.iter().find(|family| family.name() == "process_cpu_seconds_total").unwrap();
        cpu.get_metric()[0].get_counter().get_value()
    };
    let (first, second) = (cpu(), cpu());
    assert!(first < second && (first.fract() > 0.0 || second.fract() > 0.0), "{first}, {second}");
}
