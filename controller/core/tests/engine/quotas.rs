//! One tenant asks for too much, and the others notice nothing.

use fastrand::Rng;
use tidegate_common::{Frontend, InterfaceIndex};
use tidegate_core::model::*;
use tidegate_core::{Engine, Fault, MapId, Quotas, Refused, Tables};

use crate::fixtures::*;
use crate::policy_size::{blocks, even_ports};

const GREEDY: &str = "greedy";

fn in_namespace(namespace: &str, mut event: Event) -> Event {
    match &mut event {
        Event::Service(name, _)
        | Event::EndpointSlice(name, _)
        | Event::Pod(name, _)
        | Event::NetworkPolicy(name, _) => name.namespace = namespace.into(),
        other => panic!("{other:?} has no namespace"),
    }
    event
}

pub fn refused(rig: &Rig, what: Refused) -> Vec<String> {
    rig.engine.refusals(what).map(|refusal| refusal.object.to_string()).collect()
}

pub fn first_reason(rig: &Rig, what: Refused) -> String {
    rig.engine.refusals(what).next().expect("nothing is refused").to_string()
}

fn quotas(edit: impl FnOnce(&mut Quotas)) -> Quotas {
    let mut quotas = Quotas::default();
    edit(&mut quotas);
    quotas
}

/// A store that holds no more than the quotas say.
fn limit(rig: &mut Rig, quotas: Quotas) {
    MapId::ALL.into_iter().for_each(|map| rig.store.set_capacity(map, Some(quotas.capacity(map))));
    rig.engine.set_quotas(quotas);
}

/// The Service `s<number>` and its slice. A higher number is a newer Service.
fn sized(namespace: &str, number: u32, ports: u16, endpoints: u32) -> [Event; 2] {
    let service = numbered_service(namespace, number, numbered_spec(number, ports));
    [service, numbered_slice(namespace, number, ports, endpoints)]
}

fn web() -> [Event; 2] {
    [service("web", cluster_ip("10.96.0.1")), slice("web-1", [endpoint(1)])]
}

#[test]
fn a_service_over_its_quota_is_refused_and_gives_back_what_it_had() {
    let mut rig = Rig::new(web());
    let alone = rig.engine.tables().clone();
    assert_eq!(rig.sync(sized(GREEDY, 1, 1000, 1100)).operations(), 0);
    let reason = first_reason(&rig, Refused::Service);
    assert!(
        reason.contains("greedy/s1") && reason.contains("2202000") && reason.ends_with("--service-quota")
    );

    rig.sync(sized(GREEDY, 1, 1000, 2));
    assert_eq!((rig.store.len(MapId::Frontends), refused(&rig, Refused::Service).len()), (1001, 0));
    let [_, grown] = sized(GREEDY, 1, 1000, 1100);
    rig.sync([grown]);
    assert_eq!(*rig.engine.tables(), alone);
    assert_eq!(rig.engine.take_turned_services(), [Name::new(GREEDY, "s1")]);
    rig.restart();
    assert_eq!((rig.sync([]).operations(), refused(&rig, Refused::Service).len()), (0, 1));
}

#[test]
fn slices_without_endpoints_count_as_work() {
    let mut rig = Rig::new(sized(GREEDY, 1, 1000, 0));
    let [_, Event::EndpointSlice(_, empty)] = sized(GREEDY, 1, 1000, 0) else { unreachable!() };
    rig.sync(
        (0..20).map(|number| Event::EndpointSlice(Name::new(GREEDY, &format!("{number}")), empty.clone())),
    );
    assert!(first_reason(&rig, Refused::Service).contains("steps"));
}

#[test]
fn a_namespace_over_its_quota_keeps_its_oldest_services() {
    let mut rig = Rig::new(web());
    limit(&mut rig, quotas(|it| it.namespace_service_entries = 3 * 22));
    rig.sync([5, 1, 4, 2, 3].into_iter().flat_map(|number| sized(GREEDY, number, 1, 10)));
    assert_eq!(refused(&rig, Refused::Service), ["greedy/s4", "greedy/s5"]);
    assert!(first_reason(&rig, Refused::Service).ends_with("--namespace-service-quota"));
    rig.sync([Event::Service(Name::new(GREEDY, "s2"), None)]);
    assert_eq!(refused(&rig, Refused::Service), ["greedy/s5"]);
    assert_eq!((rig.store.len(MapId::Frontends), rig.backends("10.96.0.1")), (4, vec![1]));
}

#[test]
fn in_a_crowded_map_the_largest_namespace_gives_way_and_a_change_still_lands() {
    let mut rig = Rig::new([]);
    limit(&mut rig, quotas(|it| it.set_capacity(MapId::BackendMembers, 80)));
    rig.sync((1..=9).flat_map(|number| sized(GREEDY, number, 1, 10)));
    assert_eq!(refused(&rig, Refused::Service), ["greedy/s8", "greedy/s9"]);
    assert!(first_reason(&rig, Refused::Service).ends_with("--map-capacity backend_members=ENTRIES"));

    let [web, _] = web();
    let newcomer = rig.sync([web, slice("web-1", (1..=10).map(endpoint))]);
    assert_eq!((newcomer.failures, refused(&rig, Refused::Service).len()), (vec![], 3));
    assert_eq!(rig.sync([slice("web-1", (11..=20).map(endpoint))]).failures, []);
    assert_eq!(rig.backends("10.96.0.1").len(), 10);
}

#[test]
fn what_a_map_holds_at_the_start_stays_though_it_leaves_no_reserve() {
    let mut rig = Rig::new((1..=8).flat_map(|number| sized(GREEDY, number, 1, 10)));
    rig.restart();
    limit(&mut rig, quotas(|it| it.set_capacity(MapId::BackendMembers, 85)));
    assert_eq!(rig.sync(sized(GREEDY, 9, 1, 10)).operations(), 0);
    assert_eq!(refused(&rig, Refused::Service), ["greedy/s9"]);
}

#[test]
fn a_service_without_room_for_its_table_is_served_at_random() {
    let hashed = |namespace, number| {
        sized(namespace, number, 1, 2).map(|mut event| {
            if let Event::Service(_, Some(service)) = &mut event {
                service.maglev = Some(true);
            }
            event
        })
    };
    let has_table =
        |rig: &Rig, host| rig.frontend(&format!("10.97.0.{host}"), 1).flags & Frontend::MAGLEV != 0;
    let mut rig = Rig::new([]);
    limit(&mut rig, quotas(|it| it.set_capacity(MapId::MaglevRows, 3 * 8)));
    assert_eq!(rig.sync((1..=4).flat_map(|number| hashed(GREEDY, number))).failures, []);
    assert_eq!(refused(&rig, Refused::MaglevTable), ["greedy/s4"]);
    assert_eq!([3, 4].map(|host| has_table(&rig, host)), [true, false]);
    assert_eq!(rig.sync([]).operations(), 0);

    rig.sync(hashed("default", 5));
    assert_eq!(rig.sync([]).failures, []);
    assert_eq!([2, 3, 5].map(|host| has_table(&rig, host)), [true, false, true]);
    assert_eq!((rig.store.len(MapId::MaglevRows), rig.store.len(MapId::Frontends)), (3 * 8, 5));
}

#[test]
fn whatever_the_history_the_same_services_are_served_and_all_fit() {
    let tight = quotas(|it| {
        (it.service_entries, it.namespace_service_entries) = (60, 150);
        it.set_capacity(MapId::BackendSlots, 120);
        it.set_capacity(MapId::Frontends, 24);
    });
    for seed in 0..40 {
        let (mut rng, mut rig) = (Rng::with_seed(seed), Rig::new([]));
        let mut fresh = Engine::new(config(), Tables::default());
        rig.engine.set_quotas(tight.clone());
        fresh.set_quotas(tight.clone());
        for _ in 0..60 {
            let number = rng.u32(..16);
            let namespace = ["a", "a", "b", "c"][number as usize % 4];
            let mut events = Vec::from(sized(namespace, number, rng.u16(1..4), rng.u32(..12)));
            events.push(Event::Service(Name::new(namespace, &format!("s{number}")), None));
            events.retain(|event| rng.u8(..4) > if matches!(event, Event::Service(_, None)) { 2 } else { 0 });
            events.iter().for_each(|event| fresh.observe(event.clone()));
            rig.sync(events);
            assert!(
                rig.store.len(MapId::BackendSlots) <= 105 && rig.store.len(MapId::Frontends) <= 21,
                "{seed}"
            );
        }
        rig.engine.retry_oversized();
        rig.sync([]);
        fresh.sync(&mut tidegate_core::MemoryStore::default());
        assert!(fresh.refusals(Refused::Service).eq(rig.engine.refusals(Refused::Service)), "seed {seed}");
        assert!(fresh.tables().frontends.keys().eq(rig.engine.tables().frontends.keys()), "seed {seed}");
    }
}

#[test]
fn a_held_failure_is_not_planned_again_until_it_is_retried() {
    let mut rig = Rig::new(web());
    rig.engine.hold_failures();
    let sync = |rig: &mut Rig, events: Vec<Event>| {
        events.into_iter().for_each(|event| rig.engine.observe(event));
        rig.engine.sync_services(&mut rig.store, usize::MAX).0.failures.len()
    };
    rig.store.set_fault(Some(Fault::Map(MapId::Frontends)));
    assert_eq!(sync(&mut rig, sized(GREEDY, 1, 1, 1).into()), 1);
    assert_eq!(sync(&mut rig, vec![slice("web-1", [endpoint(2)])]), 0);
    assert_eq!(rig.backends("10.96.0.1"), [2]);
    rig.store.set_fault(None);
    rig.engine.retry_failures();
    assert_eq!((sync(&mut rig, vec![]), rig.store.len(MapId::Frontends)), (0, 2));
}

/// Policies for a second local pod, which is in a namespace of its own.
fn greedy(policies: impl IntoIterator<Item = Event>) -> Vec<Event> {
    let events = policies.into_iter().chain([pod("server", app_pod("server", "10.244.0.9"))]);
    let veth = Event::PodAddress(ip("10.244.0.9"), Some(InterfaceIndex { id: 99 }));
    events.map(|event| in_namespace(GREEDY, event)).chain([veth]).collect()
}

fn narrow(rules: u32) -> Event {
    ingress("narrow", &Vec::from_iter(blocks(rules).into_iter().map(|it| rule(&[it], &[tcp(443)]))))
}

fn wide(name: &str, ports: usize) -> Event {
    ingress(name, &[rule(&[block("11.0.0.0/8", &[])], &even_ports()[..ports])])
}

fn is_isolated(rig: &Rig) -> bool {
    rig.engine.tables().policy_pods[&InterfaceIndex { id: 99 }].after.ingress.id != 0
}

#[test]
fn a_namespace_over_its_quota_allows_nothing_and_another_is_enforced() {
    let mut rig = with_server([ingress("own", &[rule(&[block("11.0.0.0/8", &[])], &[tcp(80)])])]);
    rig.sync(greedy((0..5).map(|number| wide(&format!("wide-{number}"), 500)).chain([narrow(1000)])));
    assert_eq!(refused(&rig, Refused::NetworkPolicy).len(), 6);
    assert!(first_reason(&rig, Refused::NetworkPolicy).ends_with("--namespace-policy-quota"));
    assert_eq!([MapId::PolicyPeers, MapId::PolicyRules].map(|map| rig.store.len(map)), [1, 1]);
    assert!(is_isolated(&rig) && rig.lets_in("11.0.0.1", 80));

    rig.sync([ingress("own", &[])]);
    assert!(!rig.lets_in("11.0.0.1", 80));
    rig.engine.set_quotas(quotas(|it| it.namespace_policy_entries = 3000));
    rig.sync(greedy([narrow(0)]));
    assert_eq!((rig.engine.oversized().count(), rig.store.len(MapId::PolicyRules)), (0, 500));
}

#[test]
fn an_audited_policy_over_the_quota_cuts_nothing_off() {
    let mut rig = with_server([wide("wide", 500)]);
    rig.sync([audited(narrow(1000))]);
    assert_eq!(refused(&rig, Refused::NetworkPolicy), ["default/narrow"]);
    assert!(rig.lets_in("11.0.0.1", 2));
}

#[test]
fn rules_that_take_few_entries_and_much_work_are_refused() {
    let everyone = vec![rule(&[anywhere("nobody")], &[tcp(80)]); 5000];
    let rig = with_server(greedy([ingress("selectors", &everyone)]));
    assert!(first_reason(&rig, Refused::NetworkPolicy).ends_with("--namespace-policy-work"));
    assert!(is_isolated(&rig) && rig.engine.rules_in_force().next().is_none());
}

#[test]
fn exceptions_hide_no_block_from_the_count() {
    let halves = ["11.0.0.0/9", "11.128.0.0/9"];
    let masked = rule(&[block("11.0.0.0/8", &halves), block("11.0.0.0/8", &[])], &even_ports());
    let rig = with_server([narrow(1000), ingress("masked", &[masked])]);
    assert_eq!(refused(&rig, Refused::NetworkPolicy), ["default/masked"]);

    let outside = rule(&[block("11.0.0.0/8", &["11.0.0.0/9"])], &even_ports());
    assert_eq!(with_server([narrow(1000), ingress("outside", &[outside])]).engine.oversized().count(), 0);
}

#[test]
fn classes_that_pods_make_count_too() {
    let apps = || (0..100).map(|number| format!("app-{number}"));
    let pods = apps().zip(1..).map(|(app, host)| pod(&app, app_pod(&app, &format!("11.0.0.{host}"))));
    let each = ingress("each", &Vec::from_iter(apps().map(|app| rule(&[pods_of(&app)], &[tcp(1)]))));
    let mut rig = with_server(pods.chain([each]));
    rig.engine.set_quotas(quotas(|it| it.namespace_policy_entries = 2000));
    rig.sync([wide("wide", 50)]);
    assert_eq!(refused(&rig, Refused::NetworkPolicy), ["default/wide"]);
    assert!(rig.lets_in("11.0.0.1", 1) && !rig.lets_in("11.0.0.1", 2));
}

#[test]
fn a_namespace_that_multiplies_anothers_rules_is_charged_and_is_retried_ever_less_often() {
    let mut rig = with_server([wide("wide", 20)]);
    rig.engine.set_quotas(quotas(|it| it.namespace_policy_entries = 2000));
    rig.sync(greedy([narrow(500)]));
    assert_eq!(refused(&rig, Refused::NetworkPolicy), ["greedy/narrow"]);
    assert!(rig.lets_in("11.0.0.1", 40));

    let mut is_tried = || {
        let before = rig.engine.rules_revision();
        rig.engine.retry_oversized();
        assert_eq!(rig.sync([]).operations(), 0);
        rig.engine.rules_revision() != before
    };
    assert_eq!(Vec::from_iter((1..=15).filter(|_| is_tried())), [1, 3, 7, 15]);

    rig.sync([wide("wide", 1)]);
    (0..16).for_each(|_| rig.engine.retry_oversized());
    rig.sync([]);
    assert_eq!(rig.engine.oversized().count(), 0);
}

#[test]
fn in_a_crowded_policy_map_the_largest_namespace_gives_way() {
    for map in [MapId::PolicyRules, MapId::PolicyPeers] {
        let mut rig = with_server([]);
        limit(&mut rig, quotas(|it| it.set_capacity(map, 200)));
        assert_eq!(rig.sync(greedy([narrow(100)])).failures, []);
        assert_eq!(rig.sync([ingress("own", &[rule(&[block("12.0.0.0/8", &[])], &[tcp(80)])])]).failures, []);
        assert_eq!(refused(&rig, Refused::NetworkPolicy), ["greedy/narrow"], "{map}");
        assert!(
            rig.lets_in("12.0.0.1", 80) && first_reason(&rig, Refused::NetworkPolicy).contains(map.name())
        );
    }
}
