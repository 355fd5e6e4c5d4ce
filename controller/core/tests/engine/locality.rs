//! Health checks, Services without a local endpoint, and which clients count as pods.

use tidegate_common::Frontend;
use tidegate_core::model::*;
use tidegate_core::{Config, Engine, LocalDetection, Tables, Traffic};

use crate::fixtures::*;

fn local_service() -> Event {
    let (external_policy, health_check_node_port) = (TrafficPolicy::Local, Some(32000));
    service("web", Service { external_policy, health_check_node_port, ..cluster_ip("10.96.0.1") })
}

fn on(node: &str, host: u8) -> Endpoint {
    Endpoint { node: node.into(), ..endpoint(host) }
}

/// For each health check that changed, its count of endpoints.
fn changed_counts(rig: &mut Rig) -> Vec<Option<usize>> {
    let checks = rig.engine.take_changed_health_checks().into_iter();
    checks.map(|(_, check)| check.map(|check| check.local_endpoints(Family::V4))).collect()
}

#[test]
fn a_health_check_counts_distinct_ready_local_addresses_and_is_reported_only_when_it_changes() {
    let mut rig = Rig::new([
        local_service(),
        slice("web-1", [on("here", 1), on("here", 2), on("there", 3)]),
        slice("web-2", [on("here", 1), terminating(on("here", 4))]),
    ]);
    assert_eq!(changed_counts(&mut rig), [Some(2)]);
    rig.sync([slice("web-1", [on("here", 1), on("here", 2)])]);
    assert_eq!(changed_counts(&mut rig), []);
    rig.sync([slice("web-1", []), slice("web-2", [terminating(on("here", 4))])]);
    assert_eq!(changed_counts(&mut rig), [Some(0)]);
    rig.sync([Event::Service(name("web"), None)]);
    assert_eq!(changed_counts(&mut rig), [None]);
}

#[test]
fn a_port_lacks_local_endpoints_only_while_other_nodes_have_some() {
    let mut rig = Rig::new([local_service()]);
    for (event, expected) in [
        (slice("web-1", []), 0),
        (slice("web-1", [on("there", 1)]), 1),
        (slice("web-1", [on("there", 1), terminating(on("here", 2))]), 0),
        (slice("web-1", [on("there", 2)]), 1),
        (Event::Service(name("web"), None), 0),
    ] {
        rig.sync([event]);
        let count = |traffic| rig.engine.ports_without_local_endpoints(traffic, Family::V4);
        assert_eq!((count(Traffic::External), count(Traffic::Internal)), (expected, 0));
    }
}

fn detecting(local_detection: LocalDetection) -> Rig {
    let mut rig = Rig::new([]);
    let tables = Tables::read(&rig.store).unwrap();
    rig.engine = Engine::new(Config { local_detection, ..config() }, tables);
    rig.sync([service("web", cluster_ip("10.96.0.1"))]);
    rig
}

#[test]
fn node_cidr_follows_the_nodes_ranges_and_outlives_the_node() {
    let mut rig = detecting(LocalDetection::NodeCidr);
    let state = |rig: &Rig| (rig.engine.tables().pod_ranges.len(), rig.frontend("10.96.0.1", 80).flags);
    assert_eq!(state(&rig), (0, 0));
    for range in ["10.244.1.0/24", "10.244.2.0/24"] {
        rig.sync([Event::Node(Some(Node { pod_ranges: vec![range.parse().unwrap()], ..Node::default() }))]);
        assert_eq!(state(&rig), (1, Frontend::MASQUERADE_OUTSIDE));
    }
    assert_eq!(rig.sync([Event::Node(None)]).operations(), 0);
}

#[test]
fn detection_by_interface_needs_no_ranges() {
    let rig = detecting(LocalDetection::PodInterface);
    assert!(rig.engine.tables().pod_ranges.is_empty());
    assert_eq!(rig.frontend("10.96.0.1", 80).flags, Frontend::MASQUERADE_OUTSIDE | Frontend::PODS_ARE_INSIDE);
}
