//! `tidegate explain`: what the compiled tables make of a connection.

mod answer;
mod probes;
mod question;
mod simulation;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use answer::Answer;
use anyhow::{Context, bail, ensure};
use question::{End, Port, Question};
use simulation::Simulation;
use tidegate_core::model::{Event, TrafficPolicy};

use super::output::{self, Format, Output};
use crate::source::manifests::{self, Loaded};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A file or folder of Kubernetes YAML or JSON
    #[arg(long, value_name = "PATH")]
    manifests: PathBuf,
    /// The client
    #[arg(long, value_name = "NS/POD|IP", required_unless_present = "probes")]
    from: Option<End>,
    /// The server: a pod, or any address, a Service's included
    #[arg(long, value_name = "NS/POD|IP", required_unless_present = "probes")]
    to: Option<End>,
    /// The destination port, with TCP (the default), UDP or SCTP
    #[arg(long, value_name = "80/TCP", required_unless_present = "probes")]
    port: Option<Port>,
    /// Many questions: tab-separated `from to protocol port`, under a header line
    #[arg(long, value_name = "FILE", conflicts_with_all = ["from", "to", "port"])]
    probes: Option<PathBuf>,
    /// Choose Service backends as this node does, and take its addresses and zone from its Node object
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let node_name = args.node_name.as_deref();
    let loaded =
        manifests::load(&args.manifests, crate::source::Scope::agent(node_name.unwrap_or_default()))?;
    for problem in &loaded.problems {
        // With standard error closed, the exit status still tells.
        let _ = writeln!(std::io::stderr(), "{problem}");
    }
    ensure!(
        !loaded.events.is_empty() || !loaded.placements.is_empty(),
        "found no usable Pod, Namespace, NetworkPolicy, Service or EndpointSlice in {}",
        args.manifests.display()
    );

    match (&args.probes, args.from, args.to, args.port) {
        (Some(path), ..) => {
            let probes = probes::read(path)?;
            let questions: Vec<_> = probes.iter().map(|probe| &probe.question).collect();
            let mut verdicts = BTreeMap::new();
            answer_each(&loaded, node_name, &questions, |index, answer| {
                let answer = answer.with_context(|| probes::place(path, probes[index].line))?;
                verdicts.insert(index, answer.verdict);
                Ok(())
            })?;
            probes::print(probes.iter().zip(verdicts.into_values()), args.output.format)?;
        }
        (None, Some(from), Some(to), Some(port)) => {
            answer_each(&loaded, node_name, &[&Question { from, to, port }], |_, answer| {
                match args.output.format {
                    Format::Table => output::print(answer?),
                    Format::Json => output::print_json(&answer?),
                }
            })?;
        }
        _ => bail!("give --from, --to and --port, or --probes"),
    }
    let count = loaded.problems.len();
    ensure!(
        count == 0,
        "the manifests have {count} problem(s), listed above; the answer may change once they are fixed"
    );
    Ok(())
}

/// Nodes agree on policy, so one simulated node serves all, unless some Service keeps to the client's node.
fn answer_each(
    loaded: &Loaded,
    node_name: Option<&str>,
    questions: &[&Question],
    mut take: impl FnMut(usize, anyhow::Result<Answer>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let node_matters = loaded.events.iter().any(|event| {
        matches!(event, Event::Service(_, Some(service)) if service.internal_policy == TrafficPolicy::Local)
    });
    let mut simulation = Simulation::new(loaded, node_name.unwrap_or_default())?;
    let mut by_node: BTreeMap<Option<&str>, Vec<usize>> = BTreeMap::new();
    for (index, question) in questions.iter().enumerate() {
        let own_node = node_matters && node_name.is_none() && matches!(question.to, End::Address(_));
        by_node.entry(simulation.node_of(&question.from).filter(|_| own_node)).or_default().push(index);
    }
    for (node, indices) in by_node {
        if let Some(node) = node {
            simulation = Simulation::new(loaded, node)?;
        }
        for index in indices {
            take(index, simulation.answer(questions[index]))?;
        }
    }
    Ok(())
}
