//! Many pods start at once under a policy, on a node with few routes and on one with a large table.

use std::fs;
use std::net::Ipv4Addr;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;
use tidegate_lab::address::{Node, OUTSIDE};
use tidegate_lab::objects::{self, Edit, manifest};
use tidegate_lab::{Agent, Cluster, Netns, Source, Xdp, eventually, tidegate_binary};

use crate::process::Process;
use crate::report::table;

const PODS: u8 = 250;
const ROUTES: [u32; 2] = [0, 200_000];

#[derive(Serialize)]
pub struct Burst {
    routes: u32,
    /// Each time counts from the first veth.
    seconds_to_last_veth: f64,
    seconds_to_all_enforced: f64,
    agent_cpu_seconds: f64,
}

pub fn measure() -> Result<Vec<Burst>> {
    ROUTES.into_iter().map(beside).collect()
}

pub fn show(bursts: &[Burst]) -> String {
    let row = |burst: &Burst| {
        let [made, enforced, cpu] =
            [burst.seconds_to_last_veth, burst.seconds_to_all_enforced, burst.agent_cpu_seconds]
                .map(|seconds| format!("{seconds:.2}"));
        [burst.routes.to_string(), made, enforced, cpu]
    };
    let made = format!("{PODS} veths made, s");
    table(["Other routes", &made, "All hooked and enforced, s", "Agent's CPU, s"], bursts.iter().map(row))
}

fn beside(routes: u32) -> Result<Burst> {
    progress!("Starting {PODS} pods beside {routes} routes");
    let cluster = Cluster::new(Xdp::Off)?;
    let node = &cluster.node(Node::A).netns;
    let route =
        |number: u32| format!("route add {}/24 via {OUTSIDE}", Ipv4Addr::from(20 << 24 | number << 8));
    node.ip_batch(&Vec::from_iter((0..routes).map(route)))?;

    let addresses = Vec::from_iter((2..2 + PODS).map(|number| Node::A.pods().host(number)));
    let pods = addresses
        .iter()
        .enumerate()
        .map(|(number, address)| objects::pod(&format!("pod-{number}"), [*address]).on_node(Node::A.name()));
    let deny_all = objects::policy("deny-all", json!({}));
    let file = cluster.folder().join("pods.yaml");
    fs::write(&file, manifest(pods.chain([deny_all])))?;
    let namespaces = addresses.iter().map(|_| Netns::new()).collect::<Result<Vec<_>>>()?;
    // The node's side, as the `ptp` plugin makes it.
    let wire = |(number, (address, netns)): (usize, (&Ipv4Addr, &Netns))| {
        [
            format!("link add pod{number} up type veth peer name eth0 netns {}", netns.path().display()),
            format!("address add {}/32 dev pod{number}", Node::A.gateway()),
            format!("route add {address} dev pod{number}"),
        ]
    };
    let lines = Vec::from_iter(addresses.iter().zip(&namespaces).enumerate().flat_map(wire));

    let mut agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, Source::Manifests(file));
    agent.start()?;
    agent.wait_ready()?;
    let process = Process(agent.process_id()?);
    process.wait_until_quiet()?;
    let count_hooks = || anyhow::Ok(fs::read_dir(agent.pin_dir.join("links"))?.count());
    let (hooks_before, cpu_before, start) = (count_hooks()?, process.cpu_time()?, Instant::now());
    node.ip_batch(&lines)?;
    let seconds_to_last_veth = start.elapsed().as_secs_f64();
    // The pins are counted first, since a scrape costs the agent CPU.
    eventually(|| {
        let hooks = count_hooks()? - hooks_before;
        ensure!(hooks >= 2 * usize::from(PODS), "there are {hooks} new hooks");
        let known = agent.metrics()?.sum(r#"tidegate_map_entries{map="policy_pods"}"#)?;
        ensure!(known == u64::from(PODS), "{known} pods have their policy");
        Ok(())
    })?;
    let seconds_to_all_enforced = start.elapsed().as_secs_f64();
    process.wait_until_quiet()?;
    let agent_cpu_seconds = (process.cpu_time()? - cpu_before).as_secs_f64();
    Ok(Burst { routes, seconds_to_last_veth, seconds_to_all_enforced, agent_cpu_seconds })
}
