//! What the dataplanes count themselves.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};
use tidegate_lab::{Agent, Host};

pub const OPENED: &str = "tidegate_flows_opened_total";
pub const QUOTA_REACHED: &str = "tidegate_flow_quota_reached_total";
pub const POD_ENTRIES: &str = "tidegate_pod_flow_entries_max";

/// The highest value that each series of one node has had.
#[derive(Debug, Default)]
pub struct Counters(pub BTreeMap<String, u64>);

impl Counters {
    pub fn read_agent(&mut self, agent: &Agent) -> Result<()> {
        let metrics = agent.metrics()?;
        for name in
            [OPENED, QUOTA_REACHED, POD_ENTRIES, "tidegate_flow_table_full_total", "tidegate_drops_total"]
        {
            self.raise(name.into(), metrics.sum(name)?);
        }
        for (name, label) in [("tidegate_drops_total", "reason"), ("tidegate_flows_evicted_total", "kind")] {
            // An earlier release does not count evictions.
            for (value, count) in metrics.by(label, name).unwrap_or_default() {
                self.raise(format!("{name}{{{label}=\"{value}\"}}"), count);
            }
        }
        Ok(())
    }

    /// A full table there would make kube-proxy look worse than it is. Not every kernel has the file.
    pub fn read_netfilter(&mut self, node: &Host) -> Result<()> {
        let Ok(text) = node.netns.run(|| fs::read_to_string("/proc/thread-self/net/stat/nf_conntrack"))
        else {
            return Ok(());
        };
        let mut lines = text.lines().map(str::split_whitespace);
        let names = lines.next().context("netfilter's statistics are empty")?;
        let mut sums = BTreeMap::new();
        for (name, value) in lines.flat_map(|cpu| names.clone().zip(cpu)) {
            let (sum, value) = (sums.entry(name).or_default(), u64::from_str_radix(value, 16)?);
            // Each CPU's line repeats the size of the whole table.
            *sum = if name == "entries" { value } else { *sum + value };
        }
        for name in ["entries", "insert_failed", "drop", "early_drop"] {
            self.raise(format!("nf_conntrack {name}"), sums.get(name).copied().unwrap_or_default());
        }
        Ok(())
    }

    fn raise(&mut self, name: String, value: u64) {
        let highest = self.0.entry(name).or_default();
        *highest = value.max(*highest);
    }
}
