//! What `plan` says. The JSON form is these structs as they stand.

use std::fmt;

use serde::{Deserialize, Serialize};
use tidegate_core::{MapId, SyncReport};

use super::answer::{Answer, Connection, Party, Verdict};
use crate::cli::output::Table;
use tidegate_core::text::printable;

#[derive(Default, Serialize, Deserialize)]
pub struct Forecast {
    pub written: usize,
    pub deleted: usize,
    /// Only those that change.
    pub maps: Vec<MapCost>,
    /// How many connections would be cut. `None` if none was looked at.
    pub cut: Option<usize>,
    pub connections: Vec<Affected>,
    pub notes: Vec<String>,
    pub problems: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct MapCost {
    pub map: String,
    pub written: usize,
    pub deleted: usize,
}

/// The connections from one client to one port of one server.
#[derive(Serialize, Deserialize)]
pub struct Affected {
    pub fate: Fate,
    pub count: usize,
    pub client: Party,
    pub server: Party,
    pub protocol: String,
    pub port: u16,
    pub service: Option<String>,
    pub reason: String,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Cut,
    /// Denied, but the agent keeps open connections.
    Kept,
    /// Denied by audited policies alone.
    WouldDrop,
}

impl Affected {
    /// From the answers to one question. After the change, one of its ends may be gone.
    pub fn between(before: Answer, after: anyhow::Result<Answer>) -> Option<Self> {
        let Answer { verdict, would_drop, protocol, service, connections, .. } = before;
        let old = connections.into_iter().next().filter(|_| verdict == Verdict::Allow)?;
        let describe = |fate, connection: Connection, reason| {
            let (client, server, port) = (connection.source, connection.destination, connection.port);
            Some(Self { fate, count: 1, client, server, protocol, port, service, reason })
        };
        let mut after = match after {
            Ok(after) if after.verdict == Verdict::Allow && (would_drop || !after.would_drop) => return None,
            Ok(after) => after,
            Err(error) => return describe(Fate::Cut, old, format!("{error:#}")),
        };
        let fate = if after.verdict == Verdict::Deny { Fate::Cut } else { Fate::WouldDrop };
        for connection in std::mem::take(&mut after.connections) {
            let rulings = [("egress", &connection.egress), ("ingress", &connection.ingress)];
            let objecting = rulings.into_iter().find(|(_, ruling)| match fate {
                Fate::Cut => ruling.verdict == Verdict::Deny,
                _ => ruling.would_drop.is_some(),
            });
            if let Some(reason) = objecting.map(|(direction, ruling)| ruling.objection(direction)) {
                return describe(fate, connection, reason);
            }
        }
        describe(fate, old, "the Service no longer serves this client".into())
    }
}

impl Forecast {
    pub fn new(report: &SyncReport, connections: Option<Vec<Affected>>) -> Self {
        let touched = MapId::ALL.into_iter().filter(|map| report.written[*map] + report.deleted[*map] > 0);
        let cost = |map: MapId| MapCost {
            map: map.name().into(),
            written: report.written[map],
            deleted: report.deleted[map],
        };
        let cut = |all: &Vec<Affected>| all.iter().filter(|it| it.fate == Fate::Cut).map(|it| it.count).sum();
        Self {
            written: report.written.total(),
            deleted: report.deleted.total(),
            maps: touched.map(cost).collect(),
            cut: connections.as_ref().map(cut),
            connections: connections.unwrap_or_default(),
            ..Self::default()
        }
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "The change would write {} map entries and delete {}.", self.written, self.deleted)?;
        match self.cut {
            None => writeln!(f)?,
            Some(0) => writeln!(f, " It would cut no connection.")?,
            Some(1) => writeln!(f, " It would cut 1 connection.")?,
            Some(count) => writeln!(f, " It would cut {count} connections.")?,
        }
        for note in &self.notes {
            writeln!(f, "{}", printable(note))?;
        }
        if !self.maps.is_empty() {
            let mut table = Table::new(["MAP", "WRITTEN", "DELETED"]);
            for MapCost { map, written, deleted } in &self.maps {
                table.row([map, &written.to_string(), &deleted.to_string()]);
            }
            write!(f, "\n{table}")?;
        }
        if !self.connections.is_empty() {
            let mut table = Table::new(["FATE", "COUNT", "CLIENT", "SERVER", "PORT", "SERVICE", "REASON"]);
            for Affected { fate, count, client, server, protocol, port, service, reason } in &self.connections
            {
                let fate = match fate {
                    Fate::Cut => "cut",
                    Fate::Kept => "kept",
                    Fate::WouldDrop => "would drop",
                };
                let port = if *port == 0 { protocol.clone() } else { format!("{port}/{protocol}") };
                let service = service.as_deref().unwrap_or("-");
                table.row([
                    fate,
                    &count.to_string(),
                    &client.label(),
                    &server.label(),
                    &port,
                    service,
                    reason,
                ]);
            }
            write!(f, "\n{table}")?;
        }
        Ok(())
    }
}
