//! Checks the loaded programs against a corpus of cases with known verdicts:
//!
//!     cargo test -p tidegate-packets --test corpus -- --corpus FOLDER
//!
//! Each folder in it holds `cluster.yaml` and `expected.tsv`. All pods are put on one node. A row is the first
//! packet of a connection, test-run at the veth of each end that is a pod, and a dry run must say the same.
//! Rows name public addresses, and nothing is transmitted.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use tidegate::bpf::{DryRun, Program};
use tidegate::source::{Scope, manifests};
use tidegate_common::InterfaceIndex;
use tidegate_core::model::{Direction, Event, Name, Protocol};
use tidegate_packets::craft::{SYN, sctp, tcp, udp};
use tidegate_packets::{Action, Device, Rig};

const FIRST_VETH: u32 = 100;

#[derive(Parser)]
struct Args {
    /// A folder of cases; repeatable. None is part of the repository
    #[arg(long, value_name = "FOLDER", required = true)]
    corpus: Vec<PathBuf>,
}

fn main() -> Result<()> {
    Args::parse().corpus.iter().try_for_each(|corpus| check_all(corpus))
}

fn check_all(corpus: &Path) -> Result<()> {
    let entries =
        corpus.read_dir().with_context(|| format!("cannot read the corpus at {}", corpus.display()))?;
    let mut cases = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    cases.retain(|case| case.is_dir());
    ensure!(!cases.is_empty(), "{} has no case", corpus.display());
    cases.sort();

    let (mut rows, mut failures) = (0, 0);
    for case in &cases {
        match Rig::with(|rig| check(rig, case)) {
            Ok(count) => rows += count,
            Err(error) => {
                failures += 1;
                eprintln!("{}: {error:#}", case.display());
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} cases failed", cases.len());
    println!("corpus: the kernel programs agree on all {rows} rows of {} cases", cases.len());
    Ok(())
}

/// Gives the number of rows compared.
fn check(rig: &mut Rig, case: &Path) -> Result<usize> {
    let Node { veths, host_pods } = install(rig, &case.join("cluster.yaml"))?;
    let expected = std::fs::read_to_string(case.join("expected.tsv")).context("cannot read expected.tsv")?;
    let rows: Vec<_> = expected.lines().skip(1).collect();
    ensure!(!rows.is_empty(), "expected.tsv has no rows");
    let mut wrong = Vec::new();
    // Each row has a source port of its own, so that none is taken for the reply to another.
    for (row, source_port) in rows.iter().zip((20_000..65_000).cycle()) {
        let [from, to, protocol, port, verdict @ ("allow" | "deny"), ..] =
            row.split('\t').collect::<Vec<_>>()[..]
        else {
            bail!("cannot read the row {row:?}");
        };
        let protocol = Protocol::from_name(protocol).context(row.to_string())?;
        let source = SocketAddr::new(address(rig, &host_pods, from)?, source_port);
        let destination = SocketAddr::new(address(rig, &host_pods, to)?, port.parse()?);
        if passes(rig, &veths, source, destination, protocol).context(row.to_string())?
            != (verdict == "allow")
        {
            wrong.push(*row);
        }
    }
    ensure!(
        wrong.is_empty(),
        "{} rows differ, starting with\n{}",
        wrong.len(),
        wrong[..wrong.len().min(5)].join("\n")
    );
    Ok(rows.len())
}

struct Node {
    veths: BTreeMap<IpAddr, InterfaceIndex>,
    /// A `hostNetwork` pod has its node's address, and no veth.
    host_pods: BTreeMap<Name, IpAddr>,
}

/// Gives each pod a veth, which stays down, and writes the maps.
fn install(rig: &mut Rig, cluster: &Path) -> Result<Node> {
    let loaded = manifests::load(cluster, Scope::agent("here"))?;
    let pods = loaded.events.iter().filter_map(|event| match event {
        Event::Pod(_, pod) => pod.as_ref(),
        _ => None,
    });
    let (mut veths, mut links) = (BTreeMap::new(), Vec::new());
    for (pod, id) in pods.zip((FIRST_VETH..).step_by(2)) {
        links.push(format!("link add pod{id} index {id} type veth peer name far{id} index {}", id + 1));
        veths.extend(pod.addresses.iter().map(|&address| (address, InterfaceIndex { id })));
    }
    rig.netns.ip_batch(&links)?;
    let routes = veths.iter().map(|(&address, &veth)| Event::PodAddress(address, Some(veth)));
    rig.sync(loaded.events.into_iter().chain(routes))?;
    let placements = manifests::load(cluster, Scope { drafts: true, ..Scope::agent("here") })?.placements;
    let on_host = placements.into_iter().filter(|(_, it)| it.host_network);
    Ok(Node {
        veths,
        host_pods: on_host.filter_map(|(name, it)| Some((name, *it.node_addresses.first()?))).collect(),
    })
}

fn address(rig: &Rig, host_pods: &BTreeMap<Name, IpAddr>, end: &str) -> Result<IpAddr> {
    let Some((namespace, name)) = end.split_once('/') else { return Ok(end.parse()?) };
    let name = Name::new(namespace, name);
    let own = rig.engine.pod(&name).and_then(|pod| pod.addresses.first());
    own.or(host_pods.get(&name)).copied().with_context(|| format!("{end} has no address"))
}

fn passes(
    rig: &mut Rig,
    veths: &BTreeMap<IpAddr, InterfaceIndex>,
    source: SocketAddr,
    destination: SocketAddr,
    protocol: Protocol,
) -> Result<bool> {
    let packet = match protocol {
        Protocol::Tcp => tcp(source, destination, SYN),
        Protocol::Udp => udp(source, destination, 8),
        Protocol::Sctp => sctp(source, destination, 1, 16),
    };
    let ends =
        [(source, Direction::Egress, Program::FromPod), (destination, Direction::Ingress, Program::ToPod)];
    for (end, direction, program) in ends {
        let Some(&veth) = veths.get(&end.ip()) else { continue };
        let question =
            DryRun { veth, direction, source: source.ip(), destination, protocol, from_node: false };
        let foretold = rig.programs.dry_run(&question)?.dropped;
        let came_from = veths.get(&source.ip()).copied().unwrap_or(Device::Uplink.index());
        let passed = rig.run_on(program, veth, came_from, &packet.frame())?.action == Action::Pass;
        ensure!(passed == foretold.is_none(), "{program:?} did not do what its dry run said: {foretold:?}");
        if !passed {
            return Ok(false);
        }
    }
    Ok(true)
}
