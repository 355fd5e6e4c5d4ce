//! What each workload must be allowed, and what no rule can say.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_api::history::{Party, Workload};
use tidegate_core::model::{Direction, DomainName, DomainPattern, Protocol};

use super::selectors::{Controller, Selectors};
use crate::traffic::{Link, Records};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Port {
    pub(super) number: u16,
    pub(super) protocol: Protocol,
}

/// The other end of a connection, and the server's port.
#[derive(Clone, Copy)]
pub(super) struct Need<'a> {
    pub(super) peer: &'a Party,
    pub(super) port: Port,
}

pub(super) type DomainPorts<'a> = BTreeMap<&'a str, BTreeSet<Port>>;

pub(super) struct Needs<'a> {
    drafted: &'a BTreeSet<&'a str>,
    by_workload: BTreeMap<(&'a Workload, Direction), Vec<Need<'a>>>,
    /// The ports of each domain name. `None` if those servers get blocks.
    domains: Option<BTreeMap<&'a Workload, DomainPorts<'a>>>,
    /// How many paths with a name get a block.
    named_blocks: usize,
    include_denied: bool,
    inexpressible: BTreeSet<String>,
    /// Warnings about names that may have been allowed needlessly.
    doubts: BTreeSet<String>,
    denied: usize,
}

impl<'a> Needs<'a> {
    pub(super) fn of(
        links: &BTreeMap<Link<'a>, Records>,
        drafted: &'a BTreeSet<&'a str>,
        include_denied: bool,
        by_domain: bool,
    ) -> Self {
        let (by_workload, inexpressible) = Default::default();
        let mut needs = Self {
            drafted,
            by_workload,
            domains: by_domain.then(BTreeMap::new),
            named_blocks: 0,
            include_denied,
            inexpressible,
            doubts: BTreeSet::new(),
            denied: 0,
        };
        for (link, records) in links {
            let Link { client, server, .. } = *link;
            if !needs.concerns(link) {
                continue;
            }
            if !needs.is_wanted(records) {
                needs.denied += usize::from(records.is_denied_by_policy());
                continue;
            }
            let mut omit = |why| {
                let port = link.port_label();
                needs.inexpressible.insert(format!("{client} -> {server} {port} will be denied: {why}"))
            };
            match Protocol::from_name(link.protocol).filter(|_| link.port != 0) {
                _ if [client, server].contains(&&Party::UnknownPod) => {
                    _ = omit("that pod's labels are not known")
                }
                None => _ = omit("only a rule for all ports and protocols could allow it"),
                Some(protocol) => needs.allow_link(link, Port { number: link.port, protocol }),
            }
        }
        needs
    }

    pub(super) fn is_drafted(&self, workload: &Workload) -> bool {
        self.drafted.contains(workload.namespace.as_str())
    }

    pub(super) fn concerns(&self, link: &Link) -> bool {
        [link.client, link.server].into_iter().filter_map(Party::workload).any(|it| self.is_drafted(it))
    }

    pub(super) fn is_wanted(&self, records: &Records) -> bool {
        records.passed().is_some() || (self.include_denied && records.is_denied_by_policy())
    }

    /// Any of an address's names may be the one that was meant, so each is allowed. A pod can ask for `*.example.com`
    /// as it stands, which must not become a wildcard.
    fn allow_link(&mut self, link: &Link<'a>, port: Port) {
        let names = link.domains.iter().map(DomainName::as_str);
        let names =
            Vec::from_iter(names.filter(|it| !it.contains('*') && it.parse::<DomainPattern>().is_ok()));
        let is_named = !names.is_empty();
        if let Some((domains, client)) =
            self.domains.as_mut().zip(link.client.workload()).filter(|_| is_named)
        {
            self.doubts.extend((names.len() > 1).then(|| {
                let (client, names) = (link.client, names.join(", "));
                format!("{client} used an address that {names} share: each is allowed, so delete those that it does not need")
            }));
            return names.into_iter().for_each(|name| {
                _ = domains.entry(client).or_default().entry(name).or_default().insert(port)
            });
        }
        self.named_blocks += usize::from(is_named);
        self.allow(link.client, link.server, port);
    }

    pub(super) fn domains_of(&self, workload: &Workload) -> Option<&DomainPorts<'a>> {
        self.domains.as_ref()?.get(workload)
    }

    /// At both ends, though the history may have only one.
    pub(super) fn allow(&mut self, client: &'a Party, server: &'a Party, port: Port) {
        for (end, direction, peer) in
            [(client, Direction::Egress, server), (server, Direction::Ingress, client)]
        {
            if let Some(workload) = end.workload().filter(|it| self.is_drafted(it)) {
                self.by_workload.entry((workload, direction)).or_default().push(Need { peer, port });
            }
        }
    }

    pub(super) fn at(&self, workload: &'a Workload, direction: Direction) -> impl Iterator<Item = Need<'a>> {
        self.by_workload.get(&(workload, direction)).into_iter().flatten().copied()
    }

    /// A sentence for each part of the history that the policies will not allow.
    pub(super) fn omissions(&self, selectors: &Selectors) -> Vec<String> {
        let peers = self.by_workload.values().flatten().filter_map(|need| need.peer.workload());
        let involved = self
            .by_workload
            .keys()
            .map(|(workload, _)| *workload)
            .chain(peers)
            .chain(self.domains.iter().flatten().map(|(workload, _)| *workload));
        let unlabelled: BTreeSet<_> =
            involved.map(Controller::of).filter(|it| selectors.of(*it).is_none()).collect();
        let advise = |controller| {
            format!(
                "{controller} has no stable label, so its traffic will be denied: label it, and draft again"
            )
        };
        let denied = match self.denied {
            0 => None,
            1 => Some("1 denied path gets no rule; --include-denied allows it".into()),
            count => Some(format!("{count} denied paths get no rule; --include-denied allows them")),
        };
        let named = (self.named_blocks > 0).then(|| {
            "some ipBlocks are the addresses that a domain name had, and may change; --domain-names allows the names".into()
        });
        unlabelled
            .into_iter()
            .map(advise)
            .chain(denied)
            .chain(named)
            .chain(self.doubts.iter().chain(&self.inexpressible).cloned())
            .collect()
    }
}
