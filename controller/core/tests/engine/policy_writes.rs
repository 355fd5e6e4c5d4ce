//! What policy changes cost, and what an interrupted one leaves.

use tidegate_core::model::*;
use tidegate_core::{Fault, MapId};

use crate::fixtures::*;

fn client(host: u8) -> Event {
    pod(&format!("client-{host}"), app_pod("client", &format!("10.244.1.{host}")))
}

fn from_clients(port: u16) -> Rule {
    rule(&[pods_of("client")], &[tcp(port)])
}

fn with_clients() -> Rig {
    with_server((1..=50).map(client).chain([ingress("in", &[from_clients(80)])]))
}

#[test]
fn another_replica_costs_one_write() {
    let mut rig =
        with_server([ingress("in", &[from_clients(80), rule(&[block("10.0.0.0/8", &[])], &[tcp(22)])])]);
    let first = rig.sync([client(1)]);
    assert_eq!((first.written[MapId::PolicyRules], first.operations(), first.committed), (2, 3, false));
    assert_eq!(rig.sync([client(2)]).operations(), 1);
    assert!(rig.lets_in("10.244.1.2", 80) && rig.lets_in("10.244.1.2", 22));
}

#[test]
fn a_replica_that_resolves_a_port_name_inside_a_block_needs_no_commit() {
    let ports = [tcp(22), RulePort::Named(Protocol::Tcp, "http".into())];
    let mut rig = with_server([egress("out", &[rule(&[block("10.0.0.0/8", &[])], &ports)])]);
    let report = rig.sync([pod("backend", Pod { ports: vec![http(80)], ..app_pod("backend", "10.0.0.1") })]);
    assert!(!report.committed && rig.lets_out("10.0.0.1", 22) && rig.lets_out("10.0.0.1", 80));
}

#[test]
fn a_replica_that_goes_is_deleted_and_not_written() {
    let report = with_clients().sync([Event::Pod(name("client-1"), None)]);
    assert_eq!((report.written.total(), report.puts.total(), report.deleted.total()), (0, 1, 1));
    assert!(report.committed);
}

#[test]
fn what_no_rule_in_force_reads_costs_nothing() {
    let mut rig = with_clients();
    let labels = [("app", "client"), ("version", "2")].into_iter().collect();
    let elsewhere = NetworkPolicy {
        pods: app("client"),
        ingress: Some(vec![from_clients(1)]),
        egress: None,
        audited: false,
    };
    let report = rig.sync([
        pod("client-1", Pod { labels, ..app_pod("client", "10.244.1.1") }),
        pod("bystander", app_pod("bystander", "10.244.2.1")),
        Event::NetworkPolicy(name("elsewhere"), Some(elsewhere)),
        Event::NetworkPolicy(name("in"), None),
        ingress("in", &[from_clients(80)]),
    ]);
    assert_eq!(report.operations(), 0);
}

#[test]
fn a_rule_that_matches_a_whole_class_rewrites_none_of_its_addresses() {
    let report = with_clients().sync([ingress("more", &[from_clients(443)])]);
    assert_eq!((report.written[MapId::PolicyRules], report.puts.total(), report.committed), (1, 1, true));
}

#[test]
fn entries_that_nothing_can_reach_are_deleted_without_staging() {
    let report = with_clients().sync([Event::NetworkPolicy(name("in"), None)]);
    assert_eq!((report.puts[MapId::PolicyPods], report.puts.total(), report.deleted.total()), (1, 1, 51));
}

#[test]
fn an_interrupted_plan_is_all_or_nothing_and_gives_way_to_the_next_change() {
    let version = |network, except, port| ingress("in", &[rule(&[block(network, except)], &[tcp(port)])]);
    let old = version("10.0.0.0/8", &["10.1.0.0/16"], 80);
    let interrupted = version("10.1.0.0/16", &["10.1.2.0/24"], 81);
    let last = version("10.0.0.0/7", &["10.0.0.0/9"], 80);
    let verdicts = |rig: &Rig| {
        ["10.0.0.1", "10.1.0.1", "10.1.2.1", "10.200.0.1", "11.0.0.1"]
            .map(|peer| [80, 81].map(|port| rig.lets_in(peer, port)))
    };
    let length = with_server([old.clone()]).sync([interrupted.clone()]).operations();

    for (writes, restarts) in (0..length).flat_map(|writes| [(writes, false), (writes, true)]) {
        let mut rig = with_server([old.clone()]);
        rig.store.set_fault(Some(Fault::OnceAfter(writes)));
        let report = rig.sync([interrupted.clone()]);
        let in_force = if report.committed { &interrupted } else { &old };
        assert_eq!(verdicts(&rig), verdicts(&with_server([in_force.clone()])), "after {writes} writes");

        if restarts {
            rig.restart();
        }
        rig.sync([last.clone()]);
        let fresh = with_server([last.clone()]);
        assert_eq!(verdicts(&rig), verdicts(&fresh), "after {writes} writes");
        assert_eq!(MapId::ALL.map(|map| rig.store.len(map)), MapId::ALL.map(|map| fresh.store.len(map)));
    }
}

#[test]
fn a_policy_that_did_not_fit_gives_its_room_back() {
    let mut rig = with_clients();
    rig.store.set_capacity(MapId::PolicyRules, Some(3));
    let report = rig.sync([
        ingress("large", &[rule(&[], &[tcp(2), tcp(4), tcp(6)])]),
        service("web", cluster_ip("10.96.0.1")),
    ]);
    assert_eq!(report.failures[0].to_string(), "network policy: cannot write policy_rules: the map is full");
    assert!(rig.lets_in("10.244.1.1", 80) && !rig.lets_in("10.244.1.1", 2));
    assert_eq!(report.written[MapId::Frontends], 1);

    assert_eq!(rig.sync([ingress("large", &[rule(&[], &[tcp(8)])])]).failures, []);
    assert!(rig.lets_in("10.244.1.1", 8) && !rig.lets_in("10.244.1.1", 2));
}
