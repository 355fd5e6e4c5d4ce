//! `kubectl tidegate wait policy`.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use serde_json::{Value, json};
use tidegate_api::command;
use tidegate_api::policies::Progress as Answer;
use tidegate_core::text::printable;
use tidegate_kube::{Key, Kind};

use super::agent::Agent;
use super::fleet::Fleet;
use super::progress::Progress;
use super::report::{Format, Output, name_nodes, print_data};
use super::settings::{parse_name, parse_timeout};
use crate::cli::output::print;

/// Between two rounds. It doubles from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(2)];

#[derive(clap::Args)]
pub(super) struct Args {
    /// What to wait for
    #[arg(value_parser = ["policy"])]
    what: String,
    /// A NetworkPolicy, or with its kind a cluster policy
    #[arg(value_name = "[KIND/]NAME", value_parser = parse_policy)]
    policy: (Kind, String),
    /// When to give up. 0 is never
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_timeout)]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
}

/// How far the nodes are with one version of the policy.
#[derive(Default)]
struct State {
    policy: Value,
    /// The pods that it selects, by node.
    needed: BTreeMap<String, BTreeSet<String>>,
    /// What each node last said.
    answers: BTreeMap<String, Result<Answer>>,
}

pub(super) async fn run(mut fleet: Fleet, args: &Args) -> Result<ExitCode> {
    let (key, mut state) = (Key::new(args.policy.0, fleet.namespace()?, &args.policy.1), State::default());
    let ended = tokio::time::timeout(args.timeout, state.follow(&mut fleet, &key)).await.ok().transpose()?;
    if state.needed.is_empty() && !fleet.is_whole_cluster() {
        // A misspelt node has no pod either.
        for (node, agent) in fleet.agents() {
            agent.running().with_context(|| format!("--node {node}"))?;
        }
    }
    let (lacking, generation) = (state.lacking(), &state.policy["metadata"]["generation"]);
    let is_in_force = ended.is_some() && lacking.is_empty();
    if args.output.format != Format::Table {
        let (kind, name) = (key.kind.name(), key.name.to_string());
        let data = json!({
            "kind": kind, "name": name, "generation": generation,
            "inForce": is_in_force, "pods": state.needed, "lacking": lacking,
        });
        print_data(args.output, data)?;
    } else if is_in_force {
        let text = match (state.needed.len(), state.needed.values().map(BTreeSet::len).sum::<usize>()) {
            (0, _) if !fleet.is_whole_cluster() => format!("{key} selects no running pod on these nodes."),
            (0, _) => format!("{key} selects no running pod, so no node needs it."),
            (nodes, pods) => {
                format!("{key}, generation {generation}, is in force for {pods} pod(s) on {nodes} node(s).")
            }
        };
        print(printable(&text) + "\n")?;
    }
    name_nodes(&lacking);
    match ended {
        _ if is_in_force => Ok(ExitCode::SUCCESS),
        Some(()) => bail!("{key} is refused, so waiting will not help"),
        None => bail!("{key} is not known to be in force after {:?}", args.timeout),
    }
}

fn parse_policy(text: &str) -> Result<(Kind, String)> {
    let (kind, name) = text.split_once('/').unwrap_or(("networkpolicy", text));
    // kubectl prints a kind with its group.
    let kind = kind.split('.').next().and_then(Kind::called).filter(|kind| kind.is_policy());
    let kind = kind.context("expected NAME or KIND/NAME, with the namespace in --namespace")?;
    Ok((kind, parse_name(name).map_err(anyhow::Error::msg)?))
}

impl State {
    /// Returns once every node has the policy, or one refuses it. A read follows the last answer, so that is not stale.
    async fn follow(&mut self, fleet: &mut Fleet, key: &Key) -> Result<()> {
        let mut pause = PAUSES[0];
        loop {
            self.read(fleet, key).await?;
            let lacking = self.lacking();
            let refuses = |node| matches!(self.answers.get(node), Some(Ok(Answer::Refused(_))));
            if lacking.is_empty() || lacking.keys().any(refuses) {
                return Ok(());
            }
            self.ask(fleet, lacking.keys().map(String::as_str).collect()).await;
            if !self.lacking().is_empty() {
                tokio::time::sleep(pause).await;
                pause = PAUSES[1].min(2 * pause);
            }
            if self.answers.values().any(Result::is_err) {
                // An agent's pod may have been replaced.
                fleet.refresh().await?;
            }
        }
    }

    async fn read(&mut self, fleet: &Fleet, key: &Key) -> Result<()> {
        let policy = fleet.user.policy(key).await?;
        let mut needed = BTreeMap::<_, BTreeSet<_>>::new();
        for pod in
            fleet.user.selected_pods(key, &policy).await?.iter().filter(|pod| fleet.includes(&pod.node))
        {
            needed.entry(pod.node.clone()).or_default().insert(pod.full_name());
        }
        // An annotation can change what it does, and leaves the generation as it was.
        self.answers.retain(|node, _| policy == self.policy && needed.contains_key(node));
        (self.policy, self.needed) = (policy, needed);
        Ok(())
    }

    async fn ask(&mut self, fleet: &Fleet, nodes: Vec<&str>) {
        let (request, mut progress) =
            (command::Progress { policy: self.policy.clone() }, Progress::new(nodes.len()));
        let ask = async |agent: &Agent| agent.ask(&request).await;
        let mut outcomes = fleet.ask(nodes, &ask);
        while let Some((node, outcome)) = outcomes.next().await {
            progress.advance();
            self.answers.insert(node.into(), outcome);
        }
    }

    /// The nodes that need the policy and have not confirmed it, each with the reason.
    fn lacking(&self) -> BTreeMap<String, String> {
        let reason = |node, needed: &BTreeSet<String>| match self.answers.get(node) {
            None => Some("it has not answered".into()),
            Some(Err(error)) => Some(format!("{error:#}")),
            Some(Ok(Answer::Pending(reason) | Answer::Refused(reason))) => Some(reason.clone()),
            Some(Ok(Answer::InForce { pods })) => needed
                .iter()
                .find(|pod| !pods.contains(pod))
                .map(|pod| format!("it is not yet in force for Pod {pod}")),
        };
        self.needed.iter().filter_map(|(node, pods)| Some((node.clone(), reason(node, pods)?))).collect()
    }
}
