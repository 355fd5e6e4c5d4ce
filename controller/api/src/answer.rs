//! The answer to `explain`.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use tidegate_core::connection::Verdict;

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub from: String,
    pub to: String,
    pub protocol: String,
    pub port: u16,
    /// For a Service, `allow` only if every backend can be reached, by every way in.
    pub verdict: Verdict,
    /// It is allowed, but would not be if audited policies were enforced.
    pub would_drop: bool,
    pub service: Option<String>,
    pub notes: Vec<String>,
    /// One for each backend of a Service and way to it, else just one.
    pub connections: Vec<Connection>,
    /// Only from a running agent, and not for a domain name that the client has yet to resolve.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<KernelCheck>,
}

#[derive(Serialize, Deserialize)]
pub struct Connection {
    pub source: Party,
    pub destination: Party,
    pub port: u16,
    pub verdict: Verdict,
    pub egress: Explanation,
    pub ingress: Explanation,
    /// The node that takes a Service's connection, if that is known.
    #[serde(default)]
    pub via: Option<String>,
    /// The address that ingress policy sees, if SNAT has replaced the client's.
    #[serde(default)]
    pub masqueraded_as: Option<IpAddr>,
    /// Another node's NodePort, which egress policy sees in place of the backend.
    #[serde(default)]
    pub node_port: Option<SocketAddr>,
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

/// The verdict in one direction, with its reasons.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Explanation {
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

#[derive(Clone, Serialize, Deserialize)]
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
    pub runs: Vec<DryRun>,
}

/// One packet through the program at one pod's veth.
#[derive(Serialize, Deserialize)]
pub struct DryRun {
    pub direction: String,
    pub pod: String,
    pub agrees: bool,
    pub kernel: String,
    pub model: String,
}
