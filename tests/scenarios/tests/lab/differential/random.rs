//! Seeded random Services, tried from every kind of client on every kind of address.

use std::collections::BTreeSet;
use std::env;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::{Map, Value, json};
use tidegate_lab::{Family, Transport, Xdp};
use tidegate_scenarios::{Request, Twins};

use super::traffic::{self, Outcomes, Seen};
use super::{exceptions, health};

const SERVICES_A_SEED: usize = 24;

const HOSTS: &str = "
pods:
  client-a: {node: a}
  client-b: {node: b}
  web-a1: {node: a}
  web-a2: {node: a}
  web-b1: {node: b}
  web-b2: {node: b}
outside: {distant: 198.51.100.7, database: 198.51.100.8}
";
const BACKENDS: [&str; 7] = ["web-a1", "web-a2", "web-b1", "web-b2", "node-a", "node-b", "database"];
const CLIENTS: [&str; 6] = ["client-a", "client-b", "web-a1", "outside", "distant", "node-a"];

/// `TIDEGATE_SEEDS=7,8,9` tries others. An odd seed runs with XDP, an even one with tc alone.
#[test]
fn random_services_answer_alike() -> Result<()> {
    let seeds = env::var("TIDEGATE_SEEDS").unwrap_or_else(|_| "1".into());
    seeds.split(',').try_for_each(|seed| try_seed(seed.parse()?).with_context(|| format!("seed {seed}")))
}

fn try_seed(seed: u64) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let (mut services, mut slices) = (Map::new(), Map::new());
    for number in 0..SERVICES_A_SEED {
        let name = format!("s{number}");
        let (service, backends) = (service(&mut rng), backends(&mut rng));
        // The second slice repeats an endpoint of the first, as happens while one moves between slices.
        // Between copies that disagree, kube-proxy 1.34 chooses by chance.
        if let Some(repeated) = backends.first().filter(|_| rng.u8(..4) == 0) {
            slices.insert(format!("{name}-copy"), json!({"service": name, "backends": [repeated]}));
        }
        slices.insert(name.clone(), json!({"service": name, "backends": backends}));
        services.insert(name, service);
    }

    let mut twins = Twins::new(if seed % 2 == 1 { Xdp::Native } else { Xdp::Off })?;
    twins.play(HOSTS)?;
    twins.play(&json!({"services": services, "slices": slices}).to_string())?;
    // kube-proxy opens health check ports after its rules are in force, but before its next sync.
    twins.settle()?;

    let mut failures = String::new();
    for (name, service) in &services {
        if let Err(error) = compare(&twins, name, service) {
            let slices: Vec<_> = slices.values().filter(|slice| slice["service"] == *name).collect();
            failures += &format!("\n\n{name}: {service} {}\n{error:#}", json!(slices));
        }
    }
    ensure!(failures.is_empty(), "{failures}");
    Ok(())
}

fn compare(twins: &Twins, name: &str, service: &Value) -> Result<()> {
    let mut places = vec![name.to_owned()];
    let mut add = |suffixes: &[&str]| places.extend(suffixes.iter().map(|suffix| format!("{name}@{suffix}")));
    match service["type"].as_str() {
        Some("LoadBalancer") => add(&["lb", "node-a", "node-b"]),
        Some("NodePort") => add(&["node-a", "node-b"]),
        _ => {}
    }
    if service["externalIp"] == true {
        add(&["external"]);
    }
    let ports = service["ports"].as_array().context("no ports")?;
    let (unserved, requests): (Vec<_>, Vec<_>) =
        requests(twins, &places, &CLIENTS)?.into_iter().partition(|request| {
            let other = if request.transport == Transport::Tcp { "/udp" } else { "/tcp" };
            ports.iter().all(|port| port.as_str().is_some_and(|port| port.ends_with(other)))
        });
    traffic::compare_by(twins, &unserved, |request, proxy, ours| {
        exceptions::alike(request, proxy, ours) || exceptions::only_we_refuse_the_port(request, proxy, ours)
    })?;
    if service["spec"]["sessionAffinity"] == "ClientIP" {
        // Each client's first connection makes its choice. Two at once could each make one.
        traffic::compare_by(twins, &requests, |_, _, _| true)?;
        let is_local = service["spec"]["externalTrafficPolicy"] == "Local";
        traffic::compare_by(twins, &requests, |request, proxy, ours| {
            // On this path either side may stick to a backend whose replies are lost.
            let may_lose = is_local && exceptions::goes_to_other_node(request);
            let is_sticky = |seen: &Outcomes| is_sticky(seen) || may_lose && seen.iter().eq([&Seen::Silence]);
            (is_sticky(proxy) && is_sticky(ours))
                || exceptions::alike(request, proxy, ours) && ours.len() == 1
        })?;
    } else {
        traffic::compare(twins, &requests)?;
    }
    if service["type"] == "LoadBalancer" && service["spec"]["externalTrafficPolicy"] == "Local" {
        health::compare_service(twins, name)?;
    }
    Ok(())
}

/// In both families and over both transports, whether or not the Service has them.
pub fn requests(twins: &Twins, places: &[String], clients: &[&str]) -> Result<Vec<Request>> {
    let mut requests = Vec::new();
    for (place, family) in places.iter().flat_map(|place| Family::ALL.map(|family| (place, family))) {
        let target = twins.lab.target(place, 80, family)?;
        for transport in [Transport::Tcp, Transport::Udp] {
            requests.extend(clients.iter().map(|&client| Request {
                client: client.into(),
                transport,
                target,
            }));
        }
    }
    Ok(requests)
}

fn is_sticky(outcomes: &Outcomes) -> bool {
    outcomes.len() == 1 && matches!(outcomes.first(), Some(Seen::Answer { .. }))
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn service(rng: &mut Rng) -> Value {
    let kind = pick(rng, &["ClusterIP", "NodePort", "LoadBalancer", "LoadBalancer"]);
    let external_ip = rng.u8(..3) == 0;
    let mut service = json!({
        "type": kind,
        "family": pick(rng, &[None, None, None, Some(4), Some(6)]),
        "ports": pick(rng, &[&["80:8080"][..], &["80:80"], &["80:8080/tcp", "80:53/udp"], &["80:81/tcp"], &["80:81/udp"]]),
        "externalIp": external_ip,
        "headless": kind == "ClusterIP" && rng.u8(..6) == 0,
        "spec": {
            "internalTrafficPolicy": pick(rng, &["Cluster", "Cluster", "Local"]),
            "sessionAffinity": pick(rng, &["None", "None", "None", "None", "ClientIP"]),
        },
    });
    if kind != "ClusterIP" || external_ip {
        service["spec"]["externalTrafficPolicy"] = pick(rng, &["Cluster", "Local"]).into();
    }
    if kind == "LoadBalancer" {
        service["ipMode"] = pick(rng, &["VIP", "VIP", "VIP", "Proxy"]).into();
        let ranges = ["distant", " 192.168.100.0/24 ", "10.244.1.0/24", "node-a", "0.0.0.0/0"];
        let ranges: BTreeSet<_> = (0..rng.u8(..3)).map(|_| pick(rng, &ranges)).collect();
        service["sourceRanges"] = json!(ranges);
        service["rangeFamily"] = json!(pick(rng, &[None, None, Some(4), Some(6)]));
    }
    if rng.u8(..12) == 0 {
        service["labels"] = json!({"service.kubernetes.io/service-proxy-name": "another"});
    }
    service
}

fn backends(rng: &mut Rng) -> Vec<String> {
    let states: &[&str] = pick(
        rng,
        &[
            &[""][..],
            &["", "", " unready", " terminating", " stopped"],
            &["", " terminating"],
            &[" unready", " terminating", " terminating", " stopped"],
        ],
    );
    let hints: &[&str] = pick(
        rng,
        &[
            &[""][..],
            &[""],
            &[" for zone-a", " for zone-b", " for zone-a zone-b"],
            &[" for node-a zone-b", " for node-b zone-a", " for node-b zone-b"],
            &["", " for zone-a", " for node-a", " for node-b zone-a"],
        ],
    );
    let mut hosts = BACKENDS;
    rng.shuffle(&mut hosts);
    let count = pick(rng, &[0, 1, 1, 2, 2, 3, 3, 4]);
    hosts[..count].iter().map(|host| format!("{host}{}{}", pick(rng, states), pick(rng, hints))).collect()
}
