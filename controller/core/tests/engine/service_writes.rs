//! What Service changes cost, and what a failed write holds back.

use tidegate_core::model::*;
use tidegate_core::{Fault, MapId};

use crate::fixtures::*;

const WEB: &str = "10.96.0.1";
const SHARED: &str = "192.0.2.1";

fn web(hosts: impl IntoIterator<Item = u8>) -> [Event; 2] {
    [service("web", cluster_ip(WEB)), slice("web-1", hosts.into_iter().map(endpoint))]
}

/// `old` and `new` both list [`SHARED`], with the backends 1 and 2.
fn rivals() -> Rig {
    let rival = |address, created| Service { created, external_ips: vec![ip(SHARED)], ..cluster_ip(address) };
    Rig::new([
        service("new", rival("10.96.0.2", 20)),
        slice("new-1", [endpoint(2)]),
        service("old", rival("10.96.0.1", 10)),
        slice("old-1", [endpoint(1)]),
    ])
}

#[test]
fn one_backend_costs_the_same_at_any_size() {
    for size in [3, 200] {
        let mut rig = Rig::new(web(1..=size));
        assert_eq!(rig.sync(web((1..=size).rev())).operations(), 0, "same backends");
        assert_eq!(rig.sync(web(1..=size + 1)).operations(), 3, "joins");
        assert_eq!(rig.sync(web(2..=size + 2)).operations(), 3, "replaces");
        let draining = [terminating(endpoint(2))].into_iter().chain((3..=size + 2).map(endpoint));
        assert_eq!(rig.sync([slice("web-1", draining)]).operations(), 4, "drains");
        assert_eq!(rig.sync(web(3..=size + 2)).operations(), 1, "has drained");
        let report = rig.sync(web(3..=size + 1));
        assert_eq!((report.written.total(), report.deleted.total()), (2, 2), "leaves");
        assert_eq!(rig.backends(WEB), Vec::from_iter(3..=size + 1));
    }
}

#[test]
fn an_interrupted_update_keeps_the_backends_that_stay_and_is_finished_after_a_restart() {
    for writes in 0..8 {
        let mut rig = Rig::new(web(1..=5));
        rig.store.set_fault(Some(Fault::AlwaysAfter(writes)));
        assert_eq!(rig.sync(web([4, 5, 9])).failures.len(), 1);
        assert!([4, 5].iter().all(|host| rig.backends(WEB).contains(host)));

        rig.store.set_fault(None);
        rig.restart();
        rig.sync([]);
        assert_eq!(rig.backends(WEB), [4, 5, 9]);
        assert_eq!([MapId::BackendSlots, MapId::BackendMembers].map(|map| rig.store.len(map)), [3, 3]);
    }
}

#[test]
fn a_full_map_holds_back_only_the_service_that_needs_room() {
    let mut rig = Rig::new(web(1..=2));
    rig.store.set_capacity(MapId::BackendSlots, Some(2));
    let api = [service("api", cluster_ip("10.96.0.2")), slice("api-1", [endpoint(7)])];
    let report = rig.sync(api.into_iter().chain(web(2..=3)));

    let failures: Vec<_> = report.failures.iter().map(ToString::to_string).collect();
    assert_eq!(failures, ["Service default/api: cannot write backend_slots: the map is full"]);
    assert_eq!((rig.store.len(MapId::Frontends), rig.backends(WEB)), (1, vec![2, 3]));

    rig.store.set_capacity(MapId::BackendSlots, None);
    assert_eq!(rig.sync([]).failures, []);
    assert_eq!(rig.backends("10.96.0.2"), [7]);
}

#[test]
fn a_set_outlives_a_frontend_that_could_not_be_moved() {
    let mut rig = rivals();
    rig.store.set_fault(Some(Fault::Map(MapId::Frontends)));
    assert_eq!(rig.sync([Event::Service(name("old"), None)]).failures.len(), 2);
    assert_eq!(rig.backends(SHARED), [1]);

    rig.store.set_fault(None);
    rig.sync([]);
    assert_eq!((rig.backends(SHARED), rig.store.len(MapId::BackendSets)), (vec![2], 1));
}

#[test]
fn a_contested_frontend_goes_to_a_cluster_ip_and_else_to_the_oldest() {
    let mut rig = rivals();
    assert_eq!(rig.backends(SHARED), [1]);
    let loser = rig.engine.services().next().unwrap();
    assert_eq!((loser.name, loser.frontends.len(), loser.lost[0].winner), (&name("new"), 1, &name("old")));

    rig.sync([service("youngest", Service { created: 30, ..cluster_ip(SHARED) })]);
    let (key, _) = rig.engine.tables().frontend(ip(SHARED), 80, Protocol::Tcp).unwrap();
    assert_eq!(rig.engine.service_of(&key), Some(&name("youngest")));
}

#[test]
fn the_loser_takes_over_without_a_gap() {
    let mut rig = rivals();
    rig.engine.observe(Event::Service(name("old"), None));
    let mut tables = rig.engine.tables().clone();
    for op in rig.engine.plan().ops() {
        tables.apply(op);
        let (_, frontend) = tables.frontend(ip(SHARED), 80, Protocol::Tcp).unwrap();
        assert_eq!(tables.backends(frontend.external_set).len(), 1, "after {op:?}");
    }
    rig.sync([]);
    assert_eq!(rig.backends(SHARED), [2]);
}

#[test]
fn a_set_id_is_not_used_again() {
    let mut rig = Rig::new(web([1]));
    let first = rig.frontend(WEB, 80).external_set;
    rig.sync([Event::Service(name("web"), None)]);
    rig.sync(web([1]));
    assert_ne!(rig.frontend(WEB, 80).external_set, first);
}
