use tidegate_core::{Config, Engine, MemoryStore, Tables};
use tidegate_kube::manifests;

use super::*;

/// Never edit it: nodes have such files on their disks.
const VERSION_1: &str = include_str!("version-1.txt");

/// What [`VERSION_1`] stands for.
const OBJECTS: &str = "
apiVersion: v1
kind: Node
metadata: {name: node-a, labels: {topology.kubernetes.io/zone: east}}
spec: {podCIDRs: [10.244.1.0/24]}
status: {addresses: [{type: InternalIP, address: 192.0.2.1}]}
---
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: web, creationTimestamp: '2026-01-01T00:00:00Z'}
spec:
  type: LoadBalancer
  ipFamilyPolicy: RequireDualStack
  clusterIP: 10.96.0.10
  clusterIPs: [10.96.0.10, 'fd00::10']
  externalIPs: [198.51.100.1]
  loadBalancerSourceRanges: [192.0.2.0/24]
  internalTrafficPolicy: Local
  externalTrafficPolicy: Local
  sessionAffinity: ClientIP
  sessionAffinityConfig: {clientIP: {timeoutSeconds: 60}}
  ports:
    - {name: a, port: 80, nodePort: 30080}
    - {name: b, port: 53, nodePort: 30053, protocol: UDP}
    - {name: c, port: 9, nodePort: 30009, protocol: SCTP}
status: {loadBalancer: {ingress: [{ip: 203.0.113.1}]}}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {namespace: shop, name: web-1, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{name: a, port: 8080}]
endpoints:
  - {addresses: [10.244.1.5], nodeName: node-a, hints: {forZones: [{name: east}], forNodes: [{name: node-a}]}}
  - {addresses: [10.244.2.5]}
  - {addresses: [10.244.2.6], conditions: {ready: false, serving: true, terminating: true}}
  - {addresses: [10.244.2.7], conditions: {ready: false, serving: false}}
";

fn version_1() -> Snapshot {
    Snapshot::parse(VERSION_1.as_bytes()).unwrap()
}

fn body() -> &'static str {
    &VERSION_1[..VERSION_1.len() - checksum_line(0).len()]
}

fn sealed(body: &[u8]) -> Vec<u8> {
    [body, checksum_line(crc32fast::hash(body)).as_bytes()].concat()
}

fn flaw(bytes: &[u8]) -> String {
    Snapshot::parse(bytes).unwrap_err().to_string()
}

#[test]
fn a_file_of_version_1_means_what_it_always_did() {
    let loaded = manifests::parse("objects", OBJECTS.as_bytes(), "node-a");
    assert_eq!(loaded.problems, []);
    let wanted: Vec<_> = loaded.events.iter().filter(|event| !matches!(event, Event::PeerNode(..))).collect();
    let events = version_1().events;
    assert_eq!(events.len(), wanted.len());
    wanted.into_iter().for_each(|event| assert!(events.contains(event), "{event:?} is not in {events:?}"));
}

#[test]
fn writing_gives_version_1_and_leaves_no_draft() {
    let (folder, Snapshot { header, events }) = (tempfile::tempdir().unwrap(), version_1());
    assert!(Snapshot::read(folder.path()).unwrap().is_none());
    let lines: Vec<_> = events.into_iter().map(|event| Record::of(event, "node-a").unwrap().line()).collect();
    write(folder.path(), &header, lines.iter().map(AsRef::as_ref)).unwrap();
    assert_eq!(fs::read_to_string(path(folder.path())).unwrap(), VERSION_1);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn every_cut_and_every_flipped_bit_is_noticed() {
    let whole = VERSION_1.as_bytes();
    for position in 0..whole.len() {
        assert!(matches!(Snapshot::parse(&whole[..position]), Err(Flaw::Torn)), "cut at {position}");
        for bit in 0..8 {
            let mut bytes = whole.to_vec();
            bytes[position] ^= 1 << bit;
            assert!(Snapshot::parse(&bytes).is_err(), "bit {bit} of byte {position}");
        }
    }
}

#[test]
fn each_flaw_has_its_name() {
    assert_eq!(flaw(b"apiVersion: v1\n"), "is no snapshot of Tidegate's");
    assert!(flaw(b"tidegate-snapshot 2\nanything").starts_with("has version 2"));
    assert!(flaw(&sealed(b"tidegate-snapshot 1\n")).starts_with("is malformed in line 2"));
    assert!(flaw(&sealed(body().replace("8080", "80800").as_bytes())).starts_with("is malformed in line 5"));

    let folder = tempfile::tempdir().unwrap();
    nix::unistd::mkfifo(&path(folder.path()), nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert!(matches!(Snapshot::read(folder.path()), Err(Flaw::NoSnapshot)));
}

#[test]
fn a_field_from_a_later_release_is_passed_over() {
    let later = body().replace(r#""created""#, r#""new":[1],"created""#);
    assert_eq!(Snapshot::parse(&sealed(later.as_bytes())).unwrap(), version_1());
}

#[test]
fn it_serves_its_own_node_for_a_limited_time() {
    let snapshot = version_1();
    let written = snapshot.header.written_at;
    for (name, now) in [("node-a", written + 60), ("host-a", written), ("node-a", 0)] {
        snapshot.check(name, now, 60).unwrap();
    }
    assert!(matches!(snapshot.check("node-b", written, 60), Err(Flaw::Foreign { .. })));
    assert!(matches!(snapshot.check("node-a", written + 61, 60), Err(Flaw::Stale { age: 61, limit: 60 })));
}

/// Changes a byte, or takes a word or a line and drops it, repeats it or puts another in its place.
fn mutate(body: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    const ODD: [&str; 12] = [
        "",
        "0",
        "65535",
        "-1",
        "4294967295",
        "null",
        "0.0.0.0",
        "::",
        "::ffff:10.96.0.10",
        "10.0.0.1/0",
        "::/0",
        "[]",
    ];
    let ends: &[u8] = if random.u8(..5) == 0 { b"\n" } else { b"\",[]{}" };
    let mut pieces: Vec<Vec<u8>> = body.split_inclusive(|byte| ends.contains(byte)).map(Vec::from).collect();
    let (chosen, other) = (random.usize(..pieces.len()), pieces[random.usize(..pieces.len())].clone());
    let piece = &mut pieces[chosen];
    let (position, last) = (random.usize(..piece.len()), piece.len() - 1);
    match random.u8(..6) {
        0 => piece[position] = random.u8(..),
        1 => piece[position] = random.digit(10) as u8,
        2 => piece.clear(),
        3 => piece.extend(other),
        4 => *piece = other,
        _ => {
            drop(piece.splice(
                usize::from(piece[0] == b':').min(last)..last,
                ODD[random.usize(..ODD.len())].bytes(),
            ))
        }
    }
    pieces.concat()
}

/// The checksum is made right again, or it would stop every case. `TIDEGATE_CASES` multiplies their number.
#[test]
fn whatever_the_reader_accepts_can_be_written_to_the_maps() {
    let cases = 3000 * std::env::var("TIDEGATE_CASES").map_or(1, |factor| factor.parse().unwrap());
    let mut accepted = 0;
    for seed in 0..cases {
        let mut random = fastrand::Rng::with_seed(seed);
        let mutant =
            (0..random.u8(1..4)).fold(body().as_bytes().to_vec(), |body, _| mutate(&body, &mut random));
        let Ok(snapshot) = Snapshot::parse(&sealed(&mutant)) else { continue };
        accepted += 1;
        let config = Config { node_name: "node-a".into(), ..Config::default() };
        let (mut engine, mut store) = (Engine::new(config, Tables::default()), MemoryStore::default());
        snapshot.events.into_iter().for_each(|event| engine.observe(event));
        assert_eq!(engine.sync(&mut store).failures, [], "seed {seed}");
        assert_eq!(engine.sync(&mut store).operations(), 0, "seed {seed}");
    }
    assert!(accepted > cases / 20 && accepted < cases / 2, "{accepted} of {cases} were accepted");
}
