//! What `explain` says. The JSON form is these structs as they stand.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::cli::output::Table;
use tidegate_core::text::printable;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    #[default]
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

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub from: String,
    pub to: String,
    pub protocol: String,
    pub port: u16,
    /// For a Service, `allow` only if every backend can be reached.
    pub verdict: Verdict,
    /// It is allowed, but would not be if audited policies were enforced.
    pub would_drop: bool,
    pub service: Option<String>,
    pub notes: Vec<String>,
    /// One for each backend of a Service, else just one.
    pub connections: Vec<Connection>,
    /// Only from a running agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<KernelCheck>,
}

#[derive(Serialize, Deserialize)]
pub struct Connection {
    pub source: Party,
    pub destination: Party,
    pub port: u16,
    pub verdict: Verdict,
    pub egress: Ruling,
    pub ingress: Ruling,
}

#[derive(Serialize, Deserialize)]
pub struct Party {
    pub address: IpAddr,
    pub pod: Option<String>,
}

impl Party {
    pub fn label(&self) -> String {
        self.pod.clone().unwrap_or_else(|| self.address.to_string())
    }
}

/// The decision in one direction.
#[derive(Default, Serialize, Deserialize)]
pub struct Ruling {
    pub verdict: Verdict,
    pub reason: String,
    /// The policy whose rule decides, and the rule's position in it, from 0.
    pub policy: Option<String>,
    pub rule: Option<usize>,
    pub kind: Option<String>,
    /// `Admin`, `NetworkPolicy` or `Baseline`.
    pub tier: Option<String>,
    pub rule_name: Option<String>,
    /// The `Pass` rules that ended a tier on the way.
    pub passed_by: Vec<String>,
    /// The enforced NetworkPolicies that isolate the pod.
    pub isolated_by: Vec<String>,
    /// Why audited policies would drop what is allowed.
    pub would_drop: Option<String>,
    /// For each policy whose isolation drops the connection, or would. The nearest comes first.
    pub misses: Vec<Miss>,
}

#[derive(Serialize, Deserialize)]
pub struct Miss {
    pub policy: String,
    pub audited: bool,
    /// The rule that comes nearest.
    pub rule: Option<usize>,
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
pub struct KernelCheck {
    /// `None` if no packet could be run, or none at a local pod that has no veth.
    pub agrees: Option<bool>,
    pub runs: Vec<TestRun>,
}

/// One packet through the program at one pod's veth.
#[derive(Serialize, Deserialize)]
pub struct TestRun {
    pub direction: String,
    pub pod: String,
    pub agrees: bool,
    pub kernel: String,
    pub model: String,
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, to, port, protocol, .. } = self;
        let audit = if self.would_drop { ", would drop" } else { "" };
        write!(f, "{}{audit}: {from} -> {to} on {port}/{protocol}", self.verdict.as_str())?;
        match &self.service {
            Some(service) => writeln!(f, " (Service {service})")?,
            None => writeln!(f)?,
        }
        for note in &self.notes {
            writeln!(f, "{}", printable(note))?;
        }
        if !self.connections.is_empty() {
            let mut table = Table::new(["DESTINATION", "DIRECTION", "AT", "VERDICT", "REASON"]);
            for Connection { source, destination, port, egress, ingress, .. } in &self.connections {
                let target = SocketAddr::new(destination.address, *port).to_string();
                egress.add_rows(&mut table, &target, "egress", source);
                ingress.add_rows(&mut table, &target, "ingress", destination);
            }
            write!(f, "\n{table}")?;
        }
        self.kernel.as_ref().map_or(Ok(()), |kernel| write!(f, "\n{kernel}"))
    }
}

impl Ruling {
    /// Why the connection is dropped or would be, in one line.
    pub fn objection(&self, direction: &str) -> String {
        let reason = self.would_drop.as_ref().unwrap_or(&self.reason);
        match self.misses.first().filter(|miss| miss.rule.is_some()) {
            Some(nearest) => format!("{direction}: {reason} ({})", nearest.reason),
            None => format!("{direction}: {reason}"),
        }
    }

    fn add_rows(&self, table: &mut Table, target: &str, direction: &str, party: &Party) {
        table.row([target, direction, &party.label(), self.verdict.as_str(), &self.reason]);
        let mut add = |verdict: &str, reason: &str| table.row(["", "", "", verdict, reason]);
        for rule in &self.passed_by {
            add("", &format!("  after the Pass of {rule}"));
        }
        if let Some(reason) = &self.would_drop {
            add("would drop", reason);
        }
        for Miss { policy, rule, reason, .. } in &self.misses {
            let rule = rule.map(|index| format!(", spec.{direction}[{index}]")).unwrap_or_default();
            add("", &format!("  {policy}{rule}: {reason}"));
        }
    }
}

impl fmt::Display for KernelCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let summary = match self.agrees {
            None if self.runs.is_empty() => {
                return writeln!(f, "The kernel was not asked: no hook on this node judges the connection.");
            }
            None => "The kernel was not asked at a pod that has no veth.",
            Some(true) => "Kernel and model agree.",
            Some(false) => "Kernel and model DISAGREE.",
        };
        let mut table = Table::new(["TEST RUN", "AT", "KERNEL", "MODEL"]);
        for TestRun { direction, pod, agrees, kernel, model } in &self.runs {
            table.row([direction.as_str(), pod, kernel, if *agrees { "the same" } else { model }]);
        }
        write!(f, "{table}\n{summary}\n")
    }
}
