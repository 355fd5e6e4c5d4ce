//! Every backend of a Service is replaced while clients keep asking: first one node is drained, then the other.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use tidegate_lab::address::Node;
use tidegate_lab::{Cluster, Family, Host, Network, TIMEOUT, Transport, Xdp};
use tidegate_scenarios::Lab;

const PAUSE: Duration = Duration::from_millis(20);
/// Far more than an update takes, and too few to use up the clients' ports.
const MOST_ROUNDS: usize = 2000;

const START: &str = "
pods:
  client: {node: a}
  old-1: {node: b}
services:
  web: {type: NodePort, backends: [old-1]}
expect:
  - client -> web:80 on inner = old-1
  - outside -> web@node-a:80 on outer = old-1
";

/// As with kube-proxy, a UDP flow stays for as long as its backend serves.
const UPDATE: [&str; 7] = [
    "
pods: {old-2: {node: a}}
services: {web: {type: NodePort, backends: [old-1, old-2]}}
",
    "
services: {web: {type: NodePort, backends: [old-1 terminating, old-2]}}
expect:
  - client -> web:80 on inner = old-1
  - outside -> web@node-a:80 on outer = old-1
  - client -> web:80 = old-2
  - outside -> web@node-a:80 = old-2
",
    "
services: {web: {type: NodePort, backends: [old-2]}}
expect:
  - client -> web:80/tcp on inner = old-1
  - outside -> web@node-a:80/tcp on outer = old-1
  - client -> web:80/udp on inner = old-2
  - outside -> web@node-a:80/udp on outer = old-2
",
    "
pods: {old-1: null, new-1: {node: b}}
services: {web: {type: NodePort, backends: [old-2 terminating, new-1 unready]}}
expect:
  - client -> web:80 on second-inner = old-2
  - outside -> web@node-a:80 on second-outer = old-2
",
    "
services: {web: {type: NodePort, backends: [old-2 terminating, new-1]}}
expect:
  - client -> web:80 = new-1
  - outside -> web@node-a:80 = new-1
",
    "
services: {web: {type: NodePort, backends: [new-1]}}
expect:
  - client -> web:80/tcp on second-inner = old-2
  - outside -> web@node-a:80/tcp on second-outer = old-2
  - client -> web:80/udp on second-inner = new-1
  - outside -> web@node-a:80/udp on second-outer = new-1
",
    "pods: {old-2: null}",
];

/// Asks on new connections, and on one lasting UDP flow for each target, until `between_rounds` closes.
/// Returns who answered.
fn keep_asking(targets: &[(&Host, SocketAddr)], between_rounds: Receiver<()>) -> Result<BTreeSet<String>> {
    let lasting = targets.iter().map(|&(client, target)| client.open(Transport::Udp, None, target));
    let lasting = lasting.collect::<Result<Vec<_>>>()?;
    let mut servers = BTreeSet::new();
    for round in 0..MOST_ROUNDS {
        for (&(client, target), flow) in targets.iter().zip(&lasting) {
            for (kind, outcome) in [
                ("TCP", client.ask(Transport::Tcp, target, TIMEOUT)?),
                ("UDP", client.ask(Transport::Udp, target, TIMEOUT)?),
                ("the lasting flow", flow.ask(TIMEOUT)?),
            ] {
                let answer =
                    outcome.answer().with_context(|| format!("round {round}: {kind} to {target}"))?;
                servers.insert(answer.server);
            }
        }
        if between_rounds.recv_timeout(PAUSE) == Err(RecvTimeoutError::Disconnected) {
            return Ok(servers);
        }
    }
    anyhow::bail!("the update did not end")
}

/// A whole round passes after each step, so no request is in flight to a pod when that is deleted.
fn update(lab: &mut Lab, between_rounds: SyncSender<()>) -> Result<()> {
    let whole_round = || (0..2).try_for_each(|_| between_rounds.send(()));
    whole_round()?;
    for step in UPDATE {
        lab.play(step).context(step)?;
        whole_round()?;
    }
    Ok(())
}

fn no_request_is_lost(network: Network, xdp: Xdp) -> Result<()> {
    let mut lab = Lab::on(Cluster::with_network(xdp, network)?)?;
    let pod = lab.cluster.add_pod("load", Node::A, Node::A.pods().host(99))?;
    let visitor = lab.cluster.add_outside_host("visitor", Ipv4Addr::new(198, 51, 100, 1))?;
    lab.play(START)?;
    let mut targets = Vec::new();
    for family in Family::ALL {
        targets.push((&*pod, lab.target("web", 80, family)?));
        targets.push((&visitor, lab.target("web@node-a", 80, family)?));
    }
    thread::scope(|scope| {
        let (sender, receiver) = sync_channel(0);
        let load = scope.spawn(|| keep_asking(&targets, receiver));
        let updated = update(&mut lab, sender);
        let servers = load.join().expect("the clients do not panic")?;
        updated?;
        assert_eq!(Vec::from_iter(servers), ["new-1", "old-1", "old-2"]);
        Ok(())
    })
}

#[test]
fn on_a_routed_network_with_xdp() -> Result<()> {
    no_request_is_lost(Network::Routed, Xdp::Native)
}

#[test]
fn on_vxlan_with_tc() -> Result<()> {
    no_request_is_lost(Network::Vxlan, Xdp::Off)
}
