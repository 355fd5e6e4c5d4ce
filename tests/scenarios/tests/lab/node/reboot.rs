//! A node comes back with nothing but its disk.

use std::fs;

use anyhow::{Result, bail};
use serde_json::Value;
use tidegate_lab::address::{API_SERVER, Node, SERVICES};
use tidegate_lab::{Agent, Source, UPLINK, Xdp, eventually, tidegate_binary};
use tidegate_scenarios::{Lab, Traffic};

use super::{assert_applies, edit_snapshot, lose_kernel_state, switches};

const STORY: &str = "
pods:
  client: {node: a}
  stranger: {node: a}
  near: {node: a}
  far: {node: b, labels: {app: web}}
services:
  local: {backends: [near]}
  remote: {type: NodePort, backends: [far]}
policies:
  no-strangers:
    podSelector: {matchLabels: {app: web}}
    ingress: [{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [stranger]}}]}]
";

#[test]
fn a_rebooted_node_reaches_the_api_server_by_its_cluster_ip_and_the_agent_adopts_that() -> Result<()> {
    let mut lab = Lab::with_shared_api_server(Xdp::Native)?;
    lab.play(STORY)?;
    let node = lab.cluster.node(Node::A).netns.clone();
    lose_kernel_state(&lab.cluster, &mut lab.agents[0])?;
    edit_snapshot(&lab.agents[0], |header| header.boot_id = "an earlier one".into())?;
    node.ip(&format!("route add unreachable {API_SERVER}"))?;
    eventually(|| lab.expect(&["node-a -> remote:80 = ignored"]))?;

    assert_applies(&lab.agents[0], &[], "endpoints in this node's pods wait for the agent");
    assert_eq!(switches(&lab.cluster)?, [true; 3]);
    assert!(node.ip(&format!("link show {UPLINK}"))?.contains("xdp"), "the agent's --xdp is not restored");
    lab.expect(&["client -> remote:80 = far from client", "client -> local:80 = refused"])?;
    let allowed = ["client -> remote:80", "node-a -> remote:80", "outside -> remote@node-a:80"];
    let traffic = Traffic::start(&lab, &allowed, &["stranger -> remote:80"])?;
    assert_applies(&lab.agents[0], &[], "wrote 0 entries and deleted 0");
    let restored_slots = lab.agents[0].dump("backend_slots")?.len() as u64;

    lab.agents[0] = by_cluster_ip(&mut lab)?;
    lab.agents[0].start()?;
    traffic.whole_round();
    node.ip(&format!("route delete unreachable {API_SERVER}"))?;
    lab.agents[0].wait_ready()?;
    traffic.finish()?;

    let metrics = lab.agents[0].metrics()?;
    let operations = metrics.by("map", "tidegate_map_operations_total")?;
    for map in ["frontends", "interfaces", "pod_ranges"] {
        assert_eq!(operations[map], 0, "{map}");
    }
    assert_eq!(operations["node_addresses"], 1, "only 127.0.0.1 waits for the agent");
    let slots = metrics.sum(r#"tidegate_map_entries{map="backend_slots"}"#)?;
    assert_eq!(operations["backend_slots"], slots - restored_slots);
    lab.expect(&["client -> local:80 = near"])
}

/// An agent that knows the API server only as the `kubernetes` Service.
fn by_cluster_ip(lab: &mut Lab) -> Result<Agent> {
    let Source::Kubeconfig(original) = lab.api()?.source() else { bail!("the lab has no kubeconfig") };
    let mut config: Value = serde_json::from_slice(&fs::read(original)?)?;
    let cluster = &mut config["clusters"][0]["cluster"];
    cluster["server"] = format!("https://{}", SERVICES.host(1)).into();
    cluster["tls-server-name"] = API_SERVER.to_string().into();
    let file = lab.cluster.folder().join("by-cluster-ip");
    fs::write(&file, config.to_string())?;
    Ok(Agent::new(&lab.cluster, Node::A, &tidegate_binary()?, Source::Kubeconfig(file)))
}
