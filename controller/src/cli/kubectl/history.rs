//! The history of the whole cluster.

use anyhow::Result;
use jiff::Timestamp;
use tidegate_api::history::{Gap, History};

use super::fleet::Fleet;
use super::report::Coverage;
use crate::cli::history::Period;

pub(super) async fn read(fleet: &Fleet, period: Period) -> Result<(History, Coverage)> {
    let request = period.request();
    let (histories, coverage) = fleet.collect(async |agent| agent.ask_in_turn(&request).await).await?;
    let mut history = History::merge(histories.into_values());
    // They go first, since only the first few gaps are printed.
    history.gaps.splice(..0, gaps(&coverage, period));
    Ok((history, coverage))
}

/// The whole period, for each node that did not answer.
pub(super) fn gaps(coverage: &Coverage, period: Period) -> Vec<Gap> {
    let to = Timestamp::now();
    let from = to.checked_sub(period.since).unwrap_or(Timestamp::MIN);
    let gap = |(node, reason): (&String, _)| Gap {
        node: node.clone(),
        from,
        to,
        reason: format!("it did not answer: {reason}"),
        namespace: None,
    };
    coverage.unanswered().iter().map(gap).collect()
}
