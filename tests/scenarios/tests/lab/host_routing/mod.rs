//! `--host-routing`, beside the real CNI plugins on strict hosts.

mod skipping;
mod stack;

use anyhow::Result;
use tidegate_lab::address::{Node, PODS};
use tidegate_lab::{Agent, Cluster, Family, Netns, Network, Xdp, output_of};
use tidegate_scenarios::Lab;

const WORLD: &str = "
pods: {client: {node: a}, stranger: {node: a}, near: {node: a, labels: {app: web}}, far: {node: b, labels: {app: web}}}
services:
  local: {type: NodePort, ports: ['80:8080', '90:9000/udp'], backends: [near]}
  remote: {type: NodePort, ports: ['80:8080', '90:9000/udp'], backends: [far]}
";

fn lab_on(network: Network) -> Result<Lab> {
    let mut lab = Lab::on(Cluster::with_network(Xdp::Auto, network)?)?;
    lab.play(WORLD)?;
    Ok(lab)
}

fn restart(lab: &mut Lab, flags: &[&str]) -> Result<()> {
    lab.agents.iter_mut().for_each(|agent| agent.flags = flags.iter().map(ToString::to_string).collect());
    lab.agents.iter_mut().try_for_each(Agent::start)?;
    lab.agents.iter_mut().try_for_each(Agent::wait_ready)
}

/// One rule in each family. `$PODS` stands for the pod range.
fn iptables(node: &Netns, rule: &str) -> Result<()> {
    for (family, program) in [(Family::V4, "iptables"), (Family::V6, "ip6tables")] {
        output_of(node.command(program).args(rule.replace("$PODS", &PODS.cidr(family)).split(' ')))?;
    }
    Ok(())
}

/// With `-I`, the nodes' stacks drop what they see of connections between pods, and with `-D` they stop that.
fn close_stacks(lab: &Lab, verb: &str) -> Result<()> {
    for (node, protocol) in Node::ALL.into_iter().flat_map(|node| [(node, "tcp"), (node, "udp")]) {
        let rule = format!("-t raw {verb} PREROUTING -p {protocol} -s $PODS -d $PODS -j DROP");
        iptables(&lab.cluster.node(node).netns, &rule)?;
    }
    Ok(())
}

fn routed_packets(lab: &Lab, node: Node) -> Result<u64> {
    Ok(lab.agent(node).metrics()?.by("path", "tidegate_packets_total")?["host_routing"])
}
