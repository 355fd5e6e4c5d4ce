//! A router moves flows between two nodes with `--maglev`, one of which has rebooted.

use std::collections::BTreeSet;

use anyhow::Result;
use tidegate_lab::address::Node;
use tidegate_lab::{Family, TIMEOUT, Transport, Xdp, output_of};
use tidegate_scenarios::Lab;

use super::{assert_applies, lose_kernel_state, wait_for_snapshot};

const STORY: &str = "
pods: {one: {node: b}, two: {node: b}, three: {node: b}}
services:
  web: {type: LoadBalancer, backends: [one, two, three]}
";

#[test]
fn a_udp_flow_that_moves_keeps_its_backend_and_a_tcp_connection_ends() -> Result<()> {
    let mut lab = Lab::with_manifests(Xdp::Native)?;
    for agent in &mut lab.agents {
        agent.flags.push("--maglev".into());
        agent.start()?;
        agent.wait_ready()?;
    }
    lab.play(STORY)?;
    assert!(output_of(&mut lab.agent(Node::A).command("services"))?.contains("(Maglev)"));
    wait_for_snapshot(lab.agent(Node::A), r#""service":"web""#)?;
    lose_kernel_state(&lab.cluster, &mut lab.agents[0])?;
    assert_applies(&lab.agents[0], &[], "wrote");

    let (outside, target) = (&lab.cluster.outside, lab.target("web@lb", 80, Family::V4)?);
    let route_by =
        |node: Node| outside.netns.ip(&format!("route replace {} via {}", target.ip(), node.address()));
    route_by(Node::A)?;
    let flows = (0..40).map(|_| outside.open(Transport::Udp, None, target)).collect::<Result<Vec<_>>>()?;
    let answers = || flows.iter().map(|flow| flow.ask(TIMEOUT)?.answer()).collect::<Result<Vec<_>>>();
    let (before, connection) = (answers()?, outside.open(Transport::Tcp, None, target)?);
    connection.ask(TIMEOUT)?.answer()?;
    assert_eq!(BTreeSet::from_iter(before.iter().map(|answer| &answer.server)).len(), 3);

    route_by(Node::B)?;
    for (before, after) in before.iter().zip(answers()?) {
        assert_eq!(before.server, after.server);
        assert_ne!(before.peer.ip(), after.peer.ip(), "the flow has not moved");
    }
    assert!(connection.ask(TIMEOUT)?.answer().is_err());
    Ok(())
}
