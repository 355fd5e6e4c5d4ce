//! What `explain` says. The JSON form is these structs as they stand.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::Serialize;

use crate::cli::output::Table;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allow,
    Deny,
}

impl Verdict {
    pub fn allow_if(allowed: bool) -> Self {
        if allowed { Self::Allow } else { Self::Deny }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
        }
    }
}

#[derive(Serialize)]
pub struct Answer {
    pub from: String,
    pub to: String,
    pub protocol: &'static str,
    pub port: u16,
    /// For a Service, `allow` only if every backend can be reached.
    pub verdict: Verdict,
    pub service: Option<String>,
    pub notes: Vec<String>,
    /// One for each backend of a Service, else just one.
    pub connections: Vec<Connection>,
}

#[derive(Serialize)]
pub struct Connection {
    pub source: Party,
    pub destination: Party,
    pub port: u16,
    pub verdict: Verdict,
    pub egress: Ruling,
    pub ingress: Ruling,
}

#[derive(Serialize)]
pub struct Party {
    pub address: IpAddr,
    pub pod: Option<String>,
}

/// The decision in one direction.
#[derive(Serialize)]
pub struct Ruling {
    pub verdict: Verdict,
    pub reason: String,
    /// The policy whose rule allows the connection, and the rule's position in it, from 0.
    pub policy: Option<String>,
    pub rule: Option<usize>,
    pub isolated_by: Vec<String>,
}

impl Ruling {
    pub fn allow(reason: &str) -> Self {
        Self {
            verdict: Verdict::Allow,
            reason: reason.into(),
            policy: None,
            rule: None,
            isolated_by: Vec::new(),
        }
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, to, port, protocol, .. } = self;
        write!(f, "{}: {from} -> {to} on {port}/{protocol}", self.verdict.as_str())?;
        match &self.service {
            Some(service) => writeln!(f, " (Service {service})")?,
            None => writeln!(f)?,
        }
        for note in &self.notes {
            writeln!(f, "{note}")?;
        }
        if self.connections.is_empty() {
            return Ok(());
        }
        let mut table = Table::new(["DESTINATION", "DIRECTION", "AT", "VERDICT", "REASON"]);
        for Connection { source, destination, port, egress, ingress, .. } in &self.connections {
            let target = SocketAddr::new(destination.address, *port).to_string();
            for (direction, party, ruling) in [("egress", source, egress), ("ingress", destination, ingress)]
            {
                let at = party.pod.clone().unwrap_or_else(|| party.address.to_string());
                table.row([&target, direction, &at, ruling.verdict.as_str(), &ruling.reason]);
            }
        }
        write!(f, "\n{table}")
    }
}
