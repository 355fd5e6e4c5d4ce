//! The DNS traffic that a history tends to lack: TCP for a long answer, and a lookup that is rarely made.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use tidegate_api::history::{History, Party, Workload};
use tidegate_core::model::Protocol;

use super::needs::{Needs, Port};
use super::selectors::Controller;
use crate::traffic::{Link, Records};

const PORT: u16 = 53;
const NAMESPACE: &str = "kube-system";
const LABEL: (&str, &str) = ("k8s-app", "kube-dns");
/// Their backends may listen on another port.
const SERVICES: [&str; 2] = ["kube-system/kube-dns", "openshift-dns/dns-default"];

/// A server and its port.
type Resolver<'a> = (&'a Party, u16);

/// Stands in for the cluster's DNS server if the history has none.
pub(super) fn usual_server() -> Party {
    Party::Workload(Arc::new(Workload {
        namespace: NAMESPACE.into(),
        kind: "Deployment".into(),
        name: "coredns".into(),
        labels: [(LABEL.0.into(), LABEL.1.into())].into(),
        ports: Vec::new(),
    }))
}

/// Gives each client UDP and TCP to the servers it asked, or else to the cluster's. Returns the cluster's.
pub(super) fn complete<'a>(
    needs: &mut Needs<'a>,
    links: &BTreeMap<Link<'a>, Records>,
    history: &'a History,
    usual: &'a Party,
) -> &'a Party {
    let by_service = |(link, records): (&Link<'a>, &Records)| {
        let is_dns = link.protocol == "UDP" && SERVICES.iter().any(|it| records.services.contains(it));
        is_dns.then_some((link.server, link.port))
    };
    let on_other_ports: BTreeSet<Resolver> = links.iter().filter_map(by_service).collect();
    let is_lookup = |link: &Link| {
        matches!(link.protocol, "UDP" | "TCP")
            && ![link.client, link.server].contains(&&Party::UnknownPod)
            && (link.port == PORT || on_other_ports.contains(&(link.server, link.port)))
    };
    let wanted = links.iter().filter(|(_, records)| needs.is_wanted(records)).map(|(link, _)| link);
    let lookups: Vec<&Link> = wanted.filter(|link| is_lookup(link)).collect();

    let parties: BTreeSet<_> =
        history.paths.iter().flat_map(|it| [&it.path.client, &it.path.server]).collect();
    let labelled = || parties.iter().copied().find(|party| has_usual_label(party));
    let cluster =
        most_asked(&lookups, &on_other_ports).unwrap_or_else(|| (labelled().unwrap_or(usual), PORT));

    // The cluster's server does not ask itself.
    let served = lookups.iter().map(|link| link.client).chain([cluster.0]);
    let served: BTreeSet<_> = served.filter_map(Party::workload).map(Controller::of).collect();
    let is_silent = |it: &Workload| needs.is_drafted(it) && !served.contains(&Controller::of(it));
    let silent: Vec<_> =
        parties.into_iter().filter(|party| party.workload().is_some_and(is_silent)).collect();

    let seen = lookups.iter().map(|link| (link.client, (link.server, link.port)));
    for (client, (server, number)) in seen.chain(silent.into_iter().map(|client| (client, cluster))) {
        for protocol in [Protocol::Udp, Protocol::Tcp] {
            needs.allow(client, server, Port { number, protocol });
        }
    }
    cluster.0
}

fn most_asked<'a>(lookups: &[&Link<'a>], of_services: &BTreeSet<Resolver>) -> Option<Resolver<'a>> {
    let mut clients = BTreeMap::<Resolver, BTreeSet<&Party>>::new();
    for link in lookups
        .iter()
        .filter(|link| of_services.contains(&(link.server, link.port)) || serves_the_cluster(link))
    {
        clients.entry((link.server, link.port)).or_default().insert(link.client);
    }
    clients.into_iter().max_by_key(|(_, clients)| clients.len()).map(|(resolver, _)| resolver)
}

/// A public resolver, or a tenant's, is not opened to those that never asked it.
fn serves_the_cluster(link: &Link) -> bool {
    match (link.client, link.server) {
        (Party::Workload(_), Party::Workload(server)) => server.namespace == NAMESPACE,
        // NodeLocal DNSCache. A server in kube-system may forward to a cloud's link-local resolver.
        (Party::Workload(client), Party::Block(block)) => {
            client.namespace != NAMESPACE
                && matches!(block.addr(), IpAddr::V4(address) if address.is_link_local())
        }
        _ => false,
    }
}

fn has_usual_label(party: &Party) -> bool {
    party.workload().is_some_and(|it| {
        it.namespace == NAMESPACE && it.labels.get(LABEL.0).is_some_and(|value| value == LABEL.1)
    })
}
