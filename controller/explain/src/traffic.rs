//! Joins the records that the two ends of a connection leave in the history.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_api::history::{Entry, History, Party, Workload};
use tidegate_core::connection::Verdict;
use tidegate_core::model::{Direction, DomainName};

/// Connections from one party to one port of another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Link<'a> {
    pub(crate) client: &'a Party,
    pub(crate) server: &'a Party,
    pub(crate) domains: &'a [DomainName],
    pub(crate) protocol: &'a str,
    pub(crate) port: u16,
}

/// What both ends recorded of a link.
#[derive(Default)]
pub(crate) struct Records<'a> {
    egress: Counts,
    ingress: Counts,
    pub(crate) services: BTreeSet<&'a str>,
}

/// A count is `None` without a record, since a record may count 0.
#[derive(Default)]
struct Counts {
    /// Allowed or only audited.
    passed: Option<u64>,
    would_drop: Option<u64>,
    denied: Option<u64>,
    /// Packets are dropped for other reasons too, such as a Service without backends.
    denied_by_policy: bool,
}

impl Records<'_> {
    /// The connections that got through. What the client's node lets out, the server's may still deny.
    pub(crate) fn passed(&self) -> Option<u64> {
        self.ingress.passed.max(self.egress.passed.filter(|_| !self.ingress.denied_by_policy))
    }

    /// Those of [`Self::passed`] that an audited policy would drop.
    pub(crate) fn would_drop(&self) -> Option<u64> {
        self.ingress.would_drop.max(self.egress.would_drop).min(self.passed())
    }

    pub(crate) fn is_denied_by_policy(&self) -> bool {
        self.egress.denied_by_policy || self.ingress.denied_by_policy
    }

    /// Packets, each of which was dropped at one end only.
    pub(crate) fn denied(&self) -> Option<u64> {
        [self.egress.denied, self.ingress.denied].into_iter().flatten().reduce(u64::saturating_add)
    }
}

/// The links that are subject to policy. A pod that calls itself is one: its Service may lead to another replica.
pub(crate) fn links(history: &History) -> BTreeMap<Link<'_>, Records<'_>> {
    let mut links = BTreeMap::<_, Records>::new();
    for Entry { path, usage } in
        history.paths.iter().filter(|it| !it.path.exempt || it.path.client.workload().is_some())
    {
        let link = Link {
            client: &path.client,
            server: &path.server,
            domains: &path.domains,
            protocol: &path.protocol,
            port: path.port,
        };
        let records = links.entry(link).or_default();
        records.services.extend(path.service.as_deref());
        let end =
            if path.direction == Direction::Egress { &mut records.egress } else { &mut records.ingress };
        let add = |count: &mut Option<u64>| *count = Some(count.unwrap_or(0).saturating_add(usage.count));
        match path.verdict {
            Verdict::Allow => add(&mut end.passed),
            Verdict::WouldDrop => [&mut end.passed, &mut end.would_drop].into_iter().for_each(add),
            Verdict::Deny => {
                add(&mut end.denied);
                end.denied_by_policy |= path.reason.as_ref().is_none_or(|it| it.starts_with("policy_"));
            }
        }
    }
    links
}

/// Every workload at either end of any path.
pub(crate) fn workloads(history: &History) -> BTreeSet<&Workload> {
    let parties = history.paths.iter().flat_map(|entry| [&entry.path.client, &entry.path.server]);
    parties.filter_map(Party::workload).collect()
}

/// Whether `--namespace` covers it. No namespaces means all.
pub(crate) fn is_chosen(namespaces: &[String], namespace: &str) -> bool {
    namespaces.is_empty() || namespaces.iter().any(|chosen| chosen == namespace)
}

impl Link<'_> {
    /// Such as `80/TCP`, or `ICMP`.
    pub(crate) fn port_label(&self) -> String {
        if self.port == 0 { self.protocol.into() } else { format!("{}/{}", self.port, self.protocol) }
    }
}
