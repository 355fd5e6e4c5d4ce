//! An HTTP service's latency under each algorithm, when one of its backends is ten times slower.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use socket2::SockRef;
use tidegate_lab::address::{Node, SERVICES};
use tidegate_lab::objects::{self, Edit, Port, endpoint, manifest};
use tidegate_lab::{Agent, Cluster, Family, Pod, Source, TIMEOUT, Xdp, tidegate_binary};

use crate::report::table;

const ALGORITHMS: [&str; 3] = ["random", "round-robin", "least-connection"];
/// What each backend takes for a request, in ms.
const WORK: [u64; 4] = [3, 3, 3, 30];
const CLIENTS: usize = 16;
const ROUNDS: usize = 3;
const ROUND: Duration = Duration::from_secs(1);
const PORT: u16 = 8000;
const MOST_RATIO: f64 = 0.5;

/// In ms.
#[derive(Serialize)]
pub struct Latency {
    algorithm: &'static str,
    requests: usize,
    mean: f64,
    /// The 50th, 90th and 99th.
    percentiles: [f64; 3],
}

pub fn measure() -> Result<Vec<Latency>> {
    progress!("Timing HTTP requests under each algorithm");
    let cluster = Cluster::new(Xdp::Off)?;
    let client = cluster.add_pod("client", Node::A, Node::A.pods().host(2))?;
    let add_backend = |number| cluster.add_pod("backend", Node::B, Node::B.pods().host(number));
    let backends = (2..).take(WORK.len()).map(add_backend).collect::<Result<Vec<_>>>()?;
    let (file, ports) = (cluster.folder().join("cluster.yaml"), [Port::tcp(PORT)]);
    let services = (1..).zip(ALGORITHMS).flat_map(|(number, name)| {
        let endpoints = backends.iter().map(|it| endpoint(it.address, Some(Node::B.name())));
        let service =
            objects::service(name, [SERVICES.host(number)], &ports).annotation("tidegate.io/algorithm", name);
        [service, objects::slice(name, Family::V4, &ports, endpoints)]
    });
    fs::write(&file, manifest(services))?;
    let mut agent = Agent::new(&cluster, Node::A, &tidegate_binary()?, Source::Manifests(file));
    agent.start()?;
    agent.wait_ready()?;

    let listen = |pod: &Pod| Ok(pod.netns.run(|| TcpListener::bind((pod.address, PORT)))?);
    let listeners = backends.iter().map(listen).collect::<Result<Vec<_>>>()?;
    let mut times = ALGORITHMS.map(|_| Vec::new());
    thread::scope(|scope| {
        for (listener, work) in listeners.iter().zip(WORK).flat_map(|it| [it; CLIENTS]) {
            scope.spawn(move || serve(listener, Duration::from_millis(work)));
        }
        let outcome = (0..ROUNDS).try_for_each(|_| {
            (1..).zip(&mut times).try_for_each(|(number, times)| {
                client.netns.run(|| load(SERVICES.host(number))).map(|round| times.extend(round))
            })
        });
        listeners.iter().for_each(|it| _ = SockRef::from(it).shutdown(Shutdown::Both));
        outcome
    })?;
    Ok(ALGORITHMS.into_iter().zip(times).map(summarise).collect())
}

fn serve(listener: &TcpListener, work: Duration) {
    while let Ok((mut stream, _)) = listener.accept() {
        BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
        thread::sleep(work);
        let _ = stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok");
    }
}

/// Each client makes one request after another, on a new connection each.
fn load(service: Ipv4Addr) -> Result<Vec<f64>> {
    let end = Instant::now() + ROUND;
    let request = || {
        let (started, mut answer) = (Instant::now(), String::new());
        let mut stream = TcpStream::connect_timeout(&(service, PORT).into(), TIMEOUT)?;
        stream.write_all(b"GET / HTTP/1.1\r\nHost: web\r\nConnection: close\r\n\r\n")?;
        stream.read_to_string(&mut answer)?;
        ensure!(answer.ends_with("ok"), "{answer:?}");
        Ok(started.elapsed().as_secs_f64() * 1e3)
    };
    let client = || std::iter::from_fn(|| (Instant::now() < end).then(request)).collect::<Result<Vec<_>>>();
    thread::scope(|scope| {
        let clients = Vec::from_iter((0..CLIENTS).map(|_| scope.spawn(client)));
        Ok(clients
            .into_iter()
            .map(|it| it.join().expect("a client does not panic"))
            .collect::<Result<Vec<_>>>()?
            .concat())
    })
}

fn summarise((algorithm, mut times): (&'static str, Vec<f64>)) -> Latency {
    times.sort_by(f64::total_cmp);
    let (requests, percentiles) = (times.len(), [50, 90, 99].map(|it| times[times.len() * it / 100]));
    Latency { algorithm, requests, mean: times.iter().sum::<f64>() / requests as f64, percentiles }
}

pub fn show(all: &[Latency]) -> String {
    let row = |it: &Latency| {
        let (ratio, [median, high, highest]) =
            (it.mean / all[0].mean, it.percentiles.map(|it| format!("{it:.1}")));
        let target = match it.algorithm {
            "least-connection" => {
                format!("at most {MOST_RATIO}: {}", if ratio <= MOST_RATIO { "met" } else { "missed" })
            }
            _ => String::new(),
        };
        [
            format!("`{}`", it.algorithm),
            it.requests.to_string(),
            median,
            high,
            highest,
            format!("{:.1}", it.mean),
            format!("{ratio:.2}"),
            target,
        ]
    };
    table(
        ["Algorithm", "Requests", "Median, ms", "90th", "99th", "Mean", "To `random`", "Target"],
        all.iter().map(row),
    )
}
