//! Histories, and the parts to make them of.

use std::net::Ipv4Addr;
use std::sync::Arc;

use jiff::Timestamp;
use tidegate_api::history::{Entry, Gap, History, Party, Path, Usage, Workload};
use tidegate_core::connection::Verdict;
use tidegate_core::model::Direction;

/// Tries to end a comment, a string or an element.
pub const HOSTILE: &str =
    "a\n---\nkind: Pod\r\u{85}\u{2028}\0\u{ffff}\"]; x -> y [\\\" </title></svg><script>&amp;]]> #: '\\";

pub fn labelled(namespace: &str, name: &str, labels: &[(&str, &str)]) -> Party {
    let labels = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
    let (namespace, kind, name) = (namespace.into(), "Deployment".into(), name.into());
    Party::Workload(Arc::new(Workload { namespace, kind, name, labels, ports: Vec::new() }))
}

pub fn app(namespace: &str, name: &str) -> Party {
    labelled(namespace, name, &[("app", name)])
}

pub fn coredns() -> Party {
    labelled("kube-system", "coredns", &[("k8s-app", "kube-dns")])
}

pub fn block(cidr: &str) -> Party {
    Party::Block(cidr.parse().unwrap())
}

/// One end's record of 10 connections. `port` is such as `80/TCP`.
pub fn record(client: &Party, server: &Party, port: &str, direction: Direction, verdict: Verdict) -> Entry {
    let (port, protocol) = port.split_once('/').unwrap();
    let reason = (verdict != Verdict::Allow).then(|| format!("policy_{}", direction.as_str()));
    let path = Path {
        domains: Vec::new(),
        answer_expired: false,
        client: client.clone(),
        server: server.clone(),
        protocol: protocol.into(),
        port: port.parse().unwrap(),
        service: None,
        direction,
        verdict,
        reason,
        rule: None,
        policies: Vec::new(),
        exempt: false,
    };
    let (time, address) = (Timestamp::UNIX_EPOCH, Ipv4Addr::UNSPECIFIED.into());
    let usage =
        Usage { count: 10, first: time, last: time, client_address: address, server_address: address };
    Entry { path, usage }
}

/// The records of each end that is a pod. The last of them gives the verdict.
pub fn ends(client: &Party, server: &Party, port: &str, verdict: Verdict) -> Vec<Entry> {
    let egress = |verdict| record(client, server, port, Direction::Egress, verdict);
    let ingress = record(client, server, port, Direction::Ingress, verdict);
    match (client.workload(), server.workload()) {
        (Some(_), Some(_)) => vec![egress(Verdict::Allow), ingress],
        (Some(_), None) => vec![egress(verdict)],
        _ => vec![ingress],
    }
}

pub fn allowed(client: &Party, server: &Party, port: &str) -> Vec<Entry> {
    ends(client, server, port, Verdict::Allow)
}

pub fn history(paths: impl IntoIterator<Item = Vec<Entry>>) -> History {
    let (since, until) = ("2026-01-01T00:00:00Z".parse().unwrap(), "2026-01-02T00:00:00Z".parse().unwrap());
    History { since, until, paths: paths.into_iter().flatten().collect(), gaps: Vec::new() }
}

pub fn gap(reason: &str) -> Gap {
    let (from, to) = ("2026-01-01T09:00:00Z".parse().unwrap(), "2026-01-01T09:02:00Z".parse().unwrap());
    Gap { node: "node-2".into(), from, to, reason: reason.into(), namespace: None }
}

/// Ten workloads.
pub fn shop() -> History {
    let all = ["frontend", "checkout", "cart", "catalog", "payment", "shipping", "recommend", "redis"];
    let all = all.map(|name| app("shop", name));
    let [frontend, checkout, cart, catalog, payment, shipping, recommend, redis] = &all;
    let gateway = app("edge", "gateway");
    let calls = [
        allowed(&block("203.0.113.0/24"), &gateway, "8443/TCP"),
        allowed(&gateway, frontend, "8080/TCP"),
        allowed(frontend, checkout, "5050/TCP"),
        allowed(frontend, cart, "7070/TCP"),
        allowed(frontend, catalog, "3550/TCP"),
        allowed(frontend, recommend, "8080/TCP"),
        allowed(recommend, catalog, "3550/TCP"),
        allowed(checkout, cart, "7070/TCP"),
        allowed(checkout, payment, "50051/TCP"),
        ends(checkout, shipping, "50051/TCP", Verdict::WouldDrop),
        allowed(cart, redis, "6379/TCP"),
        ends(recommend, redis, "6379/TCP", Verdict::Deny),
        allowed(payment, &block("198.51.100.7/32"), "443/TCP"),
    ];
    let lookups = all[..7].iter().chain([&gateway]).map(|client| allowed(client, &coredns(), "53/UDP"));
    History { gaps: vec![gap("the agent was stopped")], ..history(calls.into_iter().chain(lookups)) }
}

/// Workloads that each call up to `calls` later ones, mostly in their own namespace. All ask DNS and are scraped.
pub fn cluster(namespaces: usize, size: usize, calls: usize) -> History {
    let mut random = fastrand::Rng::with_seed(1);
    let workload = |index: usize| app(&format!("team-{:02}", index / size), &format!("service-{index}"));
    let all: Vec<_> = (0..namespaces * size).map(workload).collect();
    let (dns, prometheus) = (coredns(), app("monitoring", "prometheus"));
    let mut paths = Vec::new();
    for (index, client) in all.iter().enumerate() {
        paths.extend([allowed(client, &dns, "53/UDP"), allowed(&prometheus, client, "9090/TCP")]);
        let later = index + 1..(index / size + 1) * size;
        for _ in 0..random.usize(1..=calls).min(later.len()) {
            let server =
                if random.u8(..10) == 0 { random.usize(..all.len()) } else { random.usize(later.clone()) };
            let verdict = [Verdict::Deny, Verdict::WouldDrop].get(random.usize(..40)).copied();
            paths.push(ends(client, &all[server], "8080/TCP", verdict.unwrap_or(Verdict::Allow)));
        }
    }
    history(paths)
}
