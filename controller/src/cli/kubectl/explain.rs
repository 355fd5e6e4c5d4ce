//! `kubectl tidegate explain`: asks the nodes at the ends of a connection.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use tidegate_api::answer::{Answer, Connection, KernelCheck};
use tidegate_api::question::{End, Port};
use tidegate_core::connection::Verdict;
use tidegate_kube::Kind;

use super::agent::Agent;
use super::fleet::Fleet;
use super::report::{Coverage, Output};
use crate::cli::explain::text;

/// How many nodes are tried, if any would do. A mistake in the question fails on all.
const TRIED_NODES: usize = 3;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The client: a pod, a workload or an address
    #[arg(long, value_name = "[NS/][KIND/]NAME|IP")]
    from: String,
    /// The server: a pod, a workload, a Service, a domain name, or any address, a Service's or a node's included
    #[arg(long, value_name = "[NS/][KIND/]NAME|DOMAIN|IP")]
    to: String,
    /// The destination port, with TCP (the default), UDP or SCTP
    #[arg(long, value_name = "80/TCP")]
    port: Port,
    #[command(flatten)]
    output: Output,
}

/// The answers so far.
struct Inquiry<'a> {
    fleet: &'a Fleet,
    command: [String; 4],
    answers: BTreeMap<String, Answer>,
    coverage: Coverage,
}

/// The node of each pod that an answer names.
type Homes = BTreeMap<String, String>;

pub(super) async fn run(fleet: &Fleet, args: &Args) -> Result<ExitCode> {
    let (from, to) = (end(&args.from, fleet.namespace()?, false)?, end(&args.to, fleet.namespace()?, true)?);
    let command =
        ["explain".into(), format!("--from={from}"), format!("--to={to}"), format!("--port={}", args.port)];
    let mut inquiry = Inquiry { fleet, command, answers: BTreeMap::new(), coverage: Coverage::default() };
    let (mut homes, mut client_node) = (Homes::new(), owner(fleet, &from));
    match owner(fleet, &to) {
        // What becomes of a connection to a NodePort is for that node to say.
        Some(node) => inquiry.ask([node].into()).await,
        None if !fleet.is_whole_cluster() => inquiry.ask(fleet.agents().keys().cloned().collect()).await,
        None => {
            // Every agent knows the pods behind the names. Their nodes then say what their kernels do.
            let (first, answer) = inquiry.ask_any().await?;
            homes = find_homes(fleet, &answer).await?;
            let client = answer.connections.first().and_then(|it| homes.get(it.source.pod.as_ref()?));
            client_node = client_node.or(client.cloned());
            let mut nodes = BTreeSet::from_iter(homes.values().chain(&client_node).cloned());
            if nodes.remove(&first) || nodes.is_empty() {
                inquiry.keep(&first, Ok(answer));
            }
            inquiry.ask(nodes).await;
        }
    }
    let coverage = inquiry.coverage.ensure_any_answer()?;
    let answer = merge(inquiry.answers, client_node, &homes).context("no node answered")?;
    let outcome = coverage.print(args.output, &answer, || text::of(&answer)).and_then(|()| {
        ensure!(
            answer.kernel.as_ref().is_none_or(|kernel| kernel.agrees != Some(false)),
            "a kernel does not do what its agent expects; look for problems in `kubectl tidegate status`"
        );
        Ok(())
    });
    coverage.conclude(outcome)
}

/// `NAME` and `KIND/NAME` are in `namespace`. A server's `NAME` with a dot is a domain name.
fn end(text: &str, namespace: &str, is_server: bool) -> Result<End> {
    match text.split('/').collect::<Vec<_>>()[..] {
        [_] => match text.parse() {
            Ok(end) if is_server || !matches!(end, End::Domain(_)) => Ok(end),
            _ => format!("{namespace}/{text}").parse(),
        },
        [kind, _] if Kind::called(kind).is_some() => format!("{namespace}/{text}").parse(),
        _ => text.parse(),
    }
}

fn owner(fleet: &Fleet, end: &End) -> Option<String> {
    let End::Address(address) = end else { return None };
    fleet.nodes().iter().find(|node| node.addresses.contains(address)).map(|node| node.name.clone())
}

async fn find_homes(fleet: &Fleet, answer: &Answer) -> Result<Homes> {
    let parties = answer.connections.iter().flat_map(|it| [&it.source, &it.destination]);
    let pods = BTreeSet::from_iter(parties.filter_map(|party| party.pod.as_deref()));
    let mut homes = Homes::new();
    for namespace in BTreeSet::from_iter(pods.iter().filter_map(|pod| pod.split('/').next())) {
        let all =
            fleet.user.pods(Some(namespace), "").await.context("cannot find the pods' nodes; pass --node")?;
        homes.extend(all.into_iter().map(|pod| (pod.full_name(), pod.node)));
    }
    homes.retain(|pod, _| pods.contains(pod.as_str()));
    Ok(homes)
}

impl Inquiry<'_> {
    async fn outcomes(&self, nodes: Vec<&str>) -> Vec<(String, Result<Answer>)> {
        let ask = async |agent: &Agent| agent.run(&self.command.each_ref().map(String::as_str)).await;
        self.fleet.ask(nodes, &ask).map(|(node, outcome)| (node.into(), outcome)).collect().await
    }

    async fn ask(&mut self, nodes: BTreeSet<String>) {
        for (node, outcome) in self.outcomes(nodes.iter().map(String::as_str).collect()).await {
            self.keep(&node, outcome);
        }
    }

    fn keep(&mut self, node: &str, outcome: Result<Answer>) {
        self.answers.extend(self.coverage.record(node, outcome).map(|answer| (node.into(), answer)));
    }

    async fn ask_any(&self) -> Result<(String, Answer)> {
        let (mut failures, agents) = (Coverage::default(), self.fleet.agents().iter());
        for (node, _) in agents.filter(|(_, agent)| agent.running().is_ok()).take(TRIED_NODES) {
            for (node, outcome) in self.outcomes(vec![node]).await {
                if let Some(answer) = failures.record(&node, outcome) {
                    return Ok((node, answer));
                }
            }
        }
        Err(failures.into_error())
    }
}

/// The client's node knows the backends, and each backend's node knows its ingress.
fn merge(
    mut answers: BTreeMap<String, Answer>,
    client_node: Option<String>,
    homes: &Homes,
) -> Option<Answer> {
    let kernel = merge_checks(answers.values_mut().filter_map(|answer| answer.kernel.take()));
    let first = client_node.and_then(|node| answers.remove_entry(&node));
    let (first, mut merged) = first.or_else(|| answers.pop_first())?;
    let mut is_amended = false;
    for (node, other) in answers {
        let ends = |it: &Connection| (it.source.address, it.masqueraded_as, it.destination.address, it.port);
        for theirs in other.connections {
            let Some(ours) = merged.connections.iter_mut().find(|it| ends(it) == ends(&theirs)) else {
                continue;
            };
            let is_home = theirs.destination.pod.as_ref().and_then(|pod| homes.get(pod)) == Some(&node);
            let outcome = |it: &Connection| (it.ingress.verdict, it.ingress.would_drop.is_some());
            if outcome(ours) != outcome(&theirs) {
                let (pod, shown) = (theirs.destination.label(), if is_home { &node } else { &first });
                merged.notes.push(format!(
                    "{first} and {node} judge ingress at {pod} differently. {shown}'s verdict is shown."
                ));
                is_amended |= is_home;
            }
            if is_home {
                ours.ingress = theirs.ingress;
            }
        }
    }
    if is_amended {
        judge_again(&mut merged);
    }
    Some(Answer { kernel, ..merged })
}

fn judge_again(answer: &mut Answer) {
    let verdict = |is_denied| if is_denied { Verdict::Deny } else { Verdict::Allow };
    for it in &mut answer.connections {
        it.verdict = verdict([it.egress.verdict, it.ingress.verdict].contains(&Verdict::Deny));
    }
    answer.verdict = verdict(answer.connections.iter().any(|it| it.verdict == Verdict::Deny));
    let is_audited = |it: &Connection| it.egress.would_drop.is_some() || it.ingress.would_drop.is_some();
    answer.would_drop = answer.verdict == Verdict::Allow && answer.connections.iter().any(is_audited);
}

fn merge_checks(checks: impl Iterator<Item = KernelCheck>) -> Option<KernelCheck> {
    checks.reduce(|mut all, more| {
        all.agrees = match (all.agrees, more.agrees) {
            (Some(false), _) | (_, Some(false)) => Some(false),
            // A node that ran no packet has no opinion.
            (None, other) if all.runs.is_empty() => other,
            (one, None) if more.runs.is_empty() => one,
            (one, other) => one.and(other),
        };
        all.runs.extend(more.runs);
        all
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tidegate_api::answer::Explanation;

    use super::*;

    fn answer(ingress: Verdict, agrees: Option<bool>) -> Answer {
        let run = |agrees| json!({"direction": "ingress", "pod": "shop/web", "agrees": agrees, "kernel": "", "model": ""});
        let connection = json!({
            "source": {"address": "10.0.0.1"}, "destination": {"address": "10.0.1.1", "pod": "shop/web"}, "port": 80,
            "verdict": ingress, "egress": Explanation::default(),
            "ingress": Explanation { verdict: ingress, ..Explanation::default() },
        });
        let answer = json!({
            "from": "", "to": "", "protocol": "TCP", "port": 80, "verdict": ingress, "would_drop": false, "notes": [],
            "connections": [connection], "kernel": {"agrees": agrees, "runs": Vec::from_iter(agrees.map(run))},
        });
        serde_json::from_value(answer).unwrap()
    }

    #[test]
    fn the_servers_node_decides_ingress_and_one_kernel_that_disagrees_is_enough() {
        let homes = Homes::from([("shop/web".into(), "b".into())]);
        for (client, server, both) in [(None, Some(true), Some(true)), (Some(true), Some(false), Some(false))]
        {
            let answers =
                [("a".into(), answer(Verdict::Allow, client)), ("b".into(), answer(Verdict::Deny, server))];
            let merged = merge(answers.into(), Some("a".into()), &homes).unwrap();
            assert_eq!((merged.verdict, merged.kernel.unwrap().agrees), (Verdict::Deny, both));
            assert!(merged.notes[0].starts_with("a and b judge ingress at shop/web differently"));
        }
    }
}
