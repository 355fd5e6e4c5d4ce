//! The real agent's start on a node with 110 pods' veths.

use std::{fs, thread};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::{Agent, ApiServer, Cluster, Netns, Source, Xdp, tidegate_binary};

use super::objects::{LOCAL_PODS, Objects, local_address};
use crate::agent::{Start, measure_starts};
use crate::objects::manifest;

const WRITERS: usize = 4;
const OBJECTS_IN_A_BATCH: usize = 500;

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
    Ok([ordinary, starts("manifests of the bad case", &mut agent)?])
}

pub fn from_api_server(objects: Objects) -> Result<Start> {
    let objects = Objects { node: Node::A.name(), ..objects };
    eprintln!("==> Starting etcd and kube-apiserver, and creating the pods and policies");
    let cluster = Cluster::new(Xdp::Native)?;
    let _far_ends = add_veths(&cluster)?;
    let mut api = ApiServer::new(&cluster)?;
    api.start()?;
    api.create(&[json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": objects.node}})])?;
    api.create(&Vec::from_iter(objects.namespaces()))?;
    let all = Vec::from_iter(objects.pods().chain(objects.policies()));
    let write = |share: &[Value]| share.chunks(OBJECTS_IN_A_BATCH).try_for_each(|batch| api.apply(batch));
    thread::scope(|scope| {
        let shares = all.chunks(all.len().div_ceil(WRITERS));
        let writers: Vec<_> = shares.map(|share| scope.spawn(|| write(share))).collect();
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer panicked"))
    })?;
    starts("an API server", &mut Agent::new(&cluster, Node::A, &tidegate_binary()?, api.source()))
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
