//! The source ports of connections that kube-proxy has masqueraded.

use anyhow::{Context, Result};
use tidegate_lab::{Family, SILENCE, Transport, Xdp};
use tidegate_scenarios::{Kept, Lab};

use super::moving::{clear_for_kube_proxy, start_tidegate};

#[test]
fn no_new_connection_takes_the_port_of_an_older_one() -> Result<()> {
    let mut lab = Lab::with_shared_api_server(Xdp::Native)?;
    lab.play("{pods: {far: {node: b}}, services: {remote: {type: LoadBalancer, backends: [far]}}}")?;
    let (mut agent, mut proxy) = clear_for_kube_proxy(&mut lab)?;
    proxy.start()?;
    let target = lab.target("remote@node-a", 80, Family::V4)?;
    let older = Kept::open(&lab, "outside", Transport::Tcp, target)?;

    // With all ports, the cursor comes to it within 64,512 connections.
    let first = older.answer.peer.port().min(u16::MAX - 3);
    agent.flags.push(format!("--source-ports={first}-{}", first + 3));
    start_tidegate(&mut agent)?;
    older.expect_same_answer().context("before any new connection")?;
    for _ in 0..4 {
        _ = lab.host("outside")?.ask(Transport::Tcp, target, SILENCE);
    }
    older.expect_same_answer().context("after a lap of the ports")
}
