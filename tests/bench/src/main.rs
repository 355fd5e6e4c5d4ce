//! Measures the figures in docs/performance.md. A missed target is a result, not a failure.

mod agent;
mod cluster;
mod objects;
mod report;
mod spread;
mod xdp;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::report::Report;

/// Measure Tidegate with many Services of 10 endpoints each
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// How many Services
    #[arg(long, value_name = "N", default_value_t = 5000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(objects::MOST_SERVICES)))]
    services: u32,
    /// Run only these parts
    #[arg(long, value_name = "PART", value_delimiter = ',')]
    only: Vec<Part>,
    /// Also write the figures to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Time a packet in XDP
    Xdp,
    /// First sync and memory, from manifests
    Manifests,
    /// First sync, memory and endpoint changes, from an API server
    Cluster,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let mut report = Report::new(options.services)?;
    // What was measured before a failure is still worth showing.
    let outcome = measure(&options, &mut report);
    print!("\n{report}");
    if let Some(file) = &options.json {
        fs::write(file, serde_json::to_string_pretty(&report)? + "\n")
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    outcome
}

fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let wanted = |part| options.only.is_empty() || options.only.contains(&part);
    if wanted(Part::Xdp) {
        report.xdp = xdp::measure(options.services).context("cannot time XDP")?;
    }
    if wanted(Part::Manifests) {
        let starts = agent::from_manifests(options.services);
        report.starts = starts.context("cannot measure the agent on manifests")?;
    }
    if wanted(Part::Cluster) {
        let (start, changes) =
            cluster::measure(options.services).context("cannot measure the agent on an API server")?;
        report.starts.push(start);
        report.changes = changes;
    }
    Ok(())
}
