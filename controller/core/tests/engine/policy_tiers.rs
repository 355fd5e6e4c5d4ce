//! The Admin and Baseline tiers.

use tidegate_core::model::Action::{Allow, Deny, Pass};
use tidegate_core::model::Tier::{Admin, Baseline};
use tidegate_core::model::*;
use tidegate_core::{Decision, MapId};

use crate::fixtures::*;

const DB: &str = "10.244.1.1";
const STRANGER: &str = "203.0.113.9";

fn to_db(ports: &[RulePort]) -> Rule {
    rule(&[anywhere("db")], ports)
}

fn verdict(rig: &Rig, peer: &str, port: u16) -> String {
    match rig.decide(Direction::Egress, peer, port) {
        Decision::Marked(id) => format!("allowed by {}", rig.engine.rule(id).unwrap()),
        Decision::DeniedBy(id) => format!("denied by {}", rig.engine.rule(id).unwrap()),
        other => format!("{other:?}"),
    }
}

#[test]
fn admin_decides_first_and_baseline_only_without_isolation() {
    let admin = [(Allow, to_db(&[tcp(1)])), (Pass, to_db(&[tcp(2), tcp(3), tcp(4)])), (Deny, to_db(&[]))];
    let mut rig = with_server([
        pod("db", app_pod("db", DB)),
        tiered("admin", Admin, 5, &admin),
        tiered("base", Baseline, 1, &[(Pass, to_db(&[tcp(4)])), (Deny, to_db(&[]))]),
    ]);
    assert_eq!(verdict(&rig, DB, 1), "allowed by ClusterNetworkPolicy admin egress[0]");
    assert_eq!(verdict(&rig, DB, 2), "denied by ClusterNetworkPolicy base egress[1]");
    assert_eq!(verdict(&rig, DB, 5), "denied by ClusterNetworkPolicy admin egress[2]");
    assert_eq!([verdict(&rig, DB, 4), verdict(&rig, STRANGER, 2)], ["NotIsolated"; 2]);

    rig.sync([egress("own", &[rule(&[], &[tcp(2), tcp(5)])])]);
    assert_eq!(verdict(&rig, DB, 1), "allowed by ClusterNetworkPolicy admin egress[0]");
    assert_eq!(verdict(&rig, DB, 2), "allowed by default/own egress[0]");
    assert_eq!(verdict(&rig, DB, 5), "denied by ClusterNetworkPolicy admin egress[2]");
    assert_eq!([verdict(&rig, DB, 3), verdict(&rig, DB, 4)], ["Denied"; 2]);
}

#[test]
fn the_lowest_priority_comes_first_and_then_the_name() {
    let (allow, deny) = ([(Allow, Rule::default())], [(Deny, Rule::default())]);
    let mut rig = with_server([tiered("a", Admin, 2, &allow), tiered("b", Admin, 1, &deny)]);
    assert!(!rig.lets_out(STRANGER, 80) && !rig.lets_out("2001:db8::1", 80) && rig.lets_in(STRANGER, 80));
    rig.sync([tiered("a", Admin, 1, &allow)]);
    assert!(rig.lets_out(STRANGER, 80));
}

#[test]
fn a_node_peer_follows_the_nodes_labels_and_addresses() {
    let node = |role: &str, address| {
        let labels = [("app", role)].into_iter().collect();
        Event::PeerNode("n".into(), Some(PeerNode { labels, addresses: vec![ip(address), ip("fd00::9")] }))
    };
    let policy = tiered("admin", Admin, 1, &[(Deny, rule(&[Peer::Nodes(app("control"))], &[]))]);
    let open = |rig: &Rig| ["172.16.0.1", "172.16.0.2", "fd00::9"].map(|peer| rig.lets_out(peer, 80));
    let mut rig = with_server([node("control", "172.16.0.1"), policy]);
    assert_eq!(open(&rig), [false, true, false]);
    rig.sync([node("control", "172.16.0.2")]);
    assert_eq!(open(&rig), [true, false, false]);
    rig.sync([node("worker", "172.16.0.2")]);
    assert_eq!(open(&rig), [true; 3]);
}

#[test]
fn a_replica_is_one_write_and_commits_only_if_its_address_loses_something() {
    let cost = |more: &[Event]| {
        let policy = tiered("admin", Admin, 1, &[(Deny, to_db(&[tcp(22)]))]);
        let mut rig = with_server([pod("db", app_pod("db", DB)), policy].into_iter().chain(more.to_vec()));
        let report = rig.sync([pod("db-2", app_pod("db", "10.244.1.2"))]);
        assert!(!rig.lets_out("10.244.1.2", 22) && rig.lets_out("10.244.1.2", 80));
        assert_eq!(report.puts[MapId::PolicyPeers], 1);
        (report.puts.total() + report.deleted.total(), report.committed)
    };
    assert_eq!(cost(&[]), (1, true));
    assert_eq!(cost(&[egress("own", &[to_db(&[])])]), (1, false));
}

#[test]
fn a_cluster_policy_costs_nothing_until_it_selects_a_local_pod() {
    let egress = vec![OrderedRule { name: "".into(), action: Deny, rule: Rule::default() }];
    let policy = ClusterPolicy { namespaces: app("tenant"), egress, ..ClusterPolicy::default() };
    let mut rig = with_server([]);
    let report = rig.sync([Event::ClusterPolicy(PolicyKind::AdminNetworkPolicy, "a".into(), Some(policy))]);
    assert_eq!(report.operations(), 0);

    let labels = [(Namespace::NAME_LABEL, "default"), ("app", "tenant")].into_iter().collect();
    rig.sync([Event::Namespace("default".into(), Some(Namespace { labels }))]);
    assert_eq!(verdict(&rig, STRANGER, 80), "denied by AdminNetworkPolicy a egress[0]");
}
