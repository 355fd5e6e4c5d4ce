//! Restarts, dropped plans and leaks, across Services, policy and the node.

use tidegate_common::Interface;
use tidegate_core::model::*;
use tidegate_core::{Engine, MapId, Tables};

use crate::fixtures::*;

/// One object of every kind, with names and addresses of its own for each `round`.
fn objects(round: u8) -> Vec<Event> {
    let (id, address) = (format!("object{round}"), format!("10.244.0.{round}"));
    let balancer = Service {
        load_balancer_ips: vec![[192, 0, 2, round].into()],
        source_ranges: vec!["198.51.100.0/24".parse().unwrap()],
        external_policy: TrafficPolicy::Local,
        maglev: Some(round <= 2),
        ..cluster_ip(&format!("10.96.0.{round}"))
    };
    let veth = tidegate_common::InterfaceIndex { id: round.into() };
    let peers = [pods_of("server"), block(&format!("11.{round}.0.0/16"), &[&format!("11.{round}.1.0/24")])];
    let node = PeerNode { addresses: vec![[172, 16, 1, round].into()], ..PeerNode::default() };
    vec![
        service(&id, balancer),
        slice(&format!("{id}-1"), [endpoint(round), endpoint(254), terminating(endpoint(255))]),
        Event::Namespace(id.as_str().into(), Some(Namespace::default())),
        pod(&id, app_pod("server", &address)),
        Event::PodAddress(ip(&address), Some(veth)),
        Event::Interface(veth, Some(Interface::default())),
        Event::NodeAddress([172, 16, 0, round].into(), true),
        ingress(&id, &[rule(&peers, &[tcp(round.into())])]),
        Event::PeerNode(id.as_str().into(), Some(node)),
        audited(tiered(
            &id,
            Tier::Admin,
            1,
            &[(Action::Deny, rule(&[Peer::Nodes(Selector::default())], &[]))],
        )),
    ]
}

#[test]
fn a_restart_writes_nothing() {
    let mut rig = Rig::new([]);
    for round in (1..=5).rev() {
        rig.sync(objects(round));
    }
    assert!(MapId::ALL.iter().all(|&map| rig.store.len(map) > 0));
    rig.restart();
    assert!(rig.engine.plan().is_empty());
}

#[test]
fn the_first_plan_removes_what_nothing_asks_for() {
    let mut rig = Rig::new(objects(1));
    rig.engine = Engine::new(Default::default(), Tables::read(&rig.store).unwrap());
    assert_eq!(rig.sync([]).written.total(), 0);
    assert_eq!(MapId::ALL.map(|map| rig.store.len(map)), [0; MapId::ALL.len()]);
}

#[test]
fn a_plan_can_be_dropped_or_overtaken() {
    let mut rig = Rig::new([]);
    objects(1).into_iter().for_each(|event| rig.engine.observe(event));
    let plan = rig.engine.plan();
    assert_eq!(rig.engine.plan(), plan);

    objects(2).into_iter().for_each(|event| rig.engine.observe(event));
    rig.engine.apply(plan, &mut rig.store);
    assert_eq!(rig.engine.counts().local_pods, rig.store.len(MapId::PolicyPods));
    assert!(rig.engine.plan().is_empty());
}

/// All that the engine holds, apart from the values of its counters.
fn contents(rig: &Rig) -> String {
    format!("{:?}", rig.engine).replace(|c: char| c.is_ascii_digit(), "")
}

#[test]
fn a_hundred_thousand_services_and_policies_leave_nothing_behind() {
    const AT_ONCE: u32 = 10;
    let objects = |number: u32| {
        let (id, [_, a, b, c]) = (format!("object{number}"), number.to_be_bytes());
        let peers = [block(&format!("11.{a}.{b}.{c}/32"), &[])];
        [
            service(&id, cluster_ip(&format!("10.{}.{b}.{c}", 96 + a))),
            slice(&format!("{id}-1"), [endpoint(c)]),
            ingress(&id, &[rule(&peers, &[tcp(80)])]),
        ]
    };
    // The server's entry remembers what it was before its last change.
    let mut rig = with_server(objects(0));
    rig.sync(objects(0).map(|event| event.removal()));
    let (pristine, entries) = (contents(&rig), MapId::ALL.map(|map| rig.store.len(map)));
    // With so little room, a leak also fails a write.
    MapId::ALL.into_iter().for_each(|map| rig.store.set_capacity(map, Some(4 * AT_ONCE as usize)));
    let mut previous = Vec::new();
    for first in (0..100_000).step_by(AT_ONCE as usize) {
        let created: Vec<_> = (first..first + AT_ONCE).flat_map(objects).collect();
        let deleted =
            std::mem::replace(&mut previous, created.clone()).into_iter().map(|event| event.removal());
        deleted.chain(created).for_each(|event| rig.engine.observe(event));
        assert_eq!(rig.engine.sync(&mut rig.store).failures, []);
    }
    assert_eq!([MapId::Frontends, MapId::PolicyPeers].map(|map| rig.store.len(map)), [AT_ONCE as usize; 2]);
    rig.sync(previous.into_iter().map(|event| event.removal()));
    assert_eq!(MapId::ALL.map(|map| rig.store.len(map)), entries);
    assert_eq!(contents(&rig), pristine);
}

#[test]
fn objects_that_come_and_go_leave_nothing_behind() {
    let mut rig = Rig::new([]);
    let pristine = contents(&rig);
    for round in 1..=50 {
        rig.sync(
            objects(round).into_iter().chain(objects(round - 1).into_iter().map(|event| event.removal())),
        );
    }
    rig.sync(objects(50).into_iter().map(|event| event.removal()));
    assert_eq!(contents(&rig), pristine);
}
