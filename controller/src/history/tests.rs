use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use prometheus::{Registry, TextEncoder};
use tidegate_api::history::{Entry, History, Party, Path, Usage, Workload};
use tidegate_common::{InterfaceIndex, protocol};
use tidegate_core::connection::{Connection, State, Verdict};
use tidegate_core::model::{Direction, Event, Name, Pod};
use tidegate_core::{Config, Decision, Engine, Tables};
use tidegate_datapath::bpf::Sighting;

use super::file::{self, Checkpoint};
use super::store::{MOST_ADDRESSES, RETENTION};
use super::*;
use crate::metrics::WorkloadMetrics;

const HOUR: i64 = 3600;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

fn workload(namespace: &str, name: &str) -> Party {
    let (namespace, labels) = (namespace.into(), [("app".into(), name.into())].into());
    Party::Workload(Arc::new(Workload {
        namespace,
        kind: "Deployment".into(),
        name: name.into(),
        labels,
        ports: vec![],
    }))
}

fn entry(client: Party, server: Party, port: u16, second: i64) -> Entry {
    let path = Path {
        domains: Vec::new(),
        answer_expired: false,
        client,
        server,
        protocol: "TCP".into(),
        port,
        service: None,
        direction: Direction::Ingress,
        verdict: Verdict::Allow,
        reason: None,
        rule: None,
        policies: vec![],
        exempt: false,
    };
    let [client_address, server_address] = ["10.0.0.1", "10.0.0.2"].map(|it| it.parse().unwrap());
    Entry {
        path,
        usage: Usage { count: 1, first: at(second), last: at(second), client_address, server_address },
    }
}

fn in_shop(port: u16, second: i64) -> Entry {
    entry(workload("shop", "web"), workload("shop", "db"), port, second)
}

fn last(store: &Store, seconds: i64, now: i64) -> History {
    store.history(SignedDuration::from_secs(seconds), at(now))
}

fn ports(history: &History) -> Vec<u16> {
    history.paths.iter().map(|it| it.path.port).collect()
}

#[test]
fn a_path_adds_up_and_stays_for_a_day_after_its_last_use() {
    let mut store = Store::new("a", at(0));
    assert_eq!(
        [in_shop(1, 10), in_shop(2, 20), in_shop(1, HOUR)].map(|it| store.add(it)),
        [true, true, false]
    );
    let recent = last(&store, 60, HOUR + 1);
    assert_eq!((ports(&recent), &recent.gaps[..]), (vec![1], &[][..]));
    let Usage { count, first, last: latest, .. } = recent.paths[0].usage;
    assert_eq!((count, first, latest), (2, at(10), at(HOUR)));
    assert_eq!(last(&store, 2 * HOUR, HOUR).gaps[0].to, at(0), "it had not begun");

    let day = RETENTION.as_secs();
    store.expire(at(day + 20));
    assert_eq!(ports(&last(&store, day, day + 20)), [1, 2]);
    store.expire(at(day + 21));
    assert_eq!(ports(&last(&store, i64::MAX, day + 21)), [1]);
    assert_eq!([day, day + 1].map(|seconds| last(&store, seconds, day + 21).gaps.len()), [0, 1]);
    store.expire(at(2 * day));
    assert_eq!(store.bytes(), 0);
}

#[test]
fn a_scan_loses_only_its_own_paths_and_that_is_a_gap() {
    const LIMIT: usize = 100_000;
    let mut store = Store::new("a", at(0)).with_limit(LIMIT);
    store.add(in_shop(80, 1));
    store.add(entry(workload("rogue", "job"), workload("shop", "db"), 80, 1));
    for port in 1000..3000 {
        let mut scan = entry(workload("rogue", "job"), workload("shop", "db"), port, port.into());
        scan.path.verdict = Verdict::Deny;
        store.add(scan);
        assert!(store.bytes() <= LIMIT);
    }
    let history = last(&store, 3000, 3000);
    let ports = ports(&history);
    assert_eq!(ports.iter().filter(|&&port| port == 80).count(), 2);
    assert!(ports.contains(&2999) && !ports.contains(&1000));
    let [gap] = &history.gaps[..] else { panic!("{:?}", history.gaps) };
    assert_eq!((gap.namespace.as_deref(), gap.from), (Some("rogue"), at(1000)));

    let folder = tempfile::tempdir().unwrap();
    file::write(folder.path(), &store, Checkpoint { saved: at(0), is_last: true, lost: 0 }).unwrap();
    assert!(fs::metadata(&file::files(folder.path())[0]).unwrap().len() < LIMIT as u64);
}

#[test]
fn many_outside_clients_become_subnets_and_then_one_block() {
    let mut store = Store::new("a", at(0));
    let client = |number: usize| IpAddr::from(Ipv4Addr::from_bits(0x0b00_0001 + ((number as u32) << 8)));
    for number in (0..4 * MOST_ADDRESSES).chain([0]) {
        store.add(entry(Party::Block(client(number).into()), workload("shop", "web"), 80, 1));
    }
    let history = last(&store, 1, 1);
    let with_length = |length| {
        let is_so_long =
            |it: &&Entry| matches!(it.path.client, Party::Block(block) if block.prefix_len() == length);
        let counts =
            Vec::from_iter(history.paths.iter().filter(is_so_long).map(|it| it.usage.count as usize));
        (counts.len(), counts.iter().sum())
    };
    let most = MOST_ADDRESSES;
    assert_eq!([32, 24, 0].map(with_length), [(most, most + 1), (most, most), (1, 2 * most)]);
}

#[test]
fn a_scan_of_other_ports_widens_no_client() {
    let (mut store, client) = (Store::new("a", at(0)), |text: &str| Party::Block(text.parse().unwrap()));
    for port in 1..=3 * MOST_ADDRESSES as u16 {
        store.add(entry(client("192.0.2.7/32"), workload("shop", "db"), port, 1));
    }
    store.add(entry(client("198.51.100.1/32"), workload("shop", "db"), 5432, 2));
    assert_eq!(last(&store, 0, 2).paths[0].path.client, client("198.51.100.1/32"));
}

#[test]
fn gaps_stay_few_and_still_cover_every_loss() {
    let mut store = Store::new("a", at(0));
    (0..1000).for_each(|it| store.add_gap(at(it * 1000), at(it * 1000), "lost", Some(format!("n{it}"))));
    assert!(store.gaps.len() < 100);
    for second in (0..1000).map(|it| it * 1000) {
        let is_its = |namespace: &String| *namespace == format!("n{}", second / 1000);
        assert!(store.gaps.iter().any(|it| (it.from..=it.to).contains(&at(second)) && it.namespace.as_ref().is_none_or(is_its)));
    }
}

#[test]
fn the_file_gives_the_history_back_and_a_damaged_one_is_set_aside() {
    let (folder, mut store) = (tempfile::tempdir().unwrap(), Store::new("a", at(0)));
    assert!(file::read(folder.path(), "a").unwrap().is_none());
    store.add(in_shop(1, 5));
    store.add(entry(Party::Block("192.0.2.0/24".parse().unwrap()), workload("a\nb", "c"), 2, 6));
    store.add_gap(at(1), at(2), "lost", None);
    let checkpoint = Checkpoint { saved: at(7), is_last: true, lost: 3 };
    file::write(folder.path(), &store, checkpoint).unwrap();
    let (read, found) = file::read(folder.path(), "a").unwrap().unwrap();
    assert_eq!((last(&read, 9, 9), found), (last(&store, 9, 9), checkpoint));

    let [path, _, aside] = file::files(folder.path());
    let text = fs::read_to_string(&path).unwrap();
    let without_last = text.trim_end().rsplit_once('\n').unwrap().0;
    for (damaged, cause) in [
        (without_last, "1 of its 2 paths"),
        (&text[..text.len() - 9], "line 3"),
        (&text.replace("\"version\":1", "\"version\":2"), "version 2"),
        ("", "empty"),
    ] {
        fs::write(&path, damaged).unwrap();
        let error = format!("{:#}", file::read(folder.path(), "a").err().unwrap());
        assert!(error.contains(cause), "{error}");
        assert_eq!((path.exists(), fs::read_to_string(&aside).unwrap().as_str()), (false, damaged));
    }
}

#[test]
fn an_address_is_named_for_the_pod_that_had_it_then() {
    let (client, server) = ("10.0.0.1".parse::<IpAddr>().unwrap(), "10.0.0.2".parse::<IpAddr>().unwrap());
    let pod = |owner: &str, run: &str| {
        let labels = [("app", owner), ("job-name", run), ("controller-uid", run)].into_iter().collect();
        let mut pod = Pod { labels, addresses: vec![client], ..Pod::default() };
        pod.set_owner("CronJob", owner);
        pod
    };
    let seen = |second| {
        let (client, server) = (SocketAddr::new(client, 0), SocketAddr::new(server, 80));
        let connection = Connection {
            protocol: protocol::TCP,
            client,
            destination: server,
            server,
            pod: Some((InterfaceIndex { id: 7 }, Direction::Ingress)),
            state: State::New,
            marks: 0,
            decision: Decision::NotIsolated,
            audited: None,
            is_spoofed: false,
            is_exempt: false,
            is_picked_up: false,
        };
        Sighting { connection, dropped: None, count: 1, first: second, last: second }
    };
    let (mut engine, mut departures) =
        (Engine::new(Config::default(), Tables::default()), Departures::default());
    departures.note(&Name::new("shop", "backup-1"), &pod("backup", "1"), None, at(10));
    let name = |engine: &Engine, second| Namer::new(engine, &departures).name(&seen(second), at(0)).unwrap();
    let before = name(&engine, 10).path;
    assert_eq!((before.client.to_string(), before.server), ("shop/cronjob/backup".into(), Party::UnknownPod));
    assert_eq!(before.client.workload().unwrap().labels, [("app".into(), "backup".into())].into());

    let again = |engine: &Engine, mut entry: Entry| {
        Namer::new(engine, &departures).name_again(&mut entry);
        entry.path.client.to_string()
    };
    let after = name(&engine, 11);
    assert_eq!(after.path.client, Party::Block(client.into()));
    assert_eq!(again(&engine, after.clone()), "shop/cronjob/backup");
    engine.observe(Event::Pod(Name::new("shop", "report-2"), Some(pod("report", "2"))));
    assert_eq!(again(&engine, after), "shop/cronjob/report");
    assert_eq!(
        [8, 9].map(|it| name(&engine, it).path.client.to_string()),
        ["shop/cronjob/backup", "shop/cronjob/report"]
    );

    let picked_up = |ports: [u16; 2]| {
        let mut it = seen(20);
        it.connection.is_picked_up = true;
        it.connection.client.set_port(ports[0]);
        it.connection.server.set_port(ports[1]);
        Vec::from_iter(Namer::new(&engine, &departures).name_open(&[it], at(0)).iter().map(|it| it.path.port))
    };
    assert_eq!([[40_000, 80], [80, 40_000]].map(picked_up), [[80], [80]]);
    assert_eq!(picked_up([40_000, 50_051]), [50_051, 40_000]);
}

#[test]
fn a_pod_that_only_its_own_node_knew_is_named_in_a_merged_history() {
    let mut sent = in_shop(80, 100);
    sent.path.direction = Direction::Egress;
    let stranger =
        |second| entry(Party::Block(sent.usage.client_address.into()), workload("shop", "db"), 80, second);
    let of = |entry| History { paths: vec![entry], ..History::default() };
    let client = |second| {
        History::merge([of(sent.clone()), of(stranger(second))])
            .paths
            .iter()
            .map(|it| it.path.client.to_string())
            .min()
    };
    assert_eq!([101, HOUR].map(client), ["shop/deployment/web", "10.0.0.1"].map(|it| Some(it.into())));
}

#[test]
fn drops_have_a_bounded_number_of_series_and_still_add_up() {
    let registry = Registry::new();
    let metrics = WorkloadMetrics::new(&registry).unwrap();
    let drop_at = |namespace: &str, name: usize| {
        let mut denied = entry(Party::UnknownPod, workload(namespace, &name.to_string()), 80, 0);
        denied.path.verdict = Verdict::Deny;
        metrics.count(&denied, at(0));
    };
    (0..1000).for_each(|name| drop_at("rogue", name));
    drop_at("shop", 1);
    (0..1000).for_each(|namespace| drop_at(&namespace.to_string(), 0));
    let series = || {
        let text = TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
        Vec::from_iter(
            text.lines().filter(|it| it.starts_with("tidegate_workload_drops_total")).map(String::from),
        )
    };
    let total: u64 =
        series().iter().map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum();
    assert_eq!((series().len(), total), (202, 2001));
    assert!(series().iter().any(|line| line.ends_with("workload=\"1\",workload_namespace=\"shop\"} 1")));
    metrics.expire(at(2 * HOUR));
    assert_eq!(series().len(), 2);
}
