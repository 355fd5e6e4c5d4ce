//! `kubectl tidegate doctor`.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tidegate_api::command;
use tidegate_core::text::printable;

use super::agent::Agent;
use super::fleet::Fleet;
use super::report::{Coverage, Output};
use crate::cli::output::Table;
use crate::doctor::Level;

/// What `tidegate doctor` prints, in any version.
#[derive(Serialize, Deserialize)]
struct Report {
    checks: Vec<Check>,
}

#[derive(Serialize, Deserialize)]
struct Check {
    check: String,
    result: String,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
}

pub(super) async fn run(fleet: &Fleet, output: Output) -> Result<ExitCode> {
    let (reports, coverage) = fleet.collect(examine).await?;
    let has_failed = reports.values().any(|report| report.count(Level::Fail) > 0);
    let printed = coverage.print(output, &json!({"nodes": reports}), || text(&reports, &coverage));
    coverage.conclude_with(printed.map(|()| if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }))
}

async fn examine(agent: &Agent) -> Result<Report> {
    let flags = agent.ask(&command::Flags {}).await?;
    agent.run(&Vec::from_iter(["doctor"].into_iter().chain(flags.iter().map(String::as_str)))).await
}

impl Report {
    fn count(&self, level: Level) -> usize {
        self.checks.iter().filter(|check| check.result == level.name()).count()
    }
}

fn text(reports: &BTreeMap<String, Report>, coverage: &Coverage) -> String {
    let mut summary = Table::new(["NODE", "OK", "WARN", "FAIL"]);
    let (mut findings, mut remedies) = (Table::new(["NODE", "CHECK", "RESULT", "DETAIL"]), BTreeSet::new());
    let mut has_findings = false;
    for (node, report) in reports {
        let counts = [Level::Ok, Level::Warn, Level::Fail].map(|level| report.count(level).to_string());
        summary.row([node].into_iter().chain(&counts));
        for Check { check, result, detail, remedy } in &report.checks {
            if result != Level::Ok.name() {
                has_findings = true;
                findings.row([node, check, result, detail]);
                remedies
                    .extend(remedy.iter().map(|it| format!("  {}\n", printable(&format!("{check}: {it}")))));
            }
        }
    }
    coverage.unanswered().keys().for_each(|node| summary.row([node.as_str(), "?", "?", "?"]));
    if !has_findings {
        return summary.to_string();
    }
    format!("{summary}\n{findings}\nRemedies:\n{}", String::from_iter(remedies))
}
