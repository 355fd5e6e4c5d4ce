//! The answer to `policies`: those in force, with their counters.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// In the order in which they are tried.
    pub policies: Vec<Policy>,
    /// Packets on the whole node, by reason.
    pub dropped: BTreeMap<String, u64>,
    pub would_drop: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Policy {
    pub kind: String,
    pub name: String,
    pub tier: Option<String>,
    pub priority: Option<i32>,
    pub audited: bool,
    pub isolates: Vec<String>,
    /// Those on this node.
    pub pods: Vec<String>,
    pub rules: Vec<Rule>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Rule {
    /// As in the maps.
    pub id: u32,
    pub direction: String,
    pub index: usize,
    pub name: Option<String>,
    pub action: String,
    pub peers: String,
    pub ports: String,
    /// `None` for a Pass rule, which decides nothing.
    pub packets: Option<u64>,
    pub bytes: Option<u64>,
}

/// How far one node is with a version of a policy.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Progress {
    /// It is in the maps, and these pods of the node, which it selects, have their hooks.
    InForce { pods: Vec<String> },
    /// Why not yet.
    Pending(String),
    /// Why waiting will not help.
    Refused(String),
}
