//! `kubectl tidegate` against many simulated agents: a real API server, and one kubelet with canned answers.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::{Cluster, Exec, ExecServer, Plugin, Reaction, Xdp, objects};

use crate::report::table;
use crate::server::Server;

const AGENTS: usize = 500;
/// For the runtime to start a program, and the agent to answer it.
const LATENCY: Duration = Duration::from_millis(200);
/// Of each node's frontends, and of its paths.
const ROWS: usize = 100;
/// Each command, and how many nodes it asks at once.
const COMMANDS: [(&str, usize); 5] =
    [("status", 8), ("status", 32), ("status", 128), ("services -A", 32), ("flows -A --since 1h", 32)];

#[derive(Serialize)]
pub struct Run {
    command: &'static str,
    concurrency: usize,
    seconds: f64,
}

pub fn measure() -> Result<Vec<Run>> {
    progress!("Asking {AGENTS} simulated agents");
    let cluster = Cluster::new(Xdp::Off)?;
    let mut server = Server::start(&cluster)?;
    let plugin = Plugin::install(&mut server.api)?;
    let _kubelet =
        ExecServer::start(&server.api.folder, &cluster.node(Node::A).netns, Node::A.address(), answer)?;
    let names = Vec::from_iter((0..AGENTS).map(|number| format!("node-{number}")));
    let node = |name: &String| objects::node(name, [Node::A.address()], &[]);
    server.api.create(&Vec::from_iter(names.iter().map(node)))?;
    server.store(names.iter().map(|name| Plugin::agent_pod(name, name)))?;

    let run = |(command, concurrency)| {
        let started = Instant::now();
        let answer = plugin.json(&format!("{command} --concurrency {concurrency}"), 0)?;
        let seconds = started.elapsed().as_secs_f64();
        ensure!(answer["answered"].as_array().map(Vec::len) == Some(AGENTS), "not every agent was asked");
        Ok(Run { command, concurrency, seconds })
    };
    COMMANDS.into_iter().map(run).collect()
}

fn answer(Exec { pod, command }: Exec) -> Reaction {
    let answer = match command[1].as_str() {
        "status" => json!({
            "version": "0.1.0", "node": pod, "source": "API server", "listed": true, "ready": true,
            "objects": {}, "interfaces": [], "maps": [], "problems": [],
        }),
        "services" => (0..ROWS).map(frontend).collect(),
        _ => {
            let paths = Vec::from_iter((0..ROWS).map(path));
            json!({"done": {"since": "2025-01-01T00:00:00Z", "until": "2025-01-01T01:00:00Z", "paths": paths, "gaps": []}})
        }
    };
    Reaction::Print(LATENCY, answer.to_string())
}

fn frontend(number: usize) -> Value {
    json!({
        "service": format!("shop/service-{number}"), "kind": "ClusterIP", "address": format!("10.96.0.{number}"),
        "port": 80, "protocol": "TCP", "backends": Vec::from_iter((0..10).map(|it| format!("10.244.{number}.{it}:8080"))),
    })
}

fn path(number: usize) -> Value {
    let workload = |number: usize| {
        let name = format!("app-{number}");
        json!({"workload": {"namespace": "shop", "kind": "Deployment", "name": name, "labels": {"app": name}, "ports": []}})
    };
    json!({
        "client": workload(number), "server": workload(number + 1), "protocol": "TCP", "port": 8080,
        "direction": "egress", "verdict": "allow", "policies": [], "exempt": false, "count": 1,
        "first": "2025-01-01T00:00:00Z", "last": "2025-01-01T01:00:00Z",
        "clientAddress": "10.244.0.2", "serverAddress": "10.244.1.2",
    })
}

pub fn show(runs: &[Run]) -> String {
    let row = |&Run { command, concurrency, seconds }: &Run| {
        let waiting = LATENCY.as_secs_f64() * AGENTS.div_ceil(concurrency) as f64;
        [format!("`{command}`"), concurrency.to_string(), format!("{seconds:.1}"), format!("{waiting:.1}")]
    };
    table(
        [&format!("On {AGENTS} agents"), "Nodes at once", "Time, s", "The latency alone, s"],
        runs.iter().map(row),
    )
}
