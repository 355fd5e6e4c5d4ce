//! How long one namespace's change takes to reach packets, while another churns as fast as the agent reads.

mod server;

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use tidegate_lab::address::{Node, SERVICES};
use tidegate_lab::{
    Agent, Cluster, Connection, Outcome, PATIENCE, Source, Transport, Xdp, eventually, tidegate_binary,
};

use self::server::Server;
use crate::objects::Service;
use crate::report::{table, verdict};
use crate::spread::Spread;

const SAMPLES: usize = 100;
const BETWEEN_PROBES: Duration = Duration::from_micros(100);
/// A revocation can catch an answer on its way.
const LOST: Duration = Duration::from_millis(1);
const CHURNING_SERVICES: u32 = 2000;
/// Of each churning object. A change that comes round to the version in force would cost nothing.
const VERSIONS: u32 = 5;

#[derive(Serialize)]
pub struct Latency {
    change: &'static str,
    churn: &'static str,
    churn_a_second: f64,
    quiet_ms: Spread,
    busy_ms: Spread,
    slowest_busy_ms: f64,
}

pub fn show(latencies: &[Latency]) -> String {
    let row = |it: &Latency| {
        let limit = f64::max(2.0 * it.quiet_ms.median, it.quiet_ms.median + 10.0);
        [
            it.change.into(),
            it.churn.into(),
            format!("{:.0}", it.churn_a_second),
            format!("{:.1}", it.quiet_ms),
            format!("{:.1}", it.busy_ms),
            format!("{:.1}", it.slowest_busy_ms),
            verdict(format!("at most {limit:.1}"), it.busy_ms.median <= limit),
        ]
    };
    let headings =
        ["Change", "Beside churn of", "Changes a second", "Quiet, ms", "Busy, ms", "Slowest, ms", "Target"];
    table(headings, latencies.iter().map(row))
}

/// Two versions of an object, and what a flow meets under each: a server's name, or a refusal.
struct Switch {
    name: &'static str,
    flow: Connection,
    versions: [(Value, Option<&'static str>); 2],
}

impl Switch {
    /// Milliseconds from sending the second version until the flow shows it.
    fn time(&self, server: &Server) -> Result<Vec<f64>> {
        let sample = |_| {
            server.send(&self.versions[0].0)?;
            self.await_version(0)?;
            // Otherwise each sample would begin just as a sync ends.
            thread::sleep(Duration::from_micros(fastrand::u64(5_000..15_000)));
            // A late answer must not count for a later probe.
            while self.flow.listen(BETWEEN_PROBES)? != Outcome::Silence {}
            self.await_version(0)?;
            let start = Instant::now();
            server.send(&self.versions[1].0)?;
            self.await_version(1)?;
            Ok(start.elapsed().as_secs_f64() * 1e3)
        };
        (0..SAMPLES).map(sample).collect()
    }

    fn await_version(&self, version: usize) -> Result<()> {
        let (wanted, start) = (self.versions[version].1, Instant::now());
        loop {
            match self.flow.ask(LOST)? {
                Outcome::Answered(answer) if Some(answer.server.as_str()) == wanted => return Ok(()),
                Outcome::Refused if wanted.is_none() => return Ok(()),
                other => ensure!(start.elapsed() < PATIENCE, "{}: still {other:?}", self.name),
            }
            thread::sleep(BETWEEN_PROBES);
        }
    }
}

pub fn measure() -> Result<Vec<Latency>> {
    progress!("Timing changes beside a namespace that churns");
    let cluster = Cluster::new(Xdp::Off)?;
    let server = Server::start(&cluster.node(Node::A).netns)?;
    let add_pod = |name, number| cluster.add_pod(name, Node::A, Node::A.pods().host(number));
    let pods = [add_pod("client", 10)?, add_pod("one", 11)?, add_pod("two", 12)?, add_pod("guarded", 13)?];
    let [client, one, two, guarded] = &pods;
    let agent = start_agent(&cluster, &server)?;

    for pod in &pods {
        let spec = json!({"nodeName": Node::A.name(), "containers": [{"name": "web", "image": "web"}]});
        let mut object = quiet("v1", "Pod", &pod.name, json!({"app": pod.name}));
        (object["spec"], object["status"]) =
            (spec, json!({"phase": "Running", "podIPs": [{"ip": pod.address}]}));
        server.send(&object)?;
    }
    let (mut service, cluster_ip) = (quiet("v1", "Service", "web", json!({})), SERVICES.host(10));
    service["spec"] = json!({"clusterIP": cluster_ip, "ports": [{"port": 80, "protocol": "UDP"}]});
    server.send(&service)?;
    server.send(&slice(one.address))?;
    Service::first(CHURNING_SERVICES).try_for_each(|service| server.send(&service.objects()[0]))?;
    eventually(|| {
        ensure!(agent.metrics()?.sum(r#"tidegate_map_entries{map="frontends"}"#)? > CHURNING_SERVICES.into());
        Ok(())
    })?;

    let flow = |address: Ipv4Addr| client.open(Transport::Udp, None, (address, 80).into());
    let switches = [
        Switch {
            name: "replace an endpoint",
            flow: flow(cluster_ip)?,
            versions: [(slice(one.address), Some("one")), (slice(two.address), Some("two"))],
        },
        Switch {
            name: "revoke a permission",
            flow: flow(guarded.address)?,
            versions: [(policy("client"), Some("guarded")), (policy("nobody"), None)],
        },
    ];
    let mut latencies = Vec::new();
    for (churn, objects) in [("EndpointSlice", churning_slices()), ("Pod", churning_pods())] {
        // The quiet cluster has the same objects, at rest.
        let loaded = changes(&agent)? + objects.len() as u64;
        objects.iter().try_for_each(|object| server.send(object))?;
        eventually(|| {
            ensure!(changes(&agent)? >= loaded, "the agent has not read every {churn}");
            Ok(())
        })?;
        let quiet = switches.iter().map(|switch| switch.time(&server).map(Spread::of));
        let quiet_ms = quiet.collect::<Result<Vec<_>>>()?;

        server.repeat(churn, &objects)?;
        for (switch, &quiet_ms) in switches.iter().zip(&quiet_ms) {
            let (before, start) = (changes(&agent)?, Instant::now());
            let busy = switch.time(&server)?;
            latencies.push(Latency {
                change: switch.name,
                churn,
                churn_a_second: (changes(&agent)? - before) as f64 / start.elapsed().as_secs_f64(),
                quiet_ms,
                slowest_busy_ms: busy.iter().copied().fold(0.0, f64::max),
                busy_ms: Spread::of(busy),
            });
        }
        server.repeat(churn, &[])?;
    }
    Ok(latencies)
}

fn start_agent(cluster: &Cluster, server: &Server) -> Result<Agent> {
    let path = cluster.folder().join("kubeconfig");
    let kubeconfig = json!({
        "clusters": [{"name": "bench", "cluster": {"server": format!("http://{}", server.address)}}],
        "contexts": [{"name": "bench", "context": {"cluster": "bench"}}],
        "current-context": "bench",
    });
    fs::write(&path, kubeconfig.to_string())?;
    let mut agent = Agent::new(cluster, Node::A, &tidegate_binary()?, Source::Kubeconfig(path));
    // A refusal shows a revocation at once, where silence would have to be waited out.
    agent.flags = vec!["--policy-reject".into(), "--api-timeout=300".into()];
    agent.start()?;
    agent.wait_ready()?;
    Ok(agent)
}

/// All that the agent has read and dealt with.
fn changes(agent: &Agent) -> Result<u64> {
    let metrics = agent.metrics()?;
    Ok(metrics.sum("tidegate_queue_wait_seconds_count")? + metrics.sum("tidegate_queue_coalesced_total")?)
}

fn quiet(version: &str, kind: &str, name: &str, labels: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"namespace": "quiet", "name": name, "labels": labels}})
}

fn slice(backend: Ipv4Addr) -> Value {
    let mut slice =
        quiet("discovery.k8s.io/v1", "EndpointSlice", "web", json!({"kubernetes.io/service-name": "web"}));
    slice["addressType"] = json!("IPv4");
    slice["ports"] = json!([{"name": "", "port": 80, "protocol": "UDP"}]);
    slice["endpoints"] = json!([{"addresses": [backend]}]);
    slice
}

/// It also admits half of the churning pods, so that their changes reach the maps.
fn policy(admitted: &str) -> Value {
    let pods = |key: &str, value: &str| json!({"matchLabels": {key: value}});
    let from = json!([{"podSelector": pods("app", admitted)}, {"namespaceSelector": {}, "podSelector": pods("side", "0")}]);
    let mut policy = quiet("networking.k8s.io/v1", "NetworkPolicy", "guard", json!({}));
    policy["spec"] = json!({"podSelector": pods("app", "guarded"), "policyTypes": ["Ingress"], "ingress": [{"from": from}]});
    policy
}

/// Each replaces all the endpoints of its Service.
fn churning_slices() -> Vec<Value> {
    let round = |version| {
        Service::first(CHURNING_SERVICES)
            .map(move |it| it.slice(Service(it.0 + version * CHURNING_SERVICES).pods()))
    };
    (0..VERSIONS).flat_map(round).collect()
}

/// Each gains or loses a permission.
fn churning_pods() -> Vec<Value> {
    let round = |side: u32| {
        Service::first(CHURNING_SERVICES / 10).flat_map(Service::pod_objects).map(move |mut pod| {
            pod["metadata"]["labels"]["side"] = side.to_string().into();
            pod
        })
    };
    (0..2).flat_map(round).collect()
}
