use std::collections::BTreeMap;

use tidegate_core::model::{EndpointSlice, Event, Name, NetworkPolicy, Pod, Rule, Selector, Service};
use tokio::sync::mpsc;

use super::backlog::{Backlog, CAPACITY, TURN_WEIGHT};
use super::unit::{Level, weight};
use super::{Queue, QueueMetrics};
use tidegate_kube::Update;

fn service(namespace: &str, number: usize, version: i64) -> Event {
    let service = Service { created: version, ..Service::default() };
    Event::Service(Name::new(namespace, &number.to_string()), Some(service))
}

fn pod(namespace: &str, number: usize, version: i64) -> Event {
    Event::Pod(Name::new(namespace, &number.to_string()), Some(Pod { created: version, ..Pod::default() }))
}

fn slice(namespace: &str, name: &str, service: &str) -> Event {
    let slice = EndpointSlice { service: service.into(), ports: vec![], endpoints: vec![], trigger: None };
    Event::EndpointSlice(Name::new(namespace, name), Some(slice))
}

fn running() -> (Backlog, QueueMetrics) {
    let metrics = QueueMetrics::new().unwrap();
    (Backlog::new(true, metrics.clone()), metrics)
}

fn push_each(backlog: &mut Backlog, events: impl IntoIterator<Item = Event>) {
    events.into_iter().for_each(|event| backlog.push(Update::Changes(vec![event])));
}

fn flood(backlog: &mut Backlog) {
    push_each(backlog, (0..1000).map(|number| service("busy", number, 0)));
}

fn take(backlog: &mut Backlog) -> Vec<Event> {
    events_of(backlog.take(false))
}

fn events_of(turn: Vec<Update>) -> Vec<Event> {
    let events = |update| if let Update::Changes(events) = update { events } else { panic!("{update:?}") };
    turn.into_iter().flat_map(events).collect()
}

#[test]
fn a_quiet_namespace_is_in_the_next_sync_and_that_is_short() {
    let (mut backlog, _) = running();
    flood(&mut backlog);
    push_each(&mut backlog, [service("quiet", 0, 0)]);
    let turn = take(&mut backlog);
    assert_eq!(turn[..3], [service("busy", 0, 0), service("quiet", 0, 0), service("busy", 1, 0)]);
    assert_eq!(turn.iter().map(weight).sum::<usize>(), TURN_WEIGHT);
}

#[test]
fn policy_goes_first_and_whole_but_starves_no_service() {
    let (mut backlog, _) = running();
    flood(&mut backlog);
    let pods: Vec<_> = (100..900).map(|number| pod("a", number, 0)).chain([pod("b", 0, 0)]).collect();
    push_each(&mut backlog, pods.clone());
    assert_eq!(events_of(backlog.take(true)), pods);
    assert_eq!(backlog.take(true), []);
    push_each(&mut backlog, [pod("b", 0, 1)]);
    assert_eq!(take(&mut backlog)[..2], [pod("b", 0, 1), service("busy", 0, 0)]);
}

fn policy(namespace: &str, rules: usize) -> Event {
    let ingress = Some(vec![Rule { peers: None, ports: None }; rules]);
    let policy = NetworkPolicy { pods: Selector::default(), ingress, egress: None, audited: false };
    Event::NetworkPolicy(Name::new(namespace, "policy"), Some(policy))
}

#[test]
fn a_light_policy_change_waits_for_one_heavy_one_at_most_and_starves_none() {
    let (mut backlog, _) = running();
    push_each(&mut backlog, [policy("a", 1000), policy("b", 1000), policy("c", 1), policy("d", 0)]);
    assert_eq!(take(&mut backlog), [policy("c", 1), policy("d", 0)]);
    push_each(&mut backlog, [policy("c", 0)]);
    assert_eq!(take(&mut backlog), [policy("a", 1000)]);
    push_each(&mut backlog, [policy("a", 1001)]);
    for next in [policy("c", 0), policy("b", 1000), policy("a", 1001)] {
        assert_eq!(take(&mut backlog), [next]);
    }
    assert_eq!(backlog.take(false), []);
}

#[test]
fn a_pod_neither_passes_a_policy_nor_is_passed_by_one() {
    let (mut backlog, _) = running();
    push_each(&mut backlog, [policy("a", 1000), policy("b", 1000), pod("c", 0, 0), policy("a", 0)]);
    let first = take(&mut backlog);
    assert!([policy("a", 1000), policy("b", 1000), pod("c", 0, 0)].iter().all(|it| first.contains(it)));
    assert_eq!(take(&mut backlog), [policy("a", 0)]);
}

#[test]
fn an_object_waits_once_in_its_latest_version_and_keeps_its_place() {
    let (mut backlog, metrics) = running();
    push_each(
        &mut backlog,
        (0..=500).flat_map(|version| [service("a", 1, version), service("a", 0, version)]),
    );
    push_each(&mut backlog, [service("a", 1, 501)]);
    let level = metrics.of(Level::Service);
    let gauges = || [&level.waiting, &level.executing].map(|gauge| (gauge.now.get(), gauge.highest.get()));
    assert_eq!((gauges(), level.coalesced.get()), ([(2, 2), (0, 0)], 1001));
    assert_eq!(take(&mut backlog), [service("a", 1, 501), service("a", 0, 500)]);
    assert_eq!((gauges(), level.wait.get_sample_count()), ([(0, 2), (2, 2)], 2));
    assert_eq!(backlog.take(false), []);
    assert_eq!(gauges(), [(0, 2), (0, 2)]);
}

#[test]
fn the_slices_of_a_service_stay_together() {
    let (mut backlog, _) = running();
    push_each(&mut backlog, [slice("busy", "old", "web")]);
    flood(&mut backlog);
    let removal = Event::EndpointSlice(Name::new("busy", "old"), None);
    push_each(&mut backlog, [slice("busy", "new", "web"), removal.clone()]);
    assert_eq!(take(&mut backlog)[..2], [slice("busy", "new", "web"), removal]);
}

#[test]
fn a_deleted_slice_does_not_overtake_a_replacement_that_waits_in_another_lane() {
    let (mut backlog, _) = running();
    flood(&mut backlog);
    backlog.push(Update::Changes(vec![service("busy", 1000, 0), slice("quiet", "new", "web")]));
    let removal = Event::EndpointSlice(Name::new("quiet", "old"), None);
    push_each(&mut backlog, [removal.clone()]);
    let mut turns = std::iter::repeat_with(|| take(&mut backlog)).take(1000);
    assert!(turns.find(|turn| turn.contains(&removal)).unwrap().contains(&slice("quiet", "new", "web")));
}

#[test]
fn a_change_of_slices_comes_apart_by_namespace_only() {
    let (mut backlog, _) = running();
    let slices = |namespace| (0..100).map(move |number| slice(namespace, &number.to_string(), "web"));
    push_each(&mut backlog, (0..25).map(|number| service(&number.to_string(), 0, 0)));
    backlog.push(Update::Changes(slices("a").chain(slices("b")).collect()));
    assert_eq!([(); 3].map(|()| take(&mut backlog).len()), [125, 100, 0]);
}

#[test]
fn policy_passes_the_lists_of_a_large_cluster_and_they_pause_no_source() {
    let (mut backlog, _) = running();
    let list = |size| (0..size).map(|number| service("a", number, 0));
    backlog.push(Update::Changes(list(CAPACITY).chain([pod("a", 0, 0)]).collect()));
    backlog.push(Update::Changes(list(CAPACITY).collect()));
    assert!(!backlog.is_full());
    assert_eq!(events_of(backlog.take(true)), [pod("a", 0, 0)]);
    backlog.push(Update::Changes(list(1000).collect()));
    assert!(backlog.is_full());
    assert_eq!((take(&mut backlog).len(), backlog.is_full()), (2 * CAPACITY + 1000, false));
}

#[test]
fn listed_comes_after_all_the_lists_and_an_empty_change_still_syncs() {
    let mut backlog = Backlog::new(false, QueueMetrics::new().unwrap());
    flood(&mut backlog);
    push_each(&mut backlog, [pod("a", 0, 0)]);
    backlog.push(Update::Listed);
    let mut turn = backlog.take(false);
    assert_eq!((turn.pop(), events_of(turn).len()), (Some(Update::Listed), 1001));
    backlog.push(Update::Changes(Vec::new()));
    assert_eq!(backlog.take(false), [Update::Changes(Vec::new())]);
}

/// A change's version is its number, so "in force" means that the object has that version or a later one.
#[test]
fn no_sync_splits_a_level_of_a_change_or_takes_an_object_back() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut backlog, _) = running();
        let (mut waiting, mut in_force) = (Vec::new(), BTreeMap::new());
        let mut version = 0;
        while version < 1000 || !waiting.is_empty() {
            for _ in 0..if version < 1000 { random.usize(..200) } else { 0 } {
                version += 1;
                let size = if random.u16(..300) == 0 { 300 } else { [1, 1, 1, 1, 3][random.usize(..5)] };
                let event = |_| {
                    let make = if random.u8(..50) == 0 { pod } else { service };
                    make(["a", "b", "c"][random.usize(..3)], random.usize(..150), version)
                };
                let events: Vec<_> = (0..size).map(event).collect();
                for level in Level::ALL {
                    let part = events.iter().filter(|event| Level::of(event) == level);
                    let objects: Vec<_> = part.map(Event::object).collect();
                    waiting.extend((!objects.is_empty()).then_some((version, objects)));
                }
                backlog.push(Update::Changes(events));
            }
            let turn = take(&mut backlog);
            assert_eq!(turn.is_empty(), waiting.is_empty(), "seed {seed}");
            for event in turn {
                let (Event::Service(_, Some(Service { created, .. }))
                | Event::Pod(_, Some(Pod { created, .. }))) = event
                else {
                    panic!("{event:?}")
                };
                assert!(in_force.insert(event.object(), created) <= Some(created), "seed {seed}");
            }
            waiting.retain(|(version, objects)| {
                let done = objects.iter().filter(|object| in_force.get(*object) >= Some(version)).count();
                assert!(done == 0 || done == objects.len(), "seed {seed}: change {version} is split");
                done == 0
            });
        }
    }
}

#[tokio::test]
async fn a_full_queue_pauses_its_source_until_a_sync_makes_room() {
    let (source, updates) = mpsc::channel(1);
    let metrics = QueueMetrics::new().unwrap();
    let queue = Queue::start(updates, true, metrics.clone());
    let change = |number| Update::Changes(vec![pod("a", number, 0)]);
    source.send(Update::Changes((1..CAPACITY).map(|number| pod("b", number, 0)).collect())).await.unwrap();
    source.send(change(0)).await.unwrap();
    source.send(change(1)).await.unwrap();
    // The runtime has one thread, so the queue takes all that it will.
    tokio::task::yield_now().await;
    assert_eq!((source.capacity(), metrics.of(Level::Policy).waiting.now.get()), (0, CAPACITY as i64));
    assert!(matches!(&queue.next(false).await[..], [Update::Changes(all)] if all.len() == CAPACITY));
    assert_eq!(queue.next(false).await, [change(1)]);
}
