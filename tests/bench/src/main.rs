//! Measures the figures in docs/performance.md. A missed target is a result, not a failure.

mod agent;
mod cluster;
mod fairness;
mod objects;
mod policy;
mod report;
mod spread;
mod timing;
mod xdp;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::policy::objects::{Objects, PODS_IN_A_NAMESPACE};
use crate::report::Report;

/// Measure Tidegate with many Services of 10 endpoints each, and with many policies
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// How many Services
    #[arg(long, value_name = "N", default_value_t = 5000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(objects::MOST_SERVICES)))]
    services: u32,
    /// How many pods in the parts on policy, with one policy for every four
    #[arg(long, value_name = "N", default_value_t = 20_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(4400..=100_000))]
    pods: u32,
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
    /// Time a change while another namespace churns
    Fairness,
    /// Time a new flow's verdict, and count what policies write
    Policy,
    /// First sync and memory with policies, from manifests
    PolicyManifests,
    /// The same from an API server
    PolicyCluster,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let objects = Objects { namespaces: options.pods / PODS_IN_A_NAMESPACE, node: "here" };
    let mut report = Report::new(options.services, policy::Figures::new(objects))?;
    // What was measured before a failure is still worth showing.
    let outcome = measure(&options, objects, &mut report);
    print!("\n{report}");
    if let Some(file) = &options.json {
        fs::write(file, serde_json::to_string_pretty(&report)? + "\n")
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    outcome
}

fn measure(options: &Options, objects: Objects, report: &mut Report) -> Result<()> {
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
    if wanted(Part::Fairness) {
        report.fairness = fairness::measure().context("cannot time changes beside churn")?;
    }
    let figures = &mut report.policy;
    if wanted(Part::Policy) {
        figures.verdicts = policy::verdict::measure(objects).context("cannot time verdicts")?;
        figures.costs = policy::writes::measure(objects).context("cannot count what policies write")?;
    }
    if wanted(Part::PolicyManifests) {
        let [ordinary, bad_case] =
            policy::memory::from_manifests(objects).context("cannot measure policies from manifests")?;
        figures.starts.push(ordinary);
        figures.bad_case_start = Some(bad_case);
    }
    if wanted(Part::PolicyCluster) {
        let start = policy::memory::from_api_server(objects);
        figures.starts.push(start.context("cannot measure policies from an API server")?);
    }
    Ok(())
}
