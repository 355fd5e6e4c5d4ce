//! Which backends and flags a frontend gets.

use tidegate_common::Frontend;
use tidegate_core::MapId;
use tidegate_core::model::*;

use crate::fixtures::*;

const CLUSTER_IP: &str = "10.96.0.1";
const BALANCER: &str = "192.0.2.1";

fn balancer(external_policy: TrafficPolicy) -> Service {
    let mut service =
        Service { load_balancer_ips: vec![ip(BALANCER)], external_policy, ..cluster_ip(CLUSTER_IP) };
    service.ports[0].node_port = Some(30080);
    service
}

fn local(endpoint: Endpoint) -> Endpoint {
    Endpoint { node: "here".into(), ..endpoint }
}

fn hinted(host: u8, zone: &str, node: Option<&str>) -> Endpoint {
    let hints = Hints { zones: vec![zone.into()], nodes: node.into_iter().map(Text::from).collect() };
    Endpoint { hints: Some(hints.into()), ..endpoint(host) }
}

#[test]
fn terminating_endpoints_are_the_last_resort_of_each_set() {
    let endpoints = [local(terminating(endpoint(1))), endpoint(2)];
    let mut rig = Rig::new([service("web", balancer(TrafficPolicy::Local)), slice("web-1", endpoints)]);
    assert_eq!((rig.backends(BALANCER), rig.backends(CLUSTER_IP)), (vec![1], vec![2]));

    rig.sync([slice(
        "web-1",
        [terminating(endpoint(1)), Endpoint { serving: false, ..terminating(endpoint(2)) }],
    )]);
    assert_eq!((rig.backends(BALANCER), rig.backends(CLUSTER_IP)), (vec![], vec![1]));
}

#[test]
fn an_empty_local_set_drops_only_while_other_nodes_have_endpoints() {
    let drops = |rig: &Rig| {
        rig.engine.tables().backend_sets[&rig.frontend(BALANCER, 80).external_set].drop_when_empty
    };
    let mut rig = Rig::new([service("web", balancer(TrafficPolicy::Local)), slice("web-1", [endpoint(1)])]);
    assert_eq!(drops(&rig), 1);
    rig.sync([slice("web-1", [])]);
    assert_eq!(drops(&rig), 0);
}

#[test]
fn hints_apply_only_if_every_ready_endpoint_has_one_and_some_name_this_node() {
    let zone = |zone: &str| Event::Node(Some(Node { zone: Some(zone.into()), ..Node::default() }));
    let mut rig = Rig::new([service("web", cluster_ip(CLUSTER_IP)), zone("a")]);
    let cases: [(_, &[u8]); 4] = [
        ([hinted(1, "a", Some("there")), hinted(2, "b", Some("here"))], &[2]),
        ([hinted(1, "a", None), hinted(2, "b", Some("here"))], &[1]),
        ([hinted(1, "a", None), endpoint(2)], &[1, 2]),
        ([hinted(1, "b", None), hinted(2, "c", None)], &[1, 2]),
    ];
    for (endpoints, expected) in cases {
        rig.sync([slice("web-1", endpoints)]);
        assert_eq!(
            (rig.backends(CLUSTER_IP).as_slice(), rig.store.len(MapId::BackendMembers)),
            (expected, 2)
        );
    }
    rig.sync([zone("c")]);
    assert_eq!(rig.backends(CLUSTER_IP), [2]);
}

#[test]
fn an_address_in_two_slices_counts_once() {
    let mut rig = Rig::new([
        service("web", cluster_ip(CLUSTER_IP)),
        slice("web-1", [terminating(endpoint(1))]),
        slice("web-2", [endpoint(1), endpoint(2)]),
    ]);
    assert_eq!(rig.backends(CLUSTER_IP), [1, 2]);
    assert_eq!(rig.sync([Event::EndpointSlice(name("web-1"), None)]).operations(), 0);
}

#[test]
fn each_family_has_its_own_set() {
    let mut dual = cluster_ip(CLUSTER_IP);
    dual.families.push(Family::V6);
    dual.cluster_ips.push(ip("fd00:96::1"));
    let mut rig = Rig::new([]);
    let ipv6 = Endpoint { address: ip("fd00::2"), ..endpoint(0) };
    let report = rig.sync([service("web", dual), slice("web-4", [endpoint(1)]), slice("web-6", [ipv6])]);

    assert_eq!((rig.backends(CLUSTER_IP), rig.backends("fd00:96::1")), (vec![1], vec![2]));
    assert_eq!((report.written.total(), report.written_ipv6.total()), (8, 4));
    assert_eq!(
        Family::ALL.map(|family| rig.engine.tables().len_by_family(MapId::BackendSets, family)),
        [1, 1]
    );
    // Only IPv4 has a pod range.
    assert_eq!(rig.frontend(CLUSTER_IP, 80).flags, Frontend::MASQUERADE_OUTSIDE);
    assert_eq!(rig.frontend("fd00:96::1", 80).flags, 0);
}

#[test]
fn source_ranges_guard_the_balancer_address_alone() {
    let guarded = |range: &str| Service {
        source_ranges: vec![range.parse().unwrap()],
        ..balancer(TrafficPolicy::Cluster)
    };
    let mut rig =
        Rig::new([service("web", guarded("198.51.100.0/24")), Event::NodeAddress(ip("172.16.0.1"), true)]);
    let admits = |rig: &Rig, address, port, client| {
        let (key, _) = rig.engine.tables().frontend(ip(address), port, Protocol::Tcp).unwrap();
        rig.engine.tables().admits(&key, ip(client))
    };
    assert!(admits(&rig, BALANCER, 80, "198.51.100.9") && !admits(&rig, BALANCER, 80, "203.0.113.9"));
    assert!(admits(&rig, "172.16.0.1", 30080, "203.0.113.9"));
    assert_eq!(rig.frontend("172.16.0.1", 30080).flags, Frontend::MASQUERADE_ALL);
    assert_eq!(rig.engine.tables().frontend(ip("172.16.0.2"), 30080, Protocol::Tcp), None);

    assert_eq!(rig.sync([service("web", guarded("203.0.113.0/24"))]).operations(), 2);
    assert!(!admits(&rig, BALANCER, 80, "198.51.100.9") && admits(&rig, BALANCER, 80, "203.0.113.9"));
}

#[test]
fn addresses_of_another_family_and_unspecified_ones_are_ignored() {
    let odd = Service { external_ips: vec![ip("0.0.0.0"), ip("2001:db8::1")], ..cluster_ip(CLUSTER_IP) };
    assert_eq!(Rig::new([service("web", odd)]).store.len(MapId::Frontends), 1);
}
