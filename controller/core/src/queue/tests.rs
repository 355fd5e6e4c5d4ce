use std::collections::BTreeMap;

use super::unit::{TURN_WEIGHT, weight};
use super::*;
use crate::model::{EndpointSlice, Name, NetworkPolicy, Pod, Rule, Selector, Service};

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

fn running() -> Queue {
    Queue { lists: Lists::Taken, ..Queue::default() }
}

fn push(queue: &mut Queue, change: Vec<Event>) {
    queue.push(change, Instant::now());
}

fn push_each(queue: &mut Queue, events: impl IntoIterator<Item = Event>) {
    events.into_iter().for_each(|event| push(queue, vec![event]));
}

fn flood(queue: &mut Queue) {
    push_each(queue, (0..1000).map(|number| service("busy", number, 0)));
}

fn take(queue: &mut Queue) -> Vec<Event> {
    events_of(queue.take(false))
}

fn events_of(turn: Option<Turn>) -> Vec<Event> {
    turn.into_iter().flat_map(|turn| [turn.policy, turn.services]).flatten().collect()
}

#[test]
fn a_quiet_namespace_is_in_the_next_sync_and_that_is_short() {
    let mut queue = running();
    flood(&mut queue);
    push_each(&mut queue, [service("quiet", 0, 0)]);
    let turn = take(&mut queue);
    assert_eq!(turn[..3], [service("busy", 0, 0), service("quiet", 0, 0), service("busy", 1, 0)]);
    assert_eq!(turn.iter().map(weight).sum::<usize>(), TURN_WEIGHT);
}

#[test]
fn policy_goes_first_and_whole_but_starves_no_service() {
    let mut queue = running();
    flood(&mut queue);
    let pods: Vec<_> = (100..900).map(|number| pod("a", number, 0)).chain([pod("b", 0, 0)]).collect();
    push_each(&mut queue, pods.clone());
    assert_eq!(events_of(queue.take(true)), pods);
    assert!(queue.take(true).is_none());
    push_each(&mut queue, [pod("b", 0, 1)]);
    assert_eq!(take(&mut queue)[..2], [pod("b", 0, 1), service("busy", 0, 0)]);
}

fn policy(namespace: &str, rules: usize) -> Event {
    let ingress = Some(vec![Rule { peers: None, ports: None }; rules]);
    let policy = NetworkPolicy { pods: Selector::default(), ingress, egress: None, audited: false };
    Event::NetworkPolicy(Name::new(namespace, "policy"), Some(policy))
}

#[test]
fn a_light_policy_change_waits_for_one_heavy_one_at_most_and_starves_none() {
    let mut queue = running();
    push_each(&mut queue, [policy("a", 1000), policy("b", 1000), policy("c", 1), policy("d", 0)]);
    assert_eq!(take(&mut queue), [policy("c", 1), policy("d", 0)]);
    push_each(&mut queue, [policy("c", 0)]);
    assert_eq!(take(&mut queue), [policy("a", 1000)]);
    push_each(&mut queue, [policy("a", 1001)]);
    for next in [policy("c", 0), policy("b", 1000), policy("a", 1001)] {
        assert_eq!(take(&mut queue), [next]);
    }
    assert!(queue.take(false).is_none());
}

#[test]
fn a_pod_neither_passes_a_policy_nor_is_passed_by_one() {
    let mut queue = running();
    push_each(&mut queue, [policy("a", 1000), policy("b", 1000), pod("c", 0, 0), policy("a", 0)]);
    let first = take(&mut queue);
    assert!([policy("a", 1000), policy("b", 1000), pod("c", 0, 0)].iter().all(|it| first.contains(it)));
    assert_eq!(take(&mut queue), [policy("a", 0)]);
}

#[test]
fn an_object_waits_once_in_its_latest_version_and_keeps_its_place() {
    let mut queue = running();
    push_each(&mut queue, (0..=500).flat_map(|version| [service("a", 1, version), service("a", 0, version)]));
    push_each(&mut queue, [service("a", 1, 501)]);
    let gauges = |queue: &Queue| {
        let load = queue.load(Level::Service);
        [(load.waiting, load.most_waiting), (load.executing, load.most_executing)]
    };
    assert_eq!((gauges(&queue), queue.load(Level::Service).coalesced), ([(2, 2), (0, 0)], 1001));
    let turn = queue.take(false).unwrap();
    assert_eq!(turn.services, [service("a", 1, 501), service("a", 0, 500)]);
    assert_eq!((gauges(&queue), turn.waits.iter().map(|wait| wait.1).sum()), ([(0, 2), (2, 2)], 2));
    assert!(queue.take(false).is_none());
    assert_eq!(gauges(&queue), [(0, 2), (0, 2)]);
}

#[test]
fn the_slices_of_a_service_stay_together() {
    let mut queue = running();
    push_each(&mut queue, [slice("busy", "old", "web")]);
    flood(&mut queue);
    let removal = Event::EndpointSlice(Name::new("busy", "old"), None);
    push_each(&mut queue, [slice("busy", "new", "web"), removal.clone()]);
    assert_eq!(take(&mut queue)[..2], [slice("busy", "new", "web"), removal]);
}

#[test]
fn a_deleted_slice_does_not_overtake_a_replacement_that_waits_in_another_lane() {
    let mut queue = running();
    flood(&mut queue);
    push(&mut queue, vec![service("busy", 1000, 0), slice("quiet", "new", "web")]);
    let removal = Event::EndpointSlice(Name::new("quiet", "old"), None);
    push_each(&mut queue, [removal.clone()]);
    let mut turns = std::iter::repeat_with(|| take(&mut queue)).take(1000);
    assert!(turns.find(|turn| turn.contains(&removal)).unwrap().contains(&slice("quiet", "new", "web")));
}

#[test]
fn a_change_of_slices_comes_apart_by_namespace_only() {
    let mut queue = running();
    let slices = |namespace| (0..100).map(move |number| slice(namespace, &number.to_string(), "web"));
    push_each(&mut queue, (0..25).map(|number| service(&number.to_string(), 0, 0)));
    push(&mut queue, slices("a").chain(slices("b")).collect());
    assert_eq!([(); 3].map(|()| take(&mut queue).len()), [125, 100, 0]);
}

#[test]
fn policy_passes_the_lists_of_a_large_cluster_and_they_pause_no_source() {
    let mut queue = running();
    let list = |size| (0..size).map(|number| service("a", number, 0));
    push(&mut queue, list(CAPACITY).chain([pod("a", 0, 0)]).collect());
    push(&mut queue, list(CAPACITY).collect());
    assert!(!queue.is_full());
    assert_eq!(events_of(queue.take(true)), [pod("a", 0, 0)]);
    push(&mut queue, list(1000).collect());
    assert!(queue.is_full());
    assert_eq!((take(&mut queue).len(), queue.is_full()), (2 * CAPACITY + 1000, false));
}

#[test]
fn listed_comes_after_all_the_lists_and_an_empty_change_still_syncs() {
    let mut queue = Queue::default();
    flood(&mut queue);
    push_each(&mut queue, [pod("a", 0, 0)]);
    queue.push_end_of_lists();
    let turn = queue.take(false).unwrap();
    assert_eq!((turn.completes_lists, events_of(Some(turn)).len()), (true, 1001));
    push(&mut queue, Vec::new());
    let turn = queue.take(false).unwrap();
    assert_eq!((turn.completes_lists, events_of(Some(turn))), (false, vec![]));
}

/// A change's version is its number, so "in force" means that the object has that version or a later one.
#[test]
fn no_sync_splits_a_level_of_a_change_or_takes_an_object_back() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut queue = running();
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
                push(&mut queue, events);
            }
            let turn = take(&mut queue);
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

#[test]
fn a_standby_keeps_the_objects_that_exist_and_is_never_full() {
    let mut queue = Queue::for_standby();
    push(&mut queue, (0..=CAPACITY).map(|number| pod("a", number, 0)).collect());
    push_each(&mut queue, [service("a", 0, 0), service("a", 1, 0), service("a", 1, 1)]);
    push_each(&mut queue, [service("a", 0, 0).removal()]);
    assert!(!queue.is_full() && !queue.has_listed());
    queue.push_end_of_lists();
    assert!(queue.has_listed());
    let turn = queue.take(false).unwrap();
    assert_eq!((turn.policy.len(), turn.completes_lists), (CAPACITY + 1, true));
    assert_eq!(turn.services, [service("a", 1, 1)]);
    push_each(&mut queue, [service("a", 1, 1).removal()]);
    assert_eq!(take(&mut queue), [service("a", 1, 1).removal()]);
}
