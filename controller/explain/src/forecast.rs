//! Puts the answer of `plan` together.

use tidegate_api::answer::{Answer, Connection};
use tidegate_api::plan::{Affected, Effect, Forecast, MapCost};
use tidegate_core::connection::Verdict;
use tidegate_core::{MapId, SyncReport};

use crate::explainer::objection;

/// What a change does to a connection, from the answers to one question. After the change, one of its ends may be gone.
pub(crate) fn affected(before: Answer, after: anyhow::Result<Answer>) -> Option<Affected> {
    let Answer { verdict, would_drop, protocol, service, connections, .. } = before;
    let old = connections.into_iter().next().filter(|_| verdict == Verdict::Allow)?;
    let describe = |effect, connection: Connection, reason| {
        let (client, server, port) = (connection.source, connection.destination, connection.port);
        Some(Affected { effect, count: 1, client, server, protocol, port, service, reason })
    };
    let mut after = match after {
        Ok(after) if after.verdict == Verdict::Allow && (would_drop || !after.would_drop) => return None,
        Ok(after) => after,
        Err(error) => return describe(Effect::Cut, old, format!("{error:#}")),
    };
    let effect = if after.verdict == Verdict::Deny { Effect::Cut } else { Effect::WouldDrop };
    for connection in std::mem::take(&mut after.connections) {
        let explanations = [("egress", &connection.egress), ("ingress", &connection.ingress)];
        let objecting = explanations.into_iter().find(|(_, explanation)| match effect {
            Effect::Cut => explanation.verdict == Verdict::Deny,
            _ => explanation.would_drop.is_some(),
        });
        if let Some(reason) = objecting.map(|(direction, explanation)| objection(explanation, direction)) {
            return describe(effect, connection, reason);
        }
    }
    describe(effect, old, "the Service no longer serves this client".into())
}

pub(crate) fn forecast(report: &SyncReport, connections: Option<Vec<Affected>>) -> Forecast {
    let touched = MapId::ALL.into_iter().filter(|map| report.written[*map] + report.deleted[*map] > 0);
    let cost = |map: MapId| MapCost {
        map: map.name().into(),
        written: report.written[map],
        deleted: report.deleted[map],
    };
    let cut = |all: &Vec<Affected>| all.iter().filter(|it| it.effect == Effect::Cut).map(|it| it.count).sum();
    Forecast {
        written: report.written.total(),
        deleted: report.deleted.total(),
        maps: touched.map(cost).collect(),
        cut: connections.as_ref().map(cut),
        connections: connections.unwrap_or_default(),
        ..Forecast::default()
    }
}
