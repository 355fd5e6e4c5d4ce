//! `kubectl tidegate status`.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;
use tidegate_api::status::Report;
use tidegate_core::model::Role;
use tidegate_core::text::printable;

use super::fleet::Fleet;
use super::report::{Coverage, Output};
use crate::cli::output::Table;
use crate::cli::status::{lag, problems, state};

pub(super) async fn run(fleet: &Fleet, output: Output) -> Result<ExitCode> {
    let (reports, coverage) = fleet.collect(async |agent| agent.run::<Report>(&["status"]).await).await?;
    coverage.conclude(coverage.print(output, &json!({"nodes": reports}), || text(&reports, &coverage)))
}

fn text(reports: &BTreeMap<String, Report>, coverage: &Coverage) -> String {
    let mut table = Table::new(["NODE", "STATE", "VERSION", "PODS", "API SERVER", "PROBLEMS"]);
    let mut nodes_with = BTreeMap::<String, Vec<&str>>::new();
    for (node, report @ Report { status, .. }) in reports {
        table.row([
            node.as_str(),
            state(status),
            &status.version,
            &status.interfaces.iter().filter(|it| it.role == Role::Pod).count().to_string(),
            &status.api_server.as_ref().map_or("-".into(), lag),
            &problems(report).count().to_string(),
        ]);
        problems(report).for_each(|problem| nodes_with.entry(problem).or_default().push(node));
    }
    coverage.unanswered().keys().for_each(|node| table.row([node.as_str(), "no answer"]));
    let line = |(problem, nodes): (_, &Vec<_>)| printable(&format!("{}: {problem}", nodes.join(", ")));
    let problems = match String::from_iter(nodes_with.iter().map(|it| format!("\n  {}", line(it)))) {
        some if !some.is_empty() => some,
        _ if coverage.is_complete() => " none".into(),
        _ => " none on the nodes that answered".into(),
    };
    format!("{table}\nProblems:{problems}\n")
}
