//! Large policies.

use tidegate_core::MapId;
use tidegate_core::model::*;

use crate::fixtures::*;

fn network(number: u32) -> String {
    format!("11.{}.{}", number / 250, number % 250)
}

pub fn blocks(count: u32) -> Vec<Peer> {
    (0..count).map(|number| block(&format!("{}.0/24", network(number)), &[])).collect()
}

pub fn even_ports() -> Vec<RulePort> {
    (1..=500).map(|n| tcp(2 * n)).collect()
}

#[test]
fn blocks_and_ports_add_and_do_not_multiply() {
    let rig = with_server([ingress("large", &[rule(&blocks(5000), &even_ports())])]);
    assert_eq!([MapId::PolicyPeers, MapId::PolicyRules].map(|map| rig.store.len(map)), [5000, 500]);
    for number in 0..=5000 {
        let (peer, port) = (format!("{}.1", network(number)), 2 + 2 * (number % 500) as u16);
        assert_eq!([port, port + 1].map(|port| rig.lets_in(&peer, port)), [number < 5000, false], "{peer}");
    }
}

/// Each block becomes a class of its own, which multiplies the ports of a rule that holds them all.
fn splitter(event: fn(&str, &[Rule]) -> Event) -> Event {
    event("splitter", &blocks(1100).into_iter().map(|block| rule(&[block], &[tcp(1)])).collect::<Vec<_>>())
}

fn wide() -> Event {
    ingress("wide", &[rule(&[block("11.0.0.0/8", &[])], &even_ports())])
}

#[test]
fn an_oversized_policy_allows_nothing_and_stops_no_other() {
    let mut rig = with_server([splitter(egress), wide()]);
    let reported: Vec<_> = rig.engine.oversized().map(ToString::to_string).collect();
    assert!(reported.len() == 1 && reported[0].contains("default/wide"), "{reported:?}");
    assert!(reported[0].contains("up to 550500 entries"), "{reported:?}");
    assert!(!rig.lets_in("11.0.0.1", 2) && rig.lets_out("11.0.0.1", 1));

    assert_eq!(rig.sync([ingress("small", &[rule(&[], &[tcp(81)])])]).failures, []);
    assert!(rig.lets_in("11.0.0.1", 81));

    rig.engine.retry_oversized();
    assert_eq!((rig.sync([]).operations(), rig.engine.oversized().count()), (0, 1));
    rig.restart();
    assert_eq!((rig.sync([]).operations(), rig.engine.oversized().count()), (0, 1));
}

#[test]
fn an_oversized_policy_comes_back_once_it_fits() {
    let smaller = ingress("wide", &[rule(&[block("11.0.0.0/8", &[])], &[tcp(2)])]);
    let mut rig = with_server([splitter(egress), wide()]);
    rig.sync([smaller]);
    assert!(rig.lets_in("11.0.0.1", 2) && rig.engine.oversized().next().is_none());

    rig.sync([wide()]);
    rig.sync([Event::NetworkPolicy(name("splitter"), None)]);
    rig.engine.retry_oversized();
    rig.sync([]);
    assert!(rig.lets_in("11.0.0.1", 1000) && rig.engine.oversized().next().is_none());
}
