//! The standard `process_` metrics, which kube-proxy's dashboards plot.

use anyhow::{Context, Result};
use prometheus::{Counter, Gauge, IntGauge, Registry};

use super::metrics::{registered, unix_time};

/// The unit of times in `/proc`, on every architecture that we run on.
const TICKS_PER_SECOND: f64 = 100.0;

pub struct ProcessMetrics {
    cpu: Counter,
    memory: IntGauge,
}

impl ProcessMetrics {
    pub fn new(registry: &Registry) -> Result<Self> {
        registered(registry, Gauge::new("process_start_time_seconds", "When the agent started."))?
            .set(unix_time());
        Ok(Self {
            cpu: registered(registry, Counter::new("process_cpu_seconds_total", "User and system time."))?,
            memory: registered(registry, IntGauge::new("process_resident_memory_bytes", "Resident memory."))?,
        })
    }

    pub fn refresh(&self) -> Result<()> {
        let read = |path| std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"));
        let seconds = cpu_seconds(&read("/proc/self/stat")?).context("/proc/self/stat has no times")?;
        self.cpu.inc_by((seconds - self.cpu.get()).max(0.0));
        self.memory
            .set(resident_bytes(&read("/proc/self/status")?).context("/proc/self/status has no VmRSS")?);
        Ok(())
    }
}

/// The program's name, in brackets, may hold anything. User and system time come 11 fields after it.
fn cpu_seconds(stat: &str) -> Option<f64> {
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    Some(times.map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<f64>>()? / TICKS_PER_SECOND)
}

fn resident_bytes(status: &str) -> Option<i64> {
    let kibibytes = status.split_once("\nVmRSS:")?.1.split_whitespace().next()?;
    Some(1024 * kibibytes.parse::<i64>().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_read_from_their_places() {
        assert_eq!(cpu_seconds("7 (a) b) S 1 7 7 0 -1 4194560 900 0 3 0 120 30 5 5 20 0"), Some(1.5));
        assert_eq!(resident_bytes("VmHWM:\t 9 kB\nVmRSS:\t    4 kB\n"), Some(4096));
    }
}
