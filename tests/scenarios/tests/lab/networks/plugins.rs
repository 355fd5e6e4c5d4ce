//! Every kind of client and backend, on every kind of pod network.

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::Node;
use tidegate_lab::{Family, Network, SILENCE, TIMEOUT, Transport, Xdp, eventually};
use tidegate_scenarios::Lab;

use super::big_packets::{datagrams_arrive_whole, transfers_arrive_whole};
use super::web_lab;

/// A test for each network. What XDP changes is on the uplink, so the other checks run with tc alone.
macro_rules! on_every_network {
    ($($name:ident: $network:expr),*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn with_xdp() -> Result<()> {
                serves_everyone($network, Xdp::Native)
            }

            #[test]
            fn with_tc() -> Result<()> {
                serves_everyone($network, Xdp::Off)
            }

            #[test]
            fn the_node_is_a_client() -> Result<()> {
                serves_the_node($network)
            }
        }
    )*};
}

on_every_network! {
    routed: Network::Routed,
    bridged: Network::Bridged,
    bridged_with_netfilter: Network::BridgedWithNetfilter,
    vxlan: Network::Vxlan,
    tun: Network::Tun
}

fn serves_everyone(network: Network, xdp: Xdp) -> Result<()> {
    let mut lab = web_lab(network, xdp)?;
    lab.hosts().pod("near")?.map_host_port(9080, 8080)?;
    lab.expect(&[
        "client -> local:80 = near:8080 from client",
        "client -> remote:80 = far:8080 from client",
        "client -> remote@node-a:80 = far",
        "client -> local@node-b:80 = near",
        "near -> local:80 = near from gateway-a",
        "outside -> local@node-a:80 = near from gateway-a",
        "outside -> local@node-b:80 = near",
        "outside -> remote@node-a:80 = far",
        "outside -> remote@lb:80 = far",
        // The plugins' own masquerade and host ports.
        "client -> outside:80 = outside from node-a",
        "outside -> node-a:9080 = near:8080 from outside",
        "far -> node-a:9080 = near:8080 from node-b",
        "near -> node-a:9080 = near:8080 from gateway-a",
    ])?;
    transfers_arrive_whole(&lab)?;
    lab.play(POLICY)?;
    datagrams_arrive_whole(&lab)
}

const POLICY: &str = "
pods:
  stranger: {node: a}
services:
  empty: {type: NodePort, backends: []}
policies:
  no-strangers:
    podSelector: {matchLabels: {app: web}}
    policyTypes: [Ingress, Egress]
    ingress:
      - from: [{ipBlock: {cidr: 0.0.0.0/0, except: [stranger]}}]
        ports: [{port: 8080}, {protocol: UDP, port: 8080}, {protocol: UDP, port: 9000}]
expect:
  - client -> local:80 = near from client
  - client -> remote:80 = far from client
  - near -> local:80 = near
  - outside -> local@node-a:80 = near
  - outside -> remote@node-a:80 = far
  - outside -> node-a:9080 = near from outside
  - node-a -> near:81 = near
  - client -> near:81 = dropped
  - outside -> near:81 = dropped
  - stranger -> near:8080 = dropped
  - stranger -> local:80 = dropped
  - stranger -> remote:80 = dropped
  - near -> client:80 = dropped
  - near -> remote:80 = dropped
  - client -> empty:80 = refused
  - outside -> empty@node-a:80 = refused
";

fn serves_the_node(network: Network) -> Result<()> {
    let mut lab = web_lab(network, Xdp::Off)?;
    lab.play(HOST_NETWORK)?;
    a_first_datagram_waits_for_its_next_hop(&lab)?;
    for (service, family) in ["local", "remote"].into_iter().flat_map(|name| Family::ALL.map(|f| (name, f))) {
        super::transfer(lab.host("node-a")?, lab.target(service, 80, family)?)?;
    }
    a_cache_on_the_node_takes_over_a_cluster_ip(&mut lab).context("with a cache on the node")?;
    a_pod_starts_while_the_agent_is_down(&mut lab).context("with the agent down")
}

/// The node has routed it to its default gateway before a backend is chosen.
fn a_first_datagram_waits_for_its_next_hop(lab: &Lab) -> Result<()> {
    let node = lab.host("node-a")?;
    for (service, family) in ["local", "remote"].into_iter().flat_map(|name| Family::ALL.map(|f| (name, f))) {
        node.netns.ip("neighbour flush all")?;
        let outcome = node.ask(Transport::Udp, lab.target(service, 80, family)?, TIMEOUT)?;
        outcome.answer().with_context(|| format!("{service} in {family:?}, with no neighbour known"))?;
    }
    Ok(())
}

const HOST_NETWORK: &str = "
pods:
  daemon: {node: a, hostNetwork: true}
services:
  host: {type: NodePort, backends: [daemon]}
  dns: {ports: ['53:53'], backends: [far]}
  near-dns: {ports: ['53:53'], backends: [near]}
expect:
  - node-a -> local:80 = near
  - node-a -> remote:80 = far
  - node-a -> remote@lb:80 = far
  - node-a -> local@node-a:80 = near
  - node-a -> remote@node-a:80 = far
  - node-a -> local@node-b:80 = near
  - node-a -> host:80 = node-a:8080
  - node-b -> host:80 = node-a:8080
  - client -> host:80 = node-a:8080 from client
  - far -> host:80 = node-a:8080
  - outside -> host@node-a:80 = node-a:8080
  - outside -> host@node-b:80 = node-a:8080
";

fn a_cache_on_the_node_takes_over_a_cluster_ip(lab: &mut Lab) -> Result<()> {
    let wait_for = |lab: &Lab, server: &str| {
        Family::ALL.into_iter().try_for_each(|family| {
            let (client, dns) = (lab.host("client")?, lab.target("dns", 53, family)?);
            eventually(|| {
                let answer = client.ask(Transport::Udp, dns, SILENCE)?.answer()?;
                ensure!(answer.server == server, "{} answers at {dns}, not {server}", answer.server);
                Ok(())
            })
        })
    };
    let address = lab.target("dns", 53, Family::V4)?.ip().to_string().parse()?;
    let cache = lab.cluster.add_node_host("cache", Node::A, address)?;
    wait_for(lab, "cache")?;
    lab.expect(&[
        "client -> dns:53 = cache from client",
        "node-a -> dns:53 = cache",
        "node-b -> dns:53 = far",
    ])?;

    super::in_both_families(&cache.netns, |family| format!("address delete {} dev lo", cache.ip(family)))?;
    wait_for(lab, "far")
}

fn a_pod_starts_while_the_agent_is_down(lab: &mut Lab) -> Result<()> {
    lab.agents[Node::A as usize].kill();
    let pod = lab.cluster.add_pod("late", Node::A, Node::A.pods().host(99))?;
    for (service, backend) in [("dns", "far"), ("near-dns", "near")] {
        for family in Family::ALL {
            for transport in [Transport::Udp, Transport::Tcp] {
                let target = lab.target(service, 53, family)?;
                let answer = pod.ask(transport, target, TIMEOUT)?.answer();
                assert_eq!(
                    answer.with_context(|| format!("{service}, {transport:?} to {target}"))?.server,
                    backend
                );
            }
        }
    }
    Ok(())
}
