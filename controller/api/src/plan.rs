//! The request and the answer of `plan`.

use serde::{Deserialize, Serialize};
use tidegate_core::model::DomainName;

use crate::answer::Party;
use crate::history::{self, Gap, Usage};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// The label and the text of each.
    pub files: Vec<(String, String)>,
    pub deletions: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Forecast {
    pub written: usize,
    pub deleted: usize,
    /// Only those that change.
    pub maps: Vec<MapCost>,
    /// How many connections would be cut. `None` if none was looked at.
    pub cut: Option<usize>,
    pub connections: Vec<Affected>,
    /// The paths of the history that the change would deny. `None` if there is no history to judge.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<Vec<LostPath>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<Gap>,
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
    #[serde(rename = "fate")]
    pub effect: Effect,
    pub count: usize,
    pub client: Party,
    pub server: Party,
    pub protocol: String,
    pub port: u16,
    pub service: Option<String>,
    pub reason: String,
}

/// A path that was used, is allowed now, and would not be after the change.
#[derive(Serialize, Deserialize)]
pub struct LostPath {
    #[serde(rename = "fate")]
    pub effect: Effect,
    pub client: history::Party,
    pub server: history::Party,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub domains: Vec<DomainName>,
    pub protocol: String,
    pub port: u16,
    pub service: Option<String>,
    #[serde(flatten)]
    pub usage: Usage,
    pub reason: String,
}

impl Forecast {
    /// Whether it would cut an open connection, or deny a path that was used.
    pub fn denies_traffic(&self) -> bool {
        self.cut.unwrap_or(0) > 0 || self.history.iter().flatten().any(|path| path.effect == Effect::Cut)
    }
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Cut,
    /// Denied, but the agent keeps open connections.
    Kept,
    /// Denied by audited policies alone.
    WouldDrop,
}
