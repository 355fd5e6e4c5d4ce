//! The request and the answer of `plan`.

use serde::{Deserialize, Serialize};

use crate::answer::Party;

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
