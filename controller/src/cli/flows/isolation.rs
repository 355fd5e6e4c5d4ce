//! Which policies' isolation drops a connection that no rule matches.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use tidegate_api::Client;
use tidegate_api::command::{Command, Isolation};
use tidegate_api::flows::{BATCH, Row};
use tidegate_common::DropReason;
use tidegate_core::connection::Verdict;
use tidegate_core::model::Direction;

use super::attributed::Attributed;

/// Whether the agent can be asked. It warns if a filter needs that, and the agent is too old.
pub fn is_known(client: &Client, filters_by_policy: bool) -> bool {
    // The request for names reports an agent that does not answer.
    let Ok(version) = client.version() else { return false };
    if version < Isolation::SINCE && filters_by_policy {
        eprintln!("tidegate: --policy omits the drops that a policy's isolation causes: upgrade the agent");
    }
    version >= Isolation::SINCE
}

pub fn fill_in(client: &Client, rows: &mut [Attributed]) -> Result<()> {
    let hooks = BTreeSet::from_iter(rows.iter().filter_map(|it| isolated_at(&it.row)));
    let mut isolators = BTreeMap::new();
    for batch in Vec::from_iter(hooks).chunks(BATCH) {
        isolators.extend(batch.iter().copied().zip(client.ask(&Isolation { of: batch.into() })?));
    }
    for Attributed { row, isolated_by, .. } in rows {
        let all = isolated_at(row).and_then(|hook| isolators.get(&hook)).into_iter().flatten();
        let causes = all.filter(|it| it.audited == (row.verdict == Verdict::WouldDrop));
        *isolated_by = causes.map(|it| it.policy.clone()).collect();
    }
    Ok(())
}

/// The veth and direction, if policy drops the connection or would, and no rule says so.
fn isolated_at(row: &Row) -> Option<(u32, Direction)> {
    let direction = match row.reason.as_deref()? {
        reason if reason == DropReason::PolicyEgress.label() => Direction::Egress,
        reason if reason == DropReason::PolicyIngress.label() => Direction::Ingress,
        _ => return None,
    };
    let rule = if row.verdict == Verdict::WouldDrop { &row.audited_rule } else { &row.rule };
    row.pod.as_ref().filter(|_| rule.is_none()).map(|veth| (veth.id, direction))
}
