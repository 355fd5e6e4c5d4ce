//! Measures the figures in docs/performance.md. A missed target is a result, not a failure.

/// A line on standard error, with the time since the start.
macro_rules! progress {
    ($($text:tt)+) => {{
        let seconds = crate::STARTED.elapsed().as_secs();
        eprintln!("==> {}:{:02} {}", seconds / 60, seconds % 60, format_args!($($text)+));
    }};
}

mod agent;
mod chart;
mod compare;
mod domains;
mod fairness;
mod instructions;
mod objects;
mod output;
mod plugin;
mod pod_burst;
mod policy;
mod process;
mod questions;
mod report;
mod schedulers;
mod server;
mod spread;
mod timing;
mod two_cpus;
mod xdp;

use std::sync::LazyLock;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::compare::Dataplane;
use crate::output::Output;
use crate::policy::objects::{MOST_PODS, Objects, PODS_IN_A_NAMESPACE};
use crate::report::Report;

static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Measure Tidegate beside kube-proxy with many Services of 10 endpoints each, and with many policies
#[derive(Parser)]
#[command(
    bin_name = "cargo xtask bench",
    after_help = "Example:\n  cargo xtask bench --only xdp --json out.json"
)]
struct Options {
    /// How many Services
    #[arg(long, value_name = "N", default_value_t = 5000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(objects::MOST_SERVICES)))]
    services: u32,
    /// How many pods in the parts on policy, with one policy for every four
    #[arg(long, value_name = "N", default_value_t = 20_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(4400..=i64::from(MOST_PODS)))]
    pods: u32,
    /// Run only these parts
    #[arg(long, value_name = "PART", value_delimiter = ',')]
    only: Vec<Part>,
    /// Compare with these modes of kube-proxy; with no value, with none
    #[arg(long, value_name = "MODE", value_delimiter = ',', num_args = 0.., default_value = "iptables,nftables")]
    kube_proxy: Vec<Dataplane>,
    #[command(flatten)]
    output: Output,
}

impl Options {
    fn wants(&self, part: Part) -> bool {
        self.only.is_empty() || self.only.contains(&part)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Count the instructions that packets cost; `cargo xtask count` does only that, and sooner
    Instructions,
    /// Time a packet in XDP
    Xdp,
    /// Time a known flow in XDP, beside a program that only parses and looks it up
    Floor,
    /// Time a new flow with ten times the Services, and with 10,000 rules
    NewFlows,
    /// First sync and memory, from manifests
    Manifests,
    /// First sync and memory from an API server, beside kube-proxy; what an endpoint change writes
    Cluster,
    /// CPU while endpoints change and while nothing does, beside kube-proxy; the API server's load
    Cpu,
    /// Time an endpoint change, beside kube-proxy
    Change,
    /// TCP latency and throughput from a pod, beside kube-proxy
    Traffic,
    /// Packets and new connections a second through a NodePort, beside kube-proxy
    Rate,
    /// Packets a second through a NodePort with a million flows, and with 10,000
    ManyFlows,
    /// Time XDP on two CPUs at once, and on one
    TwoCpus,
    /// Tidegate alone, with up to ten times the Services
    Scale,
    /// Time a change while another namespace churns
    Fairness,
    /// Time a change while another namespace is over its quotas
    Tenants,
    /// Start 250 pods at once, beside 200,000 routes
    PodBurst,
    /// Time a new flow's verdict, and count what policies write
    Policy,
    /// First sync and memory with policies, from manifests
    PolicyManifests,
    /// The same from an API server
    PolicyCluster,
    /// The same with 150,000 pods
    ManyPods,
    /// The memory that `explain` and `plan` take in the agent
    Questions,
    /// Time `kubectl tidegate` against 500 simulated agents
    Plugin,
    /// Time a lookup and a new connection under a `domainNames` rule
    Domains,
    /// Time HTTP requests under each algorithm, with one slow backend
    Schedulers,
    /// Packets a second with direct server return, and with SNAT
    DirectReturn,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let objects = Objects { namespaces: options.pods / PODS_IN_A_NAMESPACE, node: "here" };
    let mut report = Report::new(options.services, policy::Figures::new(objects))?;
    // A bad path should show now, and not after the first part.
    options.output.save(&report)?;
    // What was measured before a failure is still worth showing.
    let outcome = measure(&options, objects, &mut report);
    progress!("Finished");
    print!("\n{report}");
    options.output.save(&report)?;
    outcome
}

fn measure(options: &Options, objects: Objects, report: &mut Report) -> Result<()> {
    compare::measure(options, report).context("cannot compare with kube-proxy")?;
    let mut run = |part, what: &str, measure: &(dyn Fn(&mut Report) -> Result<()> + Sync)| {
        if options.wants(part) {
            // A part may tie its thread to one CPU, which the programs of later parts would inherit.
            let outcome = std::thread::scope(|scope| scope.spawn(|| measure(report)).join());
            outcome.expect("a part panicked").with_context(|| format!("cannot {what}"))?;
            options.output.save(report)?;
        }
        anyhow::Ok(())
    };
    run(Part::Instructions, "read the instruction counts", &|report| {
        instructions::read().map(|counts| report.instructions = counts)
    })?;
    run(Part::ManyFlows, "time a million flows", &|report| {
        compare::many_flows::measure().map(|rates| report.many_flows = Some(rates))
    })?;
    run(Part::DirectReturn, "time direct server return", &|report| {
        compare::direct_return::measure().map(|rates| report.direct_return = Some(rates))
    })?;
    run(Part::TwoCpus, "time two CPUs", &|report| two_cpus::measure().map(|times| report.two_cpus = times))?;
    run(Part::Xdp, "time XDP", &|report| xdp::measure(options.services).map(|times| report.xdp = times))?;
    run(Part::Floor, "time XDP beside its floor", &|report| {
        xdp::against_floor(options.services).map(|times| report.known_flows = times)
    })?;
    run(Part::NewFlows, "time new flows", &|report| {
        report.new_flows = xdp::new_flows(report.most_services())?;
        policy::verdict::with_many_rules(objects).map(|times| report.new_flows.extend(times))
    })?;
    run(Part::Manifests, "measure the agent on manifests", &|report| {
        agent::from_manifests(options.services).map(|starts| drop(report.starts.splice(..0, starts)))
    })?;
    run(Part::Tenants, "time changes beside a namespace over its quotas", &|report| {
        fairness::greedy::measure().map(|rows| report.tenants = rows)
    })?;
    run(Part::Questions, "measure `explain` and `plan`", &|report| {
        questions::measure(options.services).map(|costs| report.questions = costs)
    })?;
    run(Part::Plugin, "time the plugin", &|report| plugin::measure().map(|runs| report.plugin = runs))?;
    run(Part::Domains, "time domain names", &|report| {
        domains::measure().map(|costs| report.domains = costs)
    })?;
    run(Part::Schedulers, "time the algorithms", &|report| {
        schedulers::measure().map(|latencies| report.schedulers = latencies)
    })?;
    run(Part::Fairness, "time changes beside churn", &|report| {
        fairness::measure().map(|latencies| report.fairness = latencies)
    })?;
    run(Part::PodBurst, "start many pods", &|report| {
        pod_burst::measure().map(|bursts| report.pod_bursts = bursts)
    })?;
    run(Part::Policy, "measure policy", &|Report { policy: figures, .. }| {
        figures.verdicts = policy::verdict::measure(objects)?;
        policy::writes::measure(objects).map(|costs| figures.costs = costs)
    })?;
    run(Part::PolicyManifests, "measure policies from manifests", &|Report { policy: figures, .. }| {
        let [ordinary, bad_case] = policy::memory::from_manifests(objects)?;
        figures.starts.push(ordinary);
        figures.bad_case_start = Some(bad_case);
        Ok(())
    })?;
    run(Part::PolicyCluster, "measure policies from an API server", &|report| {
        policy::memory::from_api_server(objects).map(|start| report.policy.starts.push(start))
    })?;
    run(Part::ManyPods, "measure the largest cluster", &|report| {
        let start = policy::memory::from_api_server(Objects {
            namespaces: MOST_PODS / PODS_IN_A_NAMESPACE,
            ..objects
        })?;
        let source = "an API server, with 150,000 pods and 37,500 policies";
        report.policy.starts.push(agent::Start { source, ..start });
        Ok(())
    })
}
