//! What policies allow.

use tidegate_common::protocol::{ICMP, UDP};
use tidegate_core::model::*;
use tidegate_core::{Decision, RuleName};

use crate::fixtures::*;

const CLIENT: &str = "10.244.1.1";
const STRANGER: &str = "203.0.113.9";

#[test]
fn policies_add_up_and_the_verdict_names_its_rule() {
    let rig = with_server([
        pod("client", app_pod("client", CLIENT)),
        ingress("deny", &[]),
        ingress("peer", &[rule(&[pods_of("nobody")], &[]), rule(&[pods_of("client")], &[])]),
        ingress("port", &[rule(&[], &[tcp(80)])]),
    ]);
    assert!(rig.lets_in(STRANGER, 80) && !rig.lets_in(STRANGER, 81));
    assert_eq!(rig.decide(Direction::Egress, STRANGER, 81), Decision::NotIsolated);
    assert_eq!(rig.engine.isolating_policies(VETH, Direction::Ingress), ["deny", "peer", "port"].map(name));

    let deciding = RuleName {
        kind: PolicyKind::NetworkPolicy,
        policy: name("peer"),
        direction: Direction::Ingress,
        index: 1,
    };
    assert_eq!(rig.decide(Direction::Ingress, CLIENT, 81), Decision::Marked(deciding.id()));
    assert_eq!(rig.engine.rule(deciding.id()), Some(deciding));
}

#[test]
fn an_except_narrows_only_its_own_block() {
    let wide = block("10.0.0.0/8", &["10.1.0.0/16"]);
    let rig = with_server([
        pod("client", app_pod("client", CLIENT)),
        ingress("wide", &[rule(&[wide, block("10.1.4.0/24", &[])], &[])]),
        ingress("narrow", &[rule(&[block("10.1.2.0/24", &[]), block("::/0", &[])], &[])]),
    ]);
    let peers = [CLIENT, "10.1.2.3", "10.1.4.3", "fd00::1", "10.1.3.3", STRANGER];
    assert_eq!(peers.map(|peer| rig.lets_in(peer, 80)), [true, true, true, true, false, false]);
}

#[test]
fn a_port_name_is_resolved_at_each_destination() {
    let named = [RulePort::Named(Protocol::Tcp, "http".into())];
    let backend = |address, ports| pod(address, Pod { ports, ..app_pod("backend", address) });
    for peers in [vec![], vec![pods_of("backend")], vec![block("10.0.0.0/8", &[])]] {
        let mut rig = with_server([backend("10.0.0.1", vec![http(80)]), backend("10.0.0.2", vec![http(81)])]);
        rig.sync([egress("out", &[rule(&peers, &named)]), ingress("in", &[rule(&peers, &named)])]);
        rig.sync([backend("10.0.0.3", vec![])]);

        let open = |peer| [80, 81, 8080].map(|port| rig.lets_out(peer, port));
        assert_eq!(open("10.0.0.1"), [true, false, false]);
        assert_eq!(open("10.0.0.2"), [false, true, false]);
        assert_eq!(open("10.0.0.3"), [false; 3]);
        assert_eq!([80, 8080].map(|port| rig.lets_in("10.0.0.1", port)), [false, true]);
    }
}

#[test]
fn only_a_rule_without_ports_allows_other_protocols() {
    let every_udp_port = RulePort::Range(Protocol::Udp, 0..=65535);
    let rules = [rule(&[], &[every_udp_port]), rule(&[block("10.0.0.0/8", &[])], &[])];
    let rig = with_server([ingress("in", &rules)]);
    let allows = |peer, protocol| {
        rig.engine.tables().verdict(VETH, Direction::Ingress, ip(peer), protocol, 0) != Decision::Denied
    };
    assert!(allows(STRANGER, UDP) && !allows(STRANGER, ICMP) && !rig.lets_in(STRANGER, 53));
    assert!(allows(CLIENT, ICMP));
}

#[test]
fn an_unreadable_rule_allows_nothing() {
    let rules = [Rule { peers: Some(vec![]), ports: None }, Rule { peers: None, ports: Some(vec![]) }];
    assert!(!with_server([ingress("in", &rules)]).lets_in(STRANGER, 80));
}

#[test]
fn a_namespace_selector_follows_the_labels_and_matches_only_pods() {
    let not_banned = Requirement { key: "state".into(), operator: Operator::NotIn(vec!["banned".into()]) };
    let peer = Peer::Pods { namespaces: Some(Selector(vec![not_banned])), pods: Selector::default() };
    let mut rig = with_server([Event::Pod(Name::new("other", "client"), Some(app_pod("client", CLIENT)))]);
    rig.sync([ingress("in", &[rule(&[peer], &[])])]);
    assert!(rig.lets_in(CLIENT, 80) && !rig.lets_in(STRANGER, 80));

    let labels = [(Namespace::NAME_LABEL, "other"), ("state", "banned")].into_iter().collect();
    rig.sync([Event::Namespace("other".into(), Some(Namespace { labels }))]);
    assert!(!rig.lets_in(CLIENT, 80));
}

#[test]
fn a_reused_address_belongs_to_the_live_pod_in_either_order() {
    let old = pod("old", Pod { terminating: true, created: 9, ..app_pod("client", CLIENT) });
    let new = pod("new", app_pod("intruder", CLIENT));
    for events in [[old.clone(), new.clone()], [new, old]] {
        let mut rig = with_server([ingress("in", &[rule(&[pods_of("client")], &[])])]);
        events.into_iter().for_each(|event| _ = rig.sync([event]));
        assert!(!rig.lets_in(CLIENT, 80));
        assert_eq!(rig.sync([Event::Pod(name("old"), None)]).operations(), 0);
        assert_eq!(rig.engine.pod_at(ip(CLIENT)), Some(&name("new")));
    }
}

/// The old pod is never seen terminating.
#[test]
fn a_deletion_and_the_next_holder_of_its_address_arrive_in_either_order() {
    for (old_app, new_app) in [("client", "intruder"), ("intruder", "client")] {
        let gone = Event::Pod(name("old"), None);
        let new = pod("new", Pod { created: 1, ..app_pod(new_app, CLIENT) });
        for events in [[gone.clone(), new.clone()], [new.clone(), gone]] {
            let policy = ingress("in", &[rule(&[pods_of("client")], &[])]);
            let mut rig = with_server([pod("old", app_pod(old_app, CLIENT)), policy]);
            for event in events {
                rig.sync([event]);
                if rig.engine.pod(&name("new")).is_some() {
                    assert_eq!(rig.lets_in(CLIENT, 80), new_app == "client");
                }
            }
        }
    }
}

#[test]
fn a_pod_without_addresses_waits_for_them_at_no_cost() {
    let mut rig = Rig::new([Event::PodAddress(ip("10.244.0.2"), Some(VETH)), ingress("in", &[])]);
    let server = app_pod("server", "10.244.0.2");
    assert_eq!(rig.sync([pod("server", Pod { addresses: vec![], ..server.clone() })]).operations(), 0);
    assert_eq!((rig.engine.veth_of(&name("server")), rig.engine.pod_behind(VETH)), (None, None));

    rig.engine.observe(pod("server", server));
    assert!(!rig.engine.policy_is_settled());
    rig.store.set_fault(Some(tidegate_core::Fault::Commit));
    rig.sync([]);
    assert!(!rig.engine.policy_is_settled());
    rig.store.set_fault(None);
    rig.sync([]);
    assert!(rig.engine.policy_is_settled() && !rig.lets_in(STRANGER, 80));
    assert_eq!(rig.engine.veth_of(&name("server")), Some(VETH));
    assert_eq!(rig.engine.pod_behind(VETH), Some(&name("server")));
}
