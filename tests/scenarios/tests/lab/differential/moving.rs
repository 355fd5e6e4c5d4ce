//! Moving a live node from kube-proxy to Tidegate, and back.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tidegate_lab::address::{Node, PODS};
use tidegate_lab::{
    Agent, Connection, Family, KubeProxy, Outcome, TIMEOUT, Transport, Xdp, eventually, output_of,
    tidegate_binary,
};
use tidegate_scenarios::Lab;

const WEB: &str = "
pods:
  client: {node: a}
  near: {node: a}
  far: {node: b}
services:
  local: {type: LoadBalancer, backends: [near]}
  remote: {type: LoadBalancer, backends: [far]}
";

/// Node `a` translates each of these.
const PATHS: [(&str, &str); 7] = [
    ("client", "local"),
    ("client", "remote"),
    ("near", "local"),
    ("outside", "local@lb"),
    ("outside", "remote@node-a"),
    ("node-a", "local"),
    ("node-a", "remote"),
];

#[test]
fn a_live_node_moves_over_and_back() -> Result<()> {
    let mut lab = Lab::with_shared_api_server(Xdp::Native)?;
    lab.play(WEB)?;
    let (mut agent, mut proxy) = clear_for_kube_proxy(&mut lab)?;
    proxy.start()?;

    let from_proxy = open_connections(&lab)?;
    while_connecting(&lab, || start_tidegate(&mut agent)).context("starting Tidegate")?;
    let beside = open_connections(&lab)?;
    ensure_alive(&from_proxy).context("with both")?;
    while_connecting(&lab, || proxy.stop().and_then(|()| proxy.clean_up())).context("removing kube-proxy")?;
    ensure_alive(from_proxy.iter().chain(&beside)).context("with kube-proxy gone")?;
    // It has taken over the health port.
    agent.wait_ready()?;

    let from_tidegate = open_connections(&lab)?;
    while_connecting(&lab, || proxy.start()).context("starting kube-proxy again")?;
    ensure_alive(&from_tidegate).context("with both again")?;
    remove_tidegate(&mut agent)?;
    open_connections(&lab).context("with Tidegate gone")?;
    // The translation of a TCP connection goes with the flow table.
    ensure_alive(from_tidegate.iter().filter(|(name, _)| name.ends_with("Udp"))).context("with Tidegate gone")
}

/// Takes Tidegate off node `a`. Returns a new agent and a kube-proxy for it, neither of them running.
pub fn clear_for_kube_proxy(lab: &mut Lab) -> Result<(Agent, KubeProxy)> {
    remove_tidegate(&mut lab.agents[0])?;
    let source = lab.api()?.source();
    let agent = Agent::new(&lab.cluster, Node::A, &tidegate_binary()?, source);
    let proxy = lab.kube_proxy(Node::A)?;
    masquerade_as_a_cni_does(&proxy)?;
    Ok((agent, proxy))
}

/// Any such rule keeps netfilter tracking connections once kube-proxy's rules are gone.
fn masquerade_as_a_cni_does(proxy: &KubeProxy) -> Result<()> {
    for (tool, family) in [("iptables", Family::V4), ("ip6tables", Family::V6)] {
        let pods = PODS.cidr(family);
        let rule = format!("-t nat -A POSTROUTING -s {pods} ! -d {pods} -j MASQUERADE");
        output_of(proxy.command(tool).args(rule.split(' ')))?;
    }
    Ok(())
}

/// kube-proxy holds the health port, so only `status` can tell.
pub fn start_tidegate(agent: &mut Agent) -> Result<()> {
    agent.start()?;
    eventually(|| {
        let status: Value = serde_json::from_str(&output_of(agent.command("status").args(["-o", "json"]))?)?;
        ensure!(status["ready"] == true, "not ready: {status}");
        Ok(())
    })
}

fn remove_tidegate(agent: &mut Agent) -> Result<()> {
    agent.stop()?;
    output_of(&mut agent.command("cleanup")).map(drop)
}

/// One on every path, in each family and over each transport.
fn open_connections(lab: &Lab) -> Result<Vec<(String, Connection)>> {
    let mut connections = Vec::new();
    for (client, target) in PATHS {
        for family in Family::ALL {
            for transport in [Transport::Tcp, Transport::Udp] {
                let name = format!("{client} -> {target} {family:?} {transport:?}");
                let connection = lab.host(client)?.open(transport, None, lab.target(target, 80, family)?)?;
                connection.ask(TIMEOUT).and_then(Outcome::answer).with_context(|| name.clone())?;
                connections.push((name, connection));
            }
        }
    }
    Ok(connections)
}

fn ensure_alive<'a>(connections: impl IntoIterator<Item = &'a (String, Connection)>) -> Result<()> {
    connections.into_iter().try_for_each(|(name, connection)| {
        connection.ask(TIMEOUT).and_then(Outcome::answer).map(drop).with_context(|| name.clone())
    })
}

/// Makes the change while new connections are being made on every path. None may fail.
fn while_connecting(lab: &Lab, change: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    thread::scope(|scope| {
        let changing = scope.spawn(change);
        loop {
            let is_over = changing.is_finished();
            open_connections(lab)?;
            if is_over {
                return changing.join().expect("the change panicked");
            }
            thread::sleep(Duration::from_millis(20));
        }
    })
}
