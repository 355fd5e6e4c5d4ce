//! One node whose agent is started with a test's own flags, and the objects to give it.

use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::{Node, SERVICES, twins};
use tidegate_lab::objects::{self, Edit, Port, endpoint};
use tidegate_lab::{
    Agent, Cluster, Daemon, Family, Host, Metrics, Source, TIMEOUT, Xdp, eventually, output_of,
    tidegate_binary,
};
use tidegate_scenarios::on_small_node;

pub const CLUSTER_IP: Ipv4Addr = SERVICES.host(10);
pub const NODE_PORT: u16 = 30080;
pub const CHECK_PORT: u16 = 32000;
pub const METRICS_PORT: u16 = 10249;
pub const HEALTH_PORT: u16 = 10256;

pub struct TestNode {
    process: Option<Daemon>,
    /// Only for its commands.
    agent: Agent,
    pub cluster: Cluster,
}

#[derive(Debug)]
pub struct Page {
    pub status: u16,
    /// As sent, and sorted, without `Date` and `Connection`.
    pub headers: Vec<String>,
    pub body: String,
}

impl TestNode {
    pub fn new(objects: &[Value]) -> Result<Self> {
        let cluster = Cluster::new(Xdp::Off)?;
        let source = Source::Manifests(cluster.folder().join("objects.json"));
        let agent = on_small_node(Agent::new(&cluster, Node::A, &tidegate_binary()?, source));
        let node = Self { process: None, agent, cluster };
        node.publish(objects)?;
        Ok(node)
    }

    pub fn host(&self) -> &Host {
        self.cluster.node(Node::A)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.cluster.folder().join(name)
    }

    pub fn publish(&self, objects: &[Value]) -> Result<()> {
        fs::write(
            self.path("draft"),
            json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
        )?;
        Ok(fs::rename(self.path("draft"), self.path("objects.json"))?)
    }

    /// `tidegate agent` with space-separated flags, which may name files in the cluster's folder.
    pub fn agent_command(&self, flags: &str) -> Command {
        let mut command = self.agent.command("agent");
        command.current_dir(self.cluster.folder()).env_remove("RUST_LOG").env("NODE_NAME", Node::A.name());
        command.args(flags.split_whitespace());
        command
    }

    /// Replaces the agent with one that follows what is published.
    pub fn start(&mut self, flags: &str) -> Result<()> {
        self.start_with_source(&format!("--manifests objects.json {flags}"))
    }

    pub fn start_with_source(&mut self, flags: &str) -> Result<()> {
        self.stop();
        fs::write(self.path("log"), "")?;
        let mut process = Daemon::start(self.agent_command(flags), &self.path("log"))?;
        process.wait_until(|| {
            ensure!(self.status()?["ready"] == true, "the agent is not ready");
            Ok(())
        })?;
        self.process = Some(process);
        Ok(())
    }

    pub fn stop(&mut self) {
        self.process = None;
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.path("log"))?)
    }

    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str(&output_of(self.agent.command("status").args(["-o", "json"]))?)?)
    }

    pub fn local_page(&self, port: u16, path: &str) -> Result<Page> {
        get(self.host(), (Ipv4Addr::LOCALHOST, port).into(), path)
    }

    /// The health check, as a load balancer asks for it.
    pub fn check(&self, address: IpAddr) -> Result<Page> {
        get(&self.cluster.outside, (address, CHECK_PORT).into(), "/any/path")
    }

    pub fn metrics(&self) -> Result<Metrics> {
        Metrics::parse(&self.local_page(METRICS_PORT, "/metrics")?.body)
    }

    pub fn await_metric(&self, selector: &str, expected: u64) -> Result<Metrics> {
        eventually(|| {
            let metrics = self.metrics()?;
            let found = metrics.sum(selector)?;
            ensure!(found == expected, "{selector} is {found}, not {expected}");
            Ok(metrics)
        })
    }
}

pub fn get(client: &Host, server: SocketAddr, path: &str) -> Result<Page> {
    let mut stream = client.netns.run(|| TcpStream::connect_timeout(&server, TIMEOUT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").context("the response has no body")?;
    let varies = |line: &&str| line.starts_with("Date:") || line.starts_with("Connection:");
    let mut headers: Vec<_> = head.lines().skip(1).filter(|line| !varies(line)).map(String::from).collect();
    headers.sort();
    let status = head.split(' ').nth(1).context("the response has no status")?.parse()?;
    Ok(Page { status, headers, body: body.into() })
}

pub fn await_status(expected: u16, ask: impl Fn() -> Result<Page>) -> Result<Page> {
    eventually(|| {
        let page = ask()?;
        ensure!(page.status == expected, "expected {expected}, got {page:?}");
        Ok(page)
    })
}

pub fn is_refused(outcome: Result<Page>) -> bool {
    let kind = outcome.err().and_then(|error| error.downcast_ref().map(std::io::Error::kind));
    kind == Some(std::io::ErrorKind::ConnectionRefused)
}

pub fn node_object() -> Value {
    let ranges = Family::ALL.map(|family| Node::A.pods().cidr(family));
    objects::node(Node::A.name(), twins(Node::A.address()), &ranges)
}

/// Dual-stack, with `externalTrafficPolicy: Local`.
pub fn web_service() -> Value {
    objects::service("web", twins(CLUSTER_IP), &[web_port()])
        .with("spec.type", "LoadBalancer")
        .with("spec.externalTrafficPolicy", "Local")
        .with("spec.healthCheckNodePort", CHECK_PORT)
}

/// With one ready IPv4 endpoint.
pub fn web_slice(node: Node, address: Ipv4Addr) -> Value {
    objects::slice("web", Family::V4, &[web_port()], [endpoint(address, Some(node.name()))])
}

fn web_port() -> Port {
    Port::tcp(80).to(8080).node_port(NODE_PORT)
}
