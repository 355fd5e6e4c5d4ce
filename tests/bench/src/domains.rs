//! What a `domainNames` rule costs a lookup and a new connection, beside a pod that is allowed by address.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;
use socket2::SockRef;
use tidegate_lab::address::{Node, OUTSIDE, SERVICES, twins};
use tidegate_lab::dns::Message;
use tidegate_lab::objects::{self, Edit, Port, app, endpoint, manifest};
use tidegate_lab::{Agent, Cluster, Family, Pod, Source, TIMEOUT, Xdp, start_dnsmasq, tidegate_binary};

use crate::report::table;
use crate::spread::Spread;
use crate::timing::stay_on_cpu;

const ROUNDS: usize = 101;
const BATCH: u32 = 200;
const RESOLVER: Ipv4Addr = SERVICES.host(10);
const PORT: u16 = 8443;
const NAME: &str = "api.eu.example.com";
/// It has a hundred addresses.
const WIDE_NAME: &str = "wide.example.com";
const MOST_RATIO: f64 = 1.1;

#[derive(Serialize)]
pub struct Cost {
    what: &'static str,
    /// In µs.
    by_address: Spread,
    by_name: Spread,
    /// Taken round by round.
    ratio: Spread,
}

pub fn measure() -> Result<Vec<Cost>> {
    progress!("Timing lookups and connections under a `domainNames` rule");
    let cluster = Cluster::new(Xdp::Off)?;
    let pod = |name, node: Node, number| cluster.add_pod(name, node, node.pods().host(number));
    let (clients, dns) =
        ([pod("by-address", Node::A, 2)?, pod("by-name", Node::A, 3)?], pod("dns", Node::B, 2)?);
    let file = cluster.folder().join("cluster.yaml");
    fs::write(&file, manifests(&clients, &dns))?;
    let mut agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, Source::Manifests(file));
    agent.flags.extend([format!("--dns-server={RESOLVER}"), "--dns-grace=1h".into()]);
    agent.start()?;
    agent.wait_ready()?;

    // With the resolver on the client's CPU, nothing wakes from idle, and the rule's share is at its largest.
    stay_on_cpu(0)?;
    let mut records = vec![format!("--host-record={NAME},{OUTSIDE}")];
    records.extend((0..100).map(|number| format!("--host-record={WIDE_NAME},198.18.0.{number}")));
    let _resolver = start_dnsmasq(
        &dns.netns,
        (&[dns.address.into()], 5353),
        &records,
        &cluster.folder().join("dns.log"),
    )?;
    let listener = cluster.outside.netns.run(|| TcpListener::bind((OUTSIDE, PORT)))?;
    let [narrow, wide] =
        [NAME, WIDE_NAME].map(|name| with_edns(Message::question(1, name, Family::V4).bytes()));
    let costs = vec![
        compare("A lookup", &clients, || look_up(&narrow))?,
        compare("A lookup of 100 addresses", &clients, || look_up(&wide))?,
        compare("A new connection", &clients, || connect(&listener))?,
    ];
    let learnt = agent.metrics()?.by("outcome", "tidegate_dns_answers_total")?["learnt"];
    ensure!(learnt == 2 * ROUNDS as u64 * u64::from(BATCH), "{learnt} answers were learnt");
    Ok(costs)
}

fn manifests(clients: &[Pod; 2], dns: &Pod) -> String {
    let ports = Port::tcp(53).to(5353).in_each(["UDP"]);
    let pods = clients
        .iter()
        .chain([dns])
        .map(|it| objects::pod(&it.name, twins(it.address)).label("app", &it.name));
    let peers = [json!({"networks": [format!("{OUTSIDE}/32")]}), json!({"domainNames": ["*.example.com"]})];
    let policies = clients.iter().zip(peers).map(|(pod, peer)| {
        let egress = json!([
            {"action": "Accept", "to": [{"namespaces": {}}]},
            {"action": "Accept", "to": [peer]},
            {"action": "Deny", "to": [{"networks": ["0.0.0.0/0"]}]},
        ]);
        json!({
            "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy", "metadata": {"name": pod.name},
            "spec": {"tier": "Admin", "priority": 1, "subject": {"pods": {"podSelector": app(&pod.name)}}, "egress": egress},
        })
    });
    let service = objects::service("dns", [RESOLVER], &ports);
    let slice = objects::slice("dns", Family::V4, &ports, [endpoint(dns.address, Some(Node::B.name()))]);
    manifest(pods.chain(policies).chain([service, slice]))
}

/// Adds the record that lets an answer have 4,096 bytes.
fn with_edns(mut question: Vec<u8>) -> Vec<u8> {
    question[11] = 1;
    question.extend([0, 0, 41, 16, 0, 0, 0, 0, 0, 0, 0]);
    question
}

/// From a new socket, as a C library's resolver does.
fn look_up(question: &[u8]) -> Result<Duration> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.connect((RESOLVER, 53))?;
    let started = Instant::now();
    socket.send(question)?;
    socket.recv(&mut [0; 4096])?;
    Ok(started.elapsed())
}

fn connect(listener: &TcpListener) -> Result<Duration> {
    let started = Instant::now();
    let stream = TcpStream::connect(SocketAddr::from((OUTSIDE, PORT)))?;
    let time = started.elapsed();
    // A reset leaves no port in TIME_WAIT.
    SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    let _accepted = listener.accept()?;
    drop(stream);
    Ok(time)
}

fn compare(
    what: &'static str,
    clients: &[Pod; 2],
    time: impl Fn() -> Result<Duration> + Sync,
) -> Result<Cost> {
    let mut rounds = [[0.0; 2]; ROUNDS];
    for (number, round) in rounds.iter_mut().enumerate() {
        for side in [number % 2, 1 - number % 2] {
            let times = clients[side].netns.run(|| (0..BATCH).map(|_| time()).collect::<Result<Vec<_>>>())?;
            round[side] = Spread::of(times.iter().map(|it| it.as_secs_f64() * 1e6)).median;
        }
    }
    let spread = |figure: fn(&[f64; 2]) -> f64| Spread::of(rounds.iter().map(figure));
    Ok(Cost {
        what,
        by_address: spread(|it| it[0]),
        by_name: spread(|it| it[1]),
        ratio: spread(|it| it[1] / it[0]),
    })
}

pub fn show(costs: &[Cost]) -> String {
    let row = |Cost { what, by_address, by_name, ratio }: &Cost| {
        let target =
            format!("at most {MOST_RATIO}: {}", if ratio.median <= MOST_RATIO { "met" } else { "missed" });
        [what.to_string(), format!("{by_address:.1}"), format!("{by_name:.1}"), format!("{ratio:.2}"), target]
    };
    table(["From a pod", "Allowed by address, µs", "By name, µs", "Ratio", "Target"], costs.iter().map(row))
}
