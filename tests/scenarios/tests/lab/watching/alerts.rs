//! The alerts.

use std::process::Command;

use anyhow::{Result, ensure};
use tidegate_common::DropReason;
use tidegate_lab::output_of;

use super::prometheus::Prometheus;
use super::{checkout, installed, metric_names, read};

const RULES: &str = "deploy/helm/tidegate/files/alerts.yaml";
const CASES: &str = "tests/scenarios/tests/lab/watching/alerts.yaml";

#[test]
fn each_alert_has_a_runbook_entry_and_passes_its_promtool_test() -> Result<()> {
    for (verb, file) in [("check", RULES), ("test", CASES)] {
        output_of(Command::new(installed("promtool")?).args([verb, "rules"]).arg(checkout(file)))?;
    }
    let after = |marker: &str, file: &str| {
        let text = read(file)?;
        anyhow::Ok(
            text.lines().filter_map(|line| Some(line.split_once(marker)?.1.to_owned())).collect::<Vec<_>>(),
        )
    };
    let alerts = after("alert: Tidegate", RULES)?;
    assert!(!alerts.is_empty());
    assert_eq!(alerts, after("alertname: Tidegate", CASES)?);
    assert_eq!(alerts, after("### Tidegate", "docs/operations.md")?);
    let anchors: Vec<_> = alerts.iter().map(|name| name.to_lowercase()).collect();
    assert_eq!(anchors, after("runbook: docs/operations.md#tidegate", RULES)?);

    let reasons = after("reason=~\"", RULES)?;
    for reason in reasons.iter().filter_map(|rest| rest.split('"').next()).flat_map(|list| list.split('|')) {
        assert!(DropReason::ALL.iter().any(|known| known.label() == reason), "{reason} is no reason");
    }
    Ok(())
}

/// promtool's cases bring their own series, so they would not notice a wrong name.
pub fn read_only_series_that_exist(prometheus: &Prometheus) -> Result<()> {
    for name in metric_names(&read(RULES)?) {
        ensure!(!prometheus.series(name)?.is_empty(), "an alert reads {name}, which no agent has");
    }
    Ok(())
}
