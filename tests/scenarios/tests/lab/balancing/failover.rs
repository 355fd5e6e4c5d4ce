//! A router spreads a load balancer's address over three nodes, and changes its mind under 1,000 busy connections.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tidegate_lab::address::{LOAD_BALANCERS, Node, WIRE, in_family, twins};
use tidegate_lab::objects::{self, manifest};
use tidegate_lab::{
    Agent, Bpffs, Connection, Family, Host, Outcome, SILENCE, Source, TIMEOUT, Transport, Xdp, eventually,
    tidegate_binary,
};
use tidegate_scenarios::Lab;

use super::{await_direct, web};

const CONNECTIONS: usize = 1000;
const THIRD: Ipv4Addr = WIRE.host(3);
const ANNOTATIONS: &str = "tidegate.io/forwarding: dsr, tidegate.io/algorithm: maglev";
const PODS: &str =
    "pods: {a1: {node: a}, a2: {node: a}, b1: {node: b}, b2: {node: b}, a3: {node: a}, b3: {node: b}}";
const STEADY: &str = "a1, a2, b1, b2";

fn spread(router: &Host, nodes: &[Ipv4Addr]) -> Result<()> {
    router.netns.ip_batch(&Family::ALL.map(|family| {
        let hops = nodes.iter().map(|&node| format!(" nexthop via {}", in_family(family, node)));
        format!("route replace {}{}", LOAD_BALANCERS.cidr(family), String::from_iter(hops))
    }))
}

/// Asks on each connection, and returns how many are reset. Any other must have its backend.
fn resets(connections: &[(Connection, String)]) -> Result<usize> {
    let mut resets = 0;
    for (connection, backend) in connections {
        match connection.ask(TIMEOUT)? {
            Outcome::Refused => resets += 1,
            outcome => ensure!(outcome.answer()?.server == *backend),
        }
    }
    Ok(resets)
}

#[test]
fn connections_survive_moves_the_death_of_a_node_and_other_backends() -> Result<()> {
    let mut lab = Lab::with_manifests(Xdp::Native)?;
    let file = lab.save("third.yaml", &manifest([objects::node("node-c", twins(THIRD), &[])]))?;
    lab.play(PODS)?;
    lab.play(&web(ANNOTATIONS, STEADY))?;
    await_direct(&lab)?;
    let (third, bpffs, folder) = (lab.cluster.add_node("node-c", THIRD)?, Bpffs::new()?, TempDir::new()?);
    let source = Source::Manifests(file.parent().context("it is in a folder")?.into());
    let mut agent =
        Agent::in_namespace(third.netns.clone(), Node::A, &bpffs, folder.path(), &tidegate_binary()?, source);
    agent.flags.push("--node-name=node-c".into());
    agent.start()?;
    agent.wait_ready()?;

    let (router, [a, b]) = (lab.cluster.outside.as_client(), Node::ALL.map(Node::address));
    router.netns.sysctl("net.ipv4.fib_multipath_hash_policy", "1")?;
    router.netns.sysctl("net.ipv6.fib_multipath_hash_policy", "1")?;
    spread(&router, &[a, b, THIRD])?;
    let open = |lab: &Lab| {
        let connect = |number: usize| {
            let target = lab.target("web@lb", 80, Family::ALL[number % 2])?;
            let connection = router.open(Transport::Tcp, None, target)?;
            let backend = connection.ask(TIMEOUT)?.answer()?.server;
            Ok((connection, backend))
        };
        (0..CONNECTIONS).map(connect).collect::<Result<Vec<_>>>()
    };
    let connections = open(&lab)?;
    let wrapped = |agent: &Agent| {
        Ok::<_, anyhow::Error>(agent.metrics()?.by("event", "tidegate_dsr_packets_total")?["wrapped"])
    };
    assert!(wrapped(&agent)? > CONNECTIONS as u64 / 5, "the router does not spread connections");

    let may_stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let load = scope.spawn(|| {
            while !may_stop.load(Ordering::Relaxed) {
                ensure!(resets(&connections)? == 0, "connections were reset");
            }
            ensure!(resets(&connections)? == 0, "connections were reset");
            Ok(())
        });
        let mut disturb = || {
            for backends in
                [&format!("{STEADY}, a3"), &format!("{STEADY}, a3, b3"), &format!("{STEADY}, b3"), STEADY]
            {
                lab.play(&web(ANNOTATIONS, backends))?;
            }
            // The third node follows no barrier.
            eventually(|| {
                ensure!(
                    agent.dump("backend_slots")?.len() == lab.agent(Node::A).dump("backend_slots")?.len()
                );
                Ok(())
            })?;
            spread(&router, &[THIRD, a, b])?;
            thread::sleep(SILENCE);
            agent.kill();
            lab.cluster.wire.ip("link del node-c")?;
            spread(&router, &[a, b])
        };
        let outcome = disturb();
        may_stop.store(true, Ordering::Relaxed);
        outcome.and(load.join().expect("the load does not panic"))
    })?;
    drop(connections);

    // Both at once: a node that has never seen a connection picks by the new table.
    spread(&router, &[a])?;
    let connections = open(&lab)?;
    lab.play(&web(ANNOTATIONS, &format!("{STEADY}, b3")))?;
    spread(&router, &[b])?;
    let lost = resets(&connections)?;
    println!("{lost} of {CONNECTIONS} were reset by a move after a fifth backend had come");
    assert!(lost < CONNECTIONS / 4);
    Ok(())
}
