use std::fs;
use std::path::Path;
use std::time::Duration;

use clap::Parser;
use tidegate_core::model::{Endpoint, Node, Service};
use tidegate_datapath::host::Network;

use super::*;
use crate::snapshot::file::{self, Snapshot};

fn options(state_dir: &Path, flags: &str) -> Options {
    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        options: Options,
    }
    let line = format!("tidegate --node-name node-a --state-dir {} {flags}", state_dir.display());
    Command::parse_from(line.split_whitespace()).options
}

fn slice(name: &str, endpoints: &[(&str, &str)]) -> Event {
    let endpoints = endpoints.iter().map(|&(address, node)| Endpoint {
        address: address.parse().unwrap(),
        ready: true,
        serving: true,
        terminating: false,
        node: node.into(),
        hints: None,
    });
    let slice = EndpointSlice {
        service: name.into(),
        ports: Vec::new(),
        endpoints: endpoints.collect(),
        trigger: None,
    };
    Event::EndpointSlice(Name::new("default", name), Some(slice))
}

fn service(name: &str, exists: bool) -> Event {
    Event::Service(Name::new("default", name), exists.then(Service::default))
}

/// Runs an agent's recorder through these syncs, and stops it with `unsynced` still waiting.
fn record(options: &Options, syncs: &[&[Event]], unsynced: &[Event]) -> Problems {
    let problems = Problems::default();
    let mut recorder = Recorder::start(options, problems.clone()).unwrap();
    for events in syncs {
        events.iter().for_each(|event| recorder.note(event));
        recorder.synced(&SyncReport::default(), &Topology::default(), &Tables::default());
    }
    unsynced.iter().for_each(|event| recorder.note(event));
    // Dropping it waits only so long, and a test must not depend on the disk's speed.
    recorder.writer.finish(Duration::MAX);
    problems
}

fn recorded(state_dir: &Path) -> Vec<Event> {
    Snapshot::read(state_dir).unwrap().unwrap().events
}

#[test]
fn the_file_holds_the_last_sync_and_outlives_an_agent_that_never_synced() {
    let folder = tempfile::tempdir().unwrap();
    let options = options(folder.path(), "");
    let (first, second) = ([service("a", true), service("b", true)], [service("a", false)]);
    record(&options, &[&first, &second], &[service("c", true)]);
    assert_eq!(recorded(folder.path()), [service("b", true)]);
    let list: Vec<_> = (0..3 * PART).map(|number| service(&format!("{number:04}"), true)).collect();
    record(&options, &[], &list);
    assert_eq!(recorded(folder.path()), [service("b", true)]);
    record(&options, &[&list], &[]);
    assert_eq!(recorded(folder.path()), list);
    record(&options, &[&[]], &[]);
    assert_eq!(recorded(folder.path()), []);
}

#[test]
fn the_last_api_server_stays() {
    let folder = tempfile::tempdir().unwrap();
    let up = ["kubernetes", "web"].map(|name| slice(name, &[("192.0.2.9", "")]));
    let down = ["kubernetes", "web"].map(|name| slice(name, &[]));
    record(&options(folder.path(), ""), &[&up, &down], &[]);
    assert_eq!(recorded(folder.path()), [up[0].clone(), down[1].clone()]);
}

#[test]
fn a_failed_write_is_a_problem_and_leaves_the_old_file() {
    let folder = tempfile::tempdir().unwrap();
    let options = options(folder.path(), "");
    assert_eq!(record(&options, &[&[service("a", true)]], &[]).count(), 0);
    let [_, draft, _] = file::files(folder.path());
    fs::create_dir(draft).unwrap();
    let problems = record(&options, &[&[service("b", true)]], &[]).list();
    assert!(problems.concat().starts_with("cannot write"), "{problems:?}");
    assert_eq!(recorded(folder.path()), [service("a", true)]);
}

#[test]
fn settings_come_back_unless_a_flag_says_otherwise() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--uplink a,b --source-ports 2000-3000 --cluster-cidr 10.0.0.0/8 --detect-local-mode NodeCIDR \
                 --masquerade-all --nodeport-addresses primary,10.9.0.0/16 --bind-address 192.0.2.1 --map-capacity flows=9";
    record(&options(folder.path(), &format!("{flags} --xdp native")), &[&[]], &[]);
    for (given, xdp) in [("", "native"), ("--xdp off", "off")] {
        let mut restored = options(folder.path(), given);
        read(&mut restored, Duration::MAX).unwrap();
        assert_eq!(
            format!("{restored:?}"),
            format!("{:?}", options(folder.path(), &format!("{flags} --xdp {xdp}")))
        );
    }
}

#[test]
fn only_the_nodes_own_addresses_stay_of_its_endpoints() {
    let node = Node {
        addresses: vec!["192.0.2.1".parse().unwrap()],
        pod_ranges: vec!["10.244.1.0/24".parse().unwrap()],
        ..Node::default()
    };
    let gone =
        LocalPod { address: "10.1.0.2".parse().unwrap(), veth: "veth".into(), index: 7, guarded: false };
    let header =
        Header { node: "node-a".into(), boot_id: boot_id(), local_pods: vec![gone], ..Header::default() };
    let certain = [("192.0.2.1", "node-a"), ("10.244.2.5", "")];
    let doubtful = [("10.1.0.1", "node-a"), ("10.1.0.2", ""), ("10.244.1.5", "")];
    let events = vec![Event::Node(Some(node)), slice("web", &[&certain[..], &doubtful].concat())];
    let mut snapshot = Snapshot { header, events };
    assert_eq!(drop_doubtful_endpoints(&mut snapshot, &Network::default(), &[]), doubtful.len());
    assert_eq!(snapshot.events[1], slice("web", &certain));
}
