//! Schedulers and direct server return, with real agents and real connections.

mod failover;
mod networks;

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::{Connection, Family, Host, TIMEOUT, Transport, Xdp, eventually, output_of};
use tidegate_scenarios::Lab;

const PODS: &str = "pods: {one: {node: b}, two: {node: b}, client: {node: a}}";

fn web(annotations: &str, backends: &str) -> String {
    format!(
        "services: {{web: {{type: LoadBalancer, annotations: {{{annotations}}}, backends: [{backends}]}}}}"
    )
}

/// Returns whether the backend sees the client's address, and the connection.
fn open(client: &Host, target: SocketAddr) -> Result<(bool, Connection)> {
    let connection = client.open(Transport::Tcp, None, target)?;
    let peer = connection.ask(TIMEOUT)?.answer()?.peer;
    Ok((peer.ip() == client.ip(Family::of(target.ip())), connection))
}

fn await_text(lab: &Lab, node: Node, command: &str, text: &str) -> Result<()> {
    eventually(|| {
        let output = String::from_utf8(lab.agent(node).command(command).output()?.stdout)?;
        ensure!(output.contains(text), "`{command}` does not say {text:?}:\n{output}");
        Ok(())
    })
}

/// A node gets ready a moment after it has written the first such Service.
fn await_direct(lab: &Lab) -> Result<()> {
    Node::ALL.into_iter().try_for_each(|node| await_text(lab, node, "services", "DSR)"))
}

#[test]
fn direct_return_comes_and_goes_under_open_connections_and_ipvs_picks_the_scheduler() -> Result<()> {
    let mut lab = Lab::with_shared_api_server(Xdp::Off)?;
    lab.play(PODS)?;
    lab.play(&web("", "one, two"))?;
    let (outside, target) = (lab.cluster.outside.as_client(), lab.target("web@lb", 80, Family::V4)?);
    let mut held = vec![open(&outside, target)?];
    lab.play(&web("tidegate.io/forwarding: dsr", "one, two"))?;
    await_direct(&lab)?;
    held.push(open(&outside, target)?);
    lab.play(&web("", "one, two"))?;
    held.push(open(&outside, target)?);

    // Only this node has the flags.
    let agent = &mut lab.agents[Node::A as usize];
    agent.flags.extend(["--forwarding=dsr", "--proxy-mode=ipvs", "--ipvs-scheduler=wlc"].map(String::from));
    agent.start()?;
    agent.wait_ready()?;
    assert!(agent.log()?.contains(r#""wlc" has a counterpart: the algorithm is least-connection"#));
    await_text(&lab, Node::A, "services", "DSR)")?;
    held.push(open(&outside, target)?);
    lab.play(&web("tidegate.io/forwarding: snat", "one, two"))?;
    held.push(open(&outside, target)?);
    assert_eq!(Vec::from_iter(held.iter().map(|it| it.0)), [false, true, false, true, false]);
    held.drain(..).try_for_each(|(_, connection)| connection.ask(TIMEOUT)?.answer().map(drop))?;

    lab.play(&web("tidegate.io/algorithm: fastest", "one, two"))?;
    await_text(
        &lab,
        Node::A,
        "status",
        "[tidegate.io/algorithm]: \"fastest\" is not one of random, round-robin",
    )?;
    let _held = (0..6).map(|_| open(&outside, target)).collect::<Result<Vec<_>>>()?;
    await_text(&lab, Node::A, "services", "(3 open) (least-connection, DSR)")?;
    let listed: Vec<Value> =
        serde_json::from_str(&output_of(lab.agent(Node::A).command("services").args(["-o", "json"]))?)?;
    let listed =
        listed.iter().find(|it| it["address"] == target.ip().to_string() && it["protocol"] == "TCP").unwrap();
    let open = Vec::from_iter(listed["connections"].as_object().into_iter().flat_map(|it| it.values()));
    assert_eq!(
        json!([listed["algorithm"], listed["forwarding"], open]),
        json!(["least-connection", "dsr", [3, 3]])
    );
    Ok(())
}
