//! Puts the answer of `explain` together from what was found at each target.

use std::collections::BTreeSet;

use tidegate_api::answer::{Answer, Connection, Explanation, Party};
use tidegate_api::question::Question;
use tidegate_core::connection::Verdict;
use tidegate_core::model::Name;

use crate::explainer::{Arrivals, verdict};
use crate::route::{Host, Route};
use crate::ways::Source;

/// `findings` are egress and ingress, for each of the route's targets.
pub(crate) fn assemble(
    question: &Question,
    mut route: Route,
    findings: Vec<(Explanation, Arrivals)>,
    refused: Vec<String>,
) -> Answer {
    let mut notes = std::mem::take(&mut route.notes);
    notes.extend(notes_on_ways(&findings));
    let party = |host: &Host| Party { address: host.address, pod: host.pod.as_ref().map(Name::to_string) };
    let mut connections = Vec::new();
    for (target, (egress, arrivals)) in route.targets.iter().zip(findings) {
        connections.extend(arrivals.ways.into_iter().map(|(way, ingress)| Connection {
            source: party(&route.source),
            destination: party(&target.host),
            port: target.port,
            verdict: verdict(egress.verdict == Verdict::Allow && ingress.verdict == Verdict::Allow),
            egress: egress.clone(),
            ingress,
            via: way.via.map(String::from),
            masqueraded_as: (way.source != Source::Client).then_some(way.client.address),
            node_port: route.passage.is_relayed.then(|| (route.destination, route.port).into()),
        }));
    }
    let total = connections.len();
    let denied = Vec::from_iter(connections.iter().filter(|it| it.verdict == Verdict::Deny));
    if !denied.is_empty() && denied.len() < total {
        notes.push(partly_denied(&denied, total, route.targets.len()));
    }
    notes.extend(refused);
    let is_audited = |it: &Connection| it.egress.would_drop.is_some() || it.ingress.would_drop.is_some();
    Answer {
        from: question.from.to_string(),
        to: question.to.to_string(),
        protocol: question.port.protocol.to_string(),
        port: question.port.number,
        verdict: verdict(denied.is_empty() && total > 0),
        would_drop: denied.is_empty() && connections.iter().any(is_audited),
        service: route.service.as_ref().map(Name::to_string),
        notes,
        connections,
        kernel: None,
    }
}

fn notes_on_ways(findings: &[(Explanation, Arrivals)]) -> Vec<String> {
    let all = || findings.iter().map(|(_, arrivals)| arrivals);
    let sources = BTreeSet::from_iter(all().flat_map(|it| &it.ways).map(|(way, _)| way.source));
    let note = |source| match source {
        Source::Client => None,
        Source::Routed => {
            Some("This node masquerades the client, so a backend on another node sees this node's address.")
        }
        Source::Guessed => Some(
            "A node masquerades the client. Its address below is a guess, the node's first: \
             over an overlay, the backend sees that node's tunnel address instead.",
        ),
        Source::MadeUp => Some(
            "A node whose address is not known masquerades the client. Its address below is made up, \
             which matters only to rules with address ranges.",
        ),
    };
    let mut notes = Vec::from_iter(sources.into_iter().filter_map(note).map(String::from));
    let omitted: usize = all().map(|it| it.omitted).sum();
    if omitted > 0 {
        notes.push(format!("{omitted} more ways in are left out: each is decided like one that is shown."));
    }
    notes
}

fn partly_denied(denied: &[&Connection], total: usize, backends: usize) -> String {
    let count = denied.len();
    if total == backends {
        return format!("Only {count} of {total} backends are denied: some connections work.");
    }
    let nodes = BTreeSet::from_iter(denied.iter().map(|it| it.via.as_deref().unwrap_or("another node")));
    format!("Only {count} of {total} ways are denied: some by way of {}.", Vec::from_iter(nodes).join(", "))
}
