//! `kubectl tidegate policies`.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use tidegate_api::policies::{Policy, Report, Rule};
use tidegate_core::text::printable;

use super::fleet::{Fleet, is_in};
use super::report::{Output, warn};
use crate::cli::policies::text;

#[derive(Serialize)]
struct Merged {
    #[serde(flatten)]
    report: Report,
    /// `None` if that cannot be told.
    unused: Option<Vec<Unused>>,
}

/// A policy that the API server has, and no node.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Unused {
    kind: &'static str,
    name: String,
    selected_pods: usize,
}

pub(super) async fn run(fleet: &Fleet, output: Output) -> Result<ExitCode> {
    let (reports, coverage) = fleet.collect(async |agent| agent.run::<Report>(&["policies"]).await).await?;
    let (mut report, namespaces) = (add_up(reports.into_values()), fleet.namespaces());
    report.policies.retain(|policy| is_in(&namespaces, &policy.name));
    let mut unused = None;
    if coverage.is_complete() && fleet.is_whole_cluster() {
        let warn = |error| warn(format_args!("cannot tell which policies select no pod: {error:#}"));
        unused = find_unused(fleet, &report).await.map_err(warn).ok();
    }
    let merged = Merged { report, unused };
    coverage.conclude(coverage.print(output, &merged, || text(&merged.report, &remarks(&merged))))
}

fn add_up(reports: impl Iterator<Item = Report>) -> Report {
    let mut sum = Report { policies: Vec::new(), dropped: BTreeMap::new(), would_drop: BTreeMap::new() };
    let mut policies = BTreeMap::<_, Policy>::new();
    for report in reports {
        for (sums, counts) in [(&mut sum.dropped, report.dropped), (&mut sum.would_drop, report.would_drop)] {
            counts.into_iter().for_each(|(reason, count)| *sums.entry(reason).or_default() += count);
        }
        for policy in report.policies {
            let Some(total) = policies.get_mut(&identity(&policy)) else {
                policies.insert(identity(&policy), policy);
                continue;
            };
            total.pods.extend(policy.pods);
            for (total, rule) in total.rules.iter_mut().zip(policy.rules) {
                total.packets = total.packets.zip(rule.packets).map(|(one, other)| one + other);
                total.bytes = total.bytes.zip(rule.bytes).map(|(one, other)| one + other);
            }
        }
    }
    policies.values_mut().for_each(|policy| policy.pods.sort());
    Report { policies: policies.into_values().collect(), ..sum }
}

/// It sorts in the order in which policies are tried. Two versions of a policy stay apart, as their rules do not match.
fn identity(policy: &Policy) -> impl Ord + use<> {
    let Policy { kind, name, tier, priority, audited, isolates, rules, .. } = policy;
    let tier = match tier.as_deref() {
        Some("Admin") => 0,
        Some("Baseline") => 2,
        _ => 1,
    };
    let rule = |it: &Rule| [&it.direction, &it.action, &it.peers, &it.ports].map(String::clone);
    let rules = Vec::from_iter(rules.iter().map(rule));
    (tier, *priority, name.clone(), kind.clone(), *audited, isolates.clone(), rules)
}

async fn find_unused(fleet: &Fleet, report: &Report) -> Result<Vec<Unused>> {
    let mut unused = Vec::new();
    for (key, object) in fleet.user.policies(&fleet.namespaces()).await? {
        let (kind, name) = (key.kind.name(), key.name.to_string());
        if !report.policies.iter().any(|policy| policy.kind == kind && policy.name == name) {
            // The agents may be behind, or have refused it.
            let selected_pods = fleet.user.selected_pods(&key, &object).await?.len();
            unused.push(Unused { kind, name, selected_pods });
        }
    }
    Ok(unused)
}

fn remarks(Merged { report, unused }: &Merged) -> String {
    let remark = |Unused { kind, name, selected_pods }: &Unused| match selected_pods {
        0 => format!("{kind} {name} selects no pod."),
        count => format!("{kind} {name} selects {count} pod(s), and is in force on no node."),
    };
    let mut lines = Vec::from_iter(unused.iter().flatten().map(remark));
    if report.policies.is_empty() && lines.is_empty() {
        lines.push("No policy here selects a pod on the nodes that answered.".into());
    }
    lines.iter().map(|line| printable(line) + "\n\n").collect()
}
