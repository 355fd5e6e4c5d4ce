//! The history: who talked to whom, and what policy made of it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tidegate_core::connection::Verdict;
use tidegate_core::model::{Direction, DomainName};

/// Linux gives clients their ports from here on.
pub const FIRST_EPHEMERAL_PORT: u16 = 32_768;

/// The paths that were used between two times, on one node or on many.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub since: Timestamp,
    pub until: Timestamp,
    pub paths: Vec<Entry>,
    /// If there are none, no path of this period is missing.
    pub gaps: Vec<Gap>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(flatten)]
    pub path: Path,
    #[serde(flatten)]
    pub usage: Usage,
}

/// What one pod's hook saw. A connection between two pods is a path at each: egress at the client, ingress at the server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Path {
    pub client: Party,
    /// After DNAT: a backend, never a Service.
    pub server: Party,
    /// As [`crate::flows::protocol_name`] gives it.
    pub protocol: String,
    /// The server's own port, or 0 for a protocol without ports.
    pub port: u16,
    /// `NAMESPACE/NAME`, if the client asked for a Service. Only egress knows it.
    pub service: Option<String>,
    pub direction: Direction,
    pub verdict: Verdict,
    /// Why it is dropped, or would be: a label of `tidegate_drops_total`.
    pub reason: Option<String>,
    /// The rule that decided. For `would-drop`, or if no enforced policy selects the pod, it is an audited one.
    pub rule: Option<String>,
    /// That rule's policy. If no rule matched, the policies whose isolation drops the connection, or would.
    pub policies: Vec<String>,
    /// The client is the pod's own node or the pod itself, which no NetworkPolicy can deny.
    pub exempt: bool,
    /// The names that the client had learnt for an outside server, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub domains: Vec<DomainName>,
    /// It is denied, or would be, because their answers had expired.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub answer_expired: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// Since `first`: connections or, for `deny`, packets. A connection that is older than the history counts 0.
    pub count: u64,
    pub first: Timestamp,
    pub last: Timestamp,
    /// The addresses of the last connection.
    pub client_address: IpAddr,
    pub server_address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Party {
    Workload(Arc<Workload>),
    /// An address that is no pod's: one outside the cluster, or a node's. Many of them are kept as a wider block.
    Block(IpNet),
    /// A pod that was gone before the agent learnt which it was.
    UnknownPod,
}

/// The pods of one controller that policy cannot tell apart.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Workload {
    pub namespace: String,
    /// That of the controller, such as `Deployment`, or `Pod` for a pod that has none.
    pub kind: String,
    pub name: String,
    /// The pods' labels, without those that a controller makes up anew for each revision or run.
    pub labels: BTreeMap<String, String>,
    /// The container ports that have a name: each with its protocol and its number.
    pub ports: Vec<(String, String, u16)>,
}

/// A period in which paths may be missing, or counted too low.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gap {
    pub node: String,
    pub from: Timestamp,
    pub to: Timestamp,
    pub reason: String,
    /// Set if only this namespace's paths can be missing.
    pub namespace: Option<String>,
}

impl History {
    /// Adds up the histories of several nodes.
    pub fn merge(all: impl IntoIterator<Item = Self>) -> Self {
        let (mut merged, mut all_entries) = (None::<Self>, Vec::new());
        for Self { since, until, paths: entries, gaps } in all {
            let merged = merged.get_or_insert(Self { since, until, ..Self::default() });
            (merged.since, merged.until) = (merged.since.min(since), merged.until.max(until));
            merged.gaps.extend(gaps);
            all_entries.extend(entries);
        }
        name_strangers(&mut all_entries);
        let mut paths = BTreeMap::<Path, Usage>::new();
        for Entry { path, usage } in all_entries {
            paths.entry(path).and_modify(|sum| sum.add(usage)).or_insert(usage);
        }
        let paths = paths.into_iter().map(|(path, usage)| Entry { path, usage }).collect();
        Self { paths, ..merged.unwrap_or_default() }
    }
}

/// A pod that ends before its address reaches the API server is known only on its own node. Its servers' nodes have
/// the bare address, which the client's own entry for the same connection turns back into its workload.
fn name_strangers(entries: &mut [Entry]) {
    let ends = |Entry { path, usage }: &Entry| (usage.client_address, usage.server_address, path.port);
    let sent = entries
        .iter()
        .filter(|it| it.path.direction == Direction::Egress && it.path.client.workload().is_some());
    let sent = BTreeMap::from_iter(sent.map(|it| (ends(it), (it.path.client.clone(), it.usage.last))));
    for entry in
        entries.iter_mut().filter(|it| it.path.client == Party::Block(it.usage.client_address.into()))
    {
        // The nodes' clocks may differ.
        let is_same_time = |last: Timestamp| last.duration_since(entry.usage.last).as_secs().abs() <= 10;
        if let Some((client, _)) = sent.get(&ends(entry)).filter(|(_, last)| is_same_time(*last)) {
            entry.path.client = client.clone();
        }
    }
}

impl Usage {
    pub fn add(&mut self, other: Self) {
        let (count, first) = (self.count.saturating_add(other.count), self.first.min(other.first));
        *self = Self { count, first, ..if other.last >= self.last { other } else { *self } };
    }
}

impl Party {
    pub fn workload(&self) -> Option<&Workload> {
        if let Self::Workload(workload) = self { Some(workload) } else { None }
    }
}

/// A workload is written as `explain` reads it, such as `shop/deployment/web`.
impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workload(it) => write!(f, "{}/{}/{}", it.namespace, it.kind.to_lowercase(), it.name),
            Self::Block(block) if block.prefix_len() == block.max_prefix_len() => block.addr().fmt(f),
            Self::Block(block) => block.fmt(f),
            Self::UnknownPod => f.write_str("unknown pod"),
        }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, from, to, reason, namespace } = self;
        let of = namespace.as_ref().map(|it| format!(" of namespace {it}")).unwrap_or_default();
        write!(f, "the history{of} on {node} is incomplete from {from:.0} to {to:.0}: {reason}")
    }
}
