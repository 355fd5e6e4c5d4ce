//! What namespaces can do to each other by way of the classes and addresses that they share.

use std::collections::BTreeMap;

use fastrand::Rng;
use tidegate_common::InterfaceIndex;
use tidegate_core::model::*;
use tidegate_core::{Engine, MapId, MemoryStore, Quotas, Refused, Tables};

use crate::fixtures::*;
use crate::policy_size::blocks;
use crate::quotas::{first_reason, refused};

fn ports(count: u16) -> Vec<RulePort> {
    (1..=count).map(|n| tcp(2 * n)).collect()
}

fn far(ns: &str, app: &str, host: u32) -> Event {
    Event::Pod(Name::new(ns, &format!("p{host}")), Some(app_pod(app, &at(0x0af4_0000, host))))
}

fn local(ns: &str, app: &str, host: u32) -> [Event; 2] {
    [far(ns, app, host), Event::PodAddress(ip(&at(0x0af4_0000, host)), Some(InterfaceIndex { id: host }))]
}

fn np(ns: &str, name: &str, pods: Selector, ingress: Option<Vec<Rule>>, egress: Option<Vec<Rule>>) -> Event {
    Event::NetworkPolicy(Name::new(ns, name), Some(NetworkPolicy { pods, ingress, egress, audited: false }))
}

fn all_in(ns: &str, name: &str, rules: Vec<Rule>) -> Event {
    np(ns, name, Selector::default(), Some(rules), None)
}

fn narrow(count: u32) -> Vec<Rule> {
    blocks(count).into_iter().map(|it| rule(&[it], &[tcp(443)])).collect()
}

/// Local pods that each have a policy of their own.
fn apps(ns: &str, count: u32, first: u32) -> Vec<Event> {
    (0..count)
        .flat_map(|n| {
            let name = format!("a{n}");
            let own = np(ns, &name, app(&name), None, Some(vec![rule(&[], &[tcp(9000 + n as u16)])]));
            local(ns, &name, first + n).into_iter().chain([own])
        })
        .collect()
}

/// Lowers the quota, so that a namespace may cause at most 8,000 entries together with others.
fn tighten(rig: &mut Rig) {
    let mut quotas = Quotas::default();
    quotas.namespace_policy_entries = 2000;
    rig.engine.set_quotas(quotas);
}

#[test]
fn of_two_like_factors_the_newcomer_is_refused_also_after_a_restart() {
    let everywhere = || vec![rule(&[block("0.0.0.0/0", &[])], &ports(100))];
    for [first, second] in [[narrow(150), everywhere()], [everywhere(), narrow(90)]] {
        let mut rig = Rig::new(local("old", "x", 10).into_iter().chain(local("new", "x", 11)));
        tighten(&mut rig);
        rig.sync([all_in("old", "first", first)]);
        rig.sync([all_in("new", "second", second)]);
        assert_eq!(refused(&rig, Refused::NetworkPolicy), ["new/second"]);
        rig.restart();
        tighten(&mut rig);
        assert_eq!(rig.sync([]).operations(), 0);
        assert_eq!(refused(&rig, Refused::NetworkPolicy), ["new/second"]);
    }
}

#[test]
fn a_namespace_that_multiplies_a_cluster_policy_is_charged_however_small_its_factor() {
    let mut rig = with_server(apps("greedy", 20, 100));
    tighten(&mut rig);
    let mut admin =
        tiered("admin", Tier::Admin, 1, &[(Action::Deny, rule(&[block("0.0.0.0/0", &[])], &ports(20)))]);
    if let Event::ClusterPolicy(_, _, Some(policy)) = &mut admin {
        policy.pods = Selector::default();
    }
    rig.sync([admin]);
    let more = (0..20).map(|n| np("greedy", &format!("in{n}"), app(&format!("a{n}")), Some(narrow(5)), None));
    rig.sync(more.chain([ingress("deny", &[])]));
    assert!(refused(&rig, Refused::NetworkPolicy).is_empty());
    rig.sync([np("greedy", "narrow", app("a0"), Some(narrow(50)), None)]);
    assert!(refused(&rig, Refused::NetworkPolicy).contains(&"greedy/narrow".into()));
    assert!(!rig.lets_in("9.9.9.9", 81) && rig.store.len(MapId::PolicyRules) < 8000);
}

#[test]
fn repeated_blocks_count_as_work() {
    let mut peers = blocks(3000);
    peers.extend(vec![block("11.0.0.0/8", &[]); 3000]);
    let rig = with_server([ingress("repeats", &[rule(&peers, &[tcp(1)])])]);
    assert!(first_reason(&rig, Refused::NetworkPolicy).ends_with("--namespace-policy-work"));
}

#[test]
fn a_namespace_refused_for_its_pods_comes_back_when_they_go() {
    let mut rig = with_server((0..1000).map(|n| far("default", "batch", 1000 + n)));
    let mut quotas = Quotas::default();
    quotas.namespace_policy_work = 1000;
    rig.engine.set_quotas(quotas);
    rig.sync([ingress("many", &[rule(&vec![pods_of("client"); 10], &[tcp(80)])])]);
    assert_eq!(refused(&rig, Refused::NetworkPolicy), ["default/many"]);
    rig.sync((0..1000).map(|n| Event::Pod(name(&format!("p{}", 1000 + n)), None)));
    rig.engine.retry_oversized();
    rig.sync([]);
    assert_eq!(rig.engine.oversized().count(), 0);
}

#[test]
fn endpoints_that_a_local_policy_leaves_out_count_as_work() {
    let service = numbered_service(
        "greedy",
        1,
        Service { internal_policy: TrafficPolicy::Local, ..numbered_spec(1, 1000) },
    );
    let rig = Rig::new([service, numbered_slice("greedy", 1, 1000, 1000)]);
    assert!(first_reason(&rig, Refused::Service).contains("steps"));
}

#[test]
fn a_refused_service_keeps_its_cluster_ip_from_others() {
    let rival = Service { external_ips: vec![ip("10.97.0.1")], ..numbered_spec(2, 1) };
    let mut rig =
        Rig::new([numbered_service("owner", 1, numbered_spec(1, 70)), numbered_service("greedy", 2, rival)]);
    let holder = |rig: &Rig| {
        let (key, _) = rig.engine.tables().frontend(ip("10.97.0.1"), 1, Protocol::Tcp)?;
        Some(rig.engine.service_of(&key).map_or(String::new(), ToString::to_string))
    };
    assert_eq!(holder(&rig).as_deref(), Some("owner/s1"));
    rig.sync([numbered_slice("owner", 1, 70, 1000)]);
    assert_eq!(holder(&rig), None);
    rig.sync([Event::Service(Name::new("owner", "s1"), None)]);
    assert_eq!(holder(&rig).as_deref(), Some("greedy/s2"));
}

#[test]
fn a_random_history_under_tight_quotas_opens_nothing_and_ends_as_a_fresh_start() {
    let mut tight = Quotas::default();
    (tight.service_entries, tight.namespace_service_entries) = (2100, 120);
    (tight.namespace_policy_entries, tight.namespace_policy_work) = (24, 9000);
    for (map, size) in [
        (MapId::BackendSlots, 100),
        (MapId::Frontends, 32),
        (MapId::MaglevRows, 16),
        (MapId::PolicyRules, 70),
        (MapId::PolicyPeers, 16),
    ] {
        tight.set_capacity(map, size);
    }
    let nets = [
        "0.0.0.0/0",
        "10.244.0.0/16",
        "10.244.0.8/29",
        "11.0.0.0/8",
        "11.0.1.0/24",
        "11.0.2.0/24",
        "11.1.0.0/16",
    ];
    let (mut differing, mut seen) = (Vec::new(), [0; 3]);
    for seed in 0..15 {
        let mut rng = Rng::with_seed(seed);
        let [mut engine, mut fresh, mut free] = [(); 3].map(|()| Engine::new(config(), Tables::default()));
        let [mut store, mut free_store] = [(); 2].map(|()| MemoryStore::default());
        engine.set_quotas(tight.clone());
        engine.hold_failures();
        fresh.set_quotas(tight.clone());
        let mut routes: BTreeMap<Name, Service> = BTreeMap::new();
        let verdicts = |engine: &Engine| {
            let mut all = Vec::new();
            for id in 1..10 {
                for direction in [Direction::Ingress, Direction::Egress] {
                    for peer in [
                        "9.9.9.9",
                        "11.0.1.1",
                        "11.0.2.1",
                        "11.1.0.1",
                        "10.244.0.3",
                        "10.244.0.9",
                        "10.244.0.12",
                    ] {
                        for port in [2, 6, 8080] {
                            all.push(
                                engine
                                    .tables()
                                    .verdict(InterfaceIndex { id }, direction, ip(peer), 6, port)
                                    .allows(),
                            );
                        }
                    }
                }
            }
            all
        };
        for step in 0..120 {
            let (n, ns) = (rng.u32(1..14), ["a", "b", "c"][rng.usize(..3)]);
            let (home, label) = (["a", "b", "c"][n as usize % 3], ["x", "y", "z"][rng.usize(..3)]);
            let rules = |rng: &mut Rng| {
                let one = |rng: &mut Rng| {
                    let peers = Vec::from_iter((0..rng.u8(..3)).map(|_| match rng.u8(..6) {
                        0 => pods_of(["x", "y"][rng.usize(..2)]),
                        1 => anywhere(["x", "z"][rng.usize(..2)]),
                        2 => block(nets[0], &[nets[rng.usize(1..7)]]),
                        _ => block(nets[rng.usize(..7)], &[]),
                    }));
                    let mut listed = ports(rng.u16(..5));
                    listed.extend((rng.u8(..5) == 0).then(|| RulePort::Named(Protocol::Tcp, "http".into())));
                    rule(&peers, &listed)
                };
                rng.bool().then(|| Vec::from_iter((0..rng.u8(..4)).map(|_| one(rng))))
            };
            let events = match rng.u8(..13) {
                0 | 1 if n < 10 => local(home, label, n).into(),
                0 | 1 => {
                    let pod =
                        Pod { ports: vec![http(8080)], ..app_pod(label, &at(0x0af4_0000, rng.u32(8..14))) };
                    vec![Event::Pod(Name::new(home, &format!("p{n}")), Some(pod))]
                }
                2 => vec![Event::Pod(Name::new(home, &format!("p{n}")), None)],
                3..=5 => {
                    let pods = if rng.bool() { app(label) } else { Selector::default() };
                    let event = np(ns, &format!("n{}", n % 4), pods, rules(&mut rng), rules(&mut rng));
                    vec![if rng.u8(..5) == 0 { audited(event) } else { event }]
                }
                6 => vec![Event::NetworkPolicy(Name::new(ns, &format!("n{}", n % 4)), None)],
                7..=9 => {
                    let mut service = numbered_spec(n, rng.u16(1..4));
                    service.maglev = Some(rng.u8(..6) == 0);
                    service.external_ips.extend(rng.bool().then(|| ip(&at(0x0a61_0000, rng.u32(1..5)))));
                    vec![numbered_service(home, n, service)]
                }
                10 | 11 => vec![numbered_slice(home, n, 3, rng.u32(..10))],
                _ => vec![Event::Service(Name::new(home, &format!("s{n}")), None)],
            };
            let mut note = |name: &Name, old: Option<&Service>, new: Option<&Service>| {
                assert_eq!(routes.get(name), old, "routes: seed {seed} step {step}");
                match new {
                    Some(new) => routes.insert(name.clone(), new.clone()),
                    None => routes.remove(name),
                };
            };
            for event in events {
                fresh.observe(event.clone());
                if let Event::Service(name, _) = &event {
                    let old = engine.served(name).cloned();
                    engine.observe(event.clone());
                    note(name, old.as_ref(), engine.served(name));
                } else {
                    engine.observe(event.clone());
                    if !matches!(event, Event::EndpointSlice(..)) {
                        free.observe(event);
                    }
                }
            }
            let is_end = step >= 119;
            for _ in 0..if is_end { 40 } else { rng.u8(..2) } {
                if is_end || rng.u8(..8) == 0 {
                    engine.retry_oversized();
                }
                assert_eq!(engine.sync_policy(&mut store).failures, []);
                engine.sync_services(&mut store, if is_end { usize::MAX } else { rng.usize(1..30) });
                for name in engine.take_turned_services() {
                    let (service, served) = (engine.service(&name), engine.served(&name));
                    note(&name, service.filter(|_| served.is_none()), served);
                }
                assert!(store.len(MapId::PolicyRules) <= 35, "seed {seed} step {step}");
                if !is_end {
                    free.sync(&mut free_store);
                    assert!(
                        verdicts(&engine).iter().zip(verdicts(&free)).all(|(it, free)| !it || free),
                        "open: {seed} {step}"
                    );
                }
            }
        }
        fresh.sync(&mut MemoryStore::default());
        let names =
            |engine: &Engine, what| Vec::from_iter(engine.refusals(what).map(|it| it.object.to_string()));
        for (place, &what) in Refused::ALL.iter().enumerate() {
            seen[place] += names(&engine, what).len();
            if names(&engine, what) != names(&fresh, what) {
                differing.push(format!(
                    "seed {seed} {what:?}: {:?}, fresh {:?}",
                    names(&engine, what),
                    names(&fresh, what)
                ));
            }
        }
        if names(&engine, Refused::NetworkPolicy) == names(&fresh, Refused::NetworkPolicy) {
            assert!(verdicts(&engine) == verdicts(&fresh), "verdicts: seed {seed}");
        }
        for map in [
            MapId::Frontends,
            MapId::BackendSets,
            MapId::BackendSlots,
            MapId::BackendMembers,
            MapId::MaglevRows,
        ] {
            assert_eq!(engine.tables().len(map), fresh.tables().len(map), "seed {seed} {map}");
        }
        assert!(routes.iter().all(|(name, it)| fresh.served(name) == Some(it)), "seed {seed}");
    }
    assert!(seen.iter().all(|&count| count > 0) && differing.is_empty(), "{seen:?} {differing:#?}");
}
