//! What the engine tells people about policy.

use tidegate_common::protocol::{ICMP, TCP, UDP};
use tidegate_core::Question;
use tidegate_core::model::*;

use crate::fixtures::*;

const CLIENT: &str = "10.244.1.1";

fn question(direction: Direction, protocol: u8) -> Question {
    Question { interface: VETH, direction, peer: ip(CLIENT), protocol, port: 8081 }
}

#[test]
fn a_denial_has_its_nearest_miss() {
    let (client, other) = (&[pods_of("client")], &[pods_of("other")]);
    let metrics = RulePort::Named(Protocol::Tcp, "metrics".into());
    let http = RulePort::Named(Protocol::Tcp, "http".into());
    let holed = block("10.0.0.0/8", &["10.1.0.0/16", "10.244.0.0/16"]);
    let cases = [
        (vec![], TCP, "it has no rules for this direction"),
        (vec![rule(other, &[tcp(80)])], TCP, "neither peer nor port matches"),
        (vec![rule(other, &[tcp(80)]), rule(other, &[])], TCP, "port matches, peer is not selected"),
        (vec![rule(other, &[]), rule(client, &[http])], TCP, "peer matches, port 8081 is not listed"),
        (vec![rule(&[holed], &[])], TCP, "port matches, address is in except 10.244.0.0/16"),
        (vec![rule(client, &[metrics])], TCP, "peer matches, the destination has no port named metrics"),
        (vec![rule(client, &[tcp(8081)])], UDP, "peer matches, port 8081 is listed only for TCP"),
        (
            vec![rule(&[], &[tcp(80)])],
            ICMP,
            "peer matches, but the rule lists ports and this protocol has none",
        ),
        (
            vec![Rule { peers: Some(vec![]), ports: None }],
            TCP,
            "the rule cannot be read, so it allows nothing",
        ),
    ];
    for (rules, protocol, expected) in cases {
        let rig = with_server([pod("client", app_pod("client", CLIENT)), audited(ingress("in", &rules))]);
        let [found] = &rig.engine.isolation(&question(Direction::Ingress, protocol))[..] else { panic!() };
        assert_eq!(found.miss.as_ref().unwrap().to_string(), expected);
        assert_eq!((found.rule, found.audited), (rules.len().checked_sub(1), true));
    }
}

#[test]
fn policies_are_listed_in_the_order_in_which_they_are_tried() {
    let ports = [tcp(80), RulePort::Range(Protocol::Udp, 0..=65535), RulePort::Range(Protocol::Sctp, 5..=9)];
    let blocks = ["10.1.0.0/16"; 5].map(|network| block(network, &[]));
    let rig = with_server([
        tiered("base", Tier::Baseline, 0, &[(Action::Deny, rule(&blocks, &[]))]),
        audited(ingress("own", &[rule(&[pods_of("a"), block("10.0.0.0/8", &["10.1.0.0/16"])], &ports)])),
        tiered("admin", Tier::Admin, 9, &[(Action::Pass, rule(&[anywhere("db")], &[]))]),
        Event::NetworkPolicy(Name::new("other", "own"), Some(NetworkPolicy::default())),
    ]);
    let policies = rig.engine.policies();
    let heads: Vec<_> = policies.iter().map(|it| (it.name.to_string(), it.priority, it.audited)).collect();
    let expected = [("admin", Some(9), false), ("default/own", None, true), ("base", Some(0), false)];
    assert_eq!(heads, expected.map(|(name, priority, audited)| (name.to_string(), priority, audited)));
    assert!(policies.iter().all(|policy| policy.pods == [name("server")]));

    let rules: Vec<_> = policies.iter().flat_map(|policy| &policy.rules).collect();
    assert_eq!(
        rules.iter().map(|rule| format!("{} on {}", rule.peers, rule.ports)).collect::<Vec<_>>(),
        [
            "pods app=db in all namespaces on any",
            "pods app=a; 10.0.0.0/8 except 10.1.0.0/16 on 80/TCP, UDP, 5-9/SCTP",
            "10.1.0.0/16; 10.1.0.0/16; 10.1.0.0/16; 10.1.0.0/16 and 1 more on any",
        ]
    );
    assert!(rules.iter().all(|&rule| rig.engine.rule_view(rule.id).as_ref() == Some(rule)));
}

#[test]
fn the_revision_moves_when_a_rule_comes_or_goes() {
    let mut rig = with_server([ingress("in", &[rule(&[pods_of("client")], &[])])]);
    let revision = rig.engine.rules_revision();
    rig.sync([pod("client", app_pod("client", CLIENT))]);
    assert_eq!((rig.engine.rules_revision(), rig.engine.rules_in_force().count()), (revision, 1));
    rig.sync([Event::Pod(name("server"), None)]);
    assert!(rig.engine.rules_revision() != revision && rig.engine.rules_in_force().next().is_none());
}
