//! The real agent's start on a node with 110 pods' veths.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::json;
use tidegate_lab::address::Node;
use tidegate_lab::objects::manifest;
use tidegate_lab::{Agent, Cluster, Netns, Source, Xdp, tidegate_binary};

use super::objects::{LOCAL_PODS, Objects, local_address};
use crate::agent::{Start, measure_starts};
use crate::server::Server;

/// The ordinary cluster's start, and the bad case's.
pub fn from_manifests(objects: Objects) -> Result<[Start; 2]> {
    let objects = Objects { node: Node::A.name(), ..objects };
    let cluster = Cluster::new(Xdp::Native)?;
    let _far_ends = add_veths(&cluster)?;
    let file = cluster.folder().join("policy.yaml");
    let mut agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, Source::Manifests(file.clone()));

    fs::write(&file, manifest(objects.namespaces().chain(objects.pods()).chain(objects.policies())))?;
    let ordinary = starts("manifests", &mut agent)?;
    agent.stop()?;
    fs::write(&file, manifest(objects.tangle()))?;
    agent.flags =
        ["--namespace-policy-quota=1048576", "--namespace-policy-work=1000000000"].map(String::from).into();
    Ok([ordinary, starts("manifests of the bad case", &mut agent)?])
}

pub fn from_api_server(objects: Objects) -> Result<Start> {
    let objects = Objects { node: Node::A.name(), ..objects };
    progress!("Starting etcd and kube-apiserver, and storing the pods and policies");
    let cluster = Cluster::new(Xdp::Native)?;
    let _far_ends = add_veths(&cluster)?;
    let server = Server::start(&cluster)?;
    server.api.create(&[json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": objects.node}})])?;
    server.store(objects.namespaces())?;
    server.store(objects.pods())?;
    server.store(objects.policies())?;
    starts("an API server", &mut Agent::new(&cluster, Node::A, &tidegate_binary()?, server.api.source()))
}

fn starts(source: &'static str, agent: &mut Agent) -> Result<Start> {
    let start = measure_starts(source, agent, 0)?;
    let entries = |map| agent.metrics()?.sum(&format!(r#"tidegate_map_entries{{map="{map}"}}"#));
    let (pods, rules) = (entries("policy_pods")?, entries("policy_rules")?);
    ensure!(
        pods == u64::from(LOCAL_PODS) && rules > pods,
        "ready with {pods} local pods and {rules} rule entries"
    );
    Ok(start)
}

fn add_veths(cluster: &Cluster) -> Result<Netns> {
    let far_ends = Netns::new()?;
    let lines = (0..LOCAL_PODS).flat_map(|pod| {
        [
            format!("link add pod{pod} type veth peer name far{pod} netns {}", far_ends.path().display()),
            format!("link set pod{pod} up"),
            format!("route add {} dev pod{pod}", local_address(pod)),
        ]
    });
    cluster.node(Node::A).netns.ip_batch(&Vec::from_iter(lines))?;
    Ok(far_ends)
}
