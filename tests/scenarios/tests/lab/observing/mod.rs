//! What the agent tells of policy, and its policy flags, with real sockets.

mod flags;
mod flows;
mod history;
mod isolation;
mod policies;

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tidegate_lab::address::Node;
use tidegate_lab::{Cluster, Family, Network, Transport, Xdp, output_of};
use tidegate_scenarios::Lab;

const SHOP: &str = "
pods:
  client: {node: a}
  stranger: {node: a}
  faraway: {node: b}
  web: {node: a, labels: {app: web}}
services:
  shop: {type: NodePort, backends: [web]}
policies:
  web:
    podSelector: {matchLabels: {app: web}}
    ingress:
      - {from: [{podSelector: {matchLabels: {name: client}}}], ports: [{port: 8080}, {port: 8080, protocol: UDP}]}
      - {ports: [{port: 81}]}
  stay-home:
    podSelector: {matchLabels: {name: stranger}}
    policyTypes: [Egress]
    egress: [{to: [{podSelector: {matchLabels: {app: web}}}]}]
";

/// A lab with [`SHOP`] in force, whose agent on node `a` runs with these flags.
fn shop(flags: &[&str]) -> Result<Lab> {
    shop_on(Network::Routed, flags)
}

fn shop_on(network: Network, flags: &[&str]) -> Result<Lab> {
    let mut lab = Lab::on(Cluster::with_network(Xdp::Off, network)?)?;
    lab.play(SHOP)?;
    if !flags.is_empty() {
        restart(&mut lab, flags)?;
    }
    Ok(lab)
}

fn restart(lab: &mut Lab, flags: &[&str]) -> Result<()> {
    let agent = &mut lab.agents[Node::A as usize];
    agent.flags = flags.iter().map(|&flag| flag.into()).collect();
    agent.start()?;
    agent.wait_ready()
}

/// One datagram in each family, so that packets can be counted exactly. Returns how many were answered.
fn send(lab: &Lab, from: &str, to: &str, wait: Duration) -> Result<usize> {
    let mut answers = 0;
    for family in Family::ALL {
        let outcome = lab.host(from)?.ask(Transport::Udp, lab.target(to, 80, family)?, wait)?;
        answers += usize::from(outcome.answer().is_ok());
    }
    Ok(answers)
}

/// What a command prints on node `a`.
fn printed(lab: &Lab, line: &str) -> Result<String> {
    let (command, arguments) = line.split_once(' ').unwrap_or((line, ""));
    output_of(lab.agent(Node::A).command(command).args(arguments.split_whitespace()))
}

fn json(lab: &Lab, line: &str) -> Result<Value> {
    Ok(serde_json::from_str(&printed(lab, &format!("{line} -o json"))?)?)
}

/// Whether a line has all these words, in this order.
fn has_line(text: &str, words: &[&str]) -> bool {
    text.lines()
        .any(|line| words.iter().try_fold(line, |rest, word| Some(rest.split_once(word)?.1)).is_some())
}
