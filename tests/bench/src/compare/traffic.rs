//! TCP from a pod: through a ClusterIP, or straight to the backend on the side with no dataplane.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use socket2::SockRef;
use tidegate_lab::{Outcome, PORTS, SILENCE, TIMEOUT, Transport, UPLINK};

use super::probes::{Role, TRAFFIC_PORT};
use super::{Dataplane, Figures, Lab, Limit, Rival, Row, Side, overlay};
use crate::spread::Spread;
use crate::timing::stay_on_cpu;

const ROUNDS: usize = 61;
const CONNECTIONS: usize = 160;
const REQUESTS: usize = 400;
const BULK: Duration = Duration::from_millis(40);
const BLOCK: usize = 128 << 10;

/// Where the server's thread runs.
#[derive(Clone, Copy)]
enum Cpus {
    Two,
    /// No idle CPU has to be woken, which leaves the dataplane a larger share of the time.
    One,
}

#[derive(Clone, Copy)]
struct Path {
    backend: Role,
    cpus: Cpus,
}

const SAME_NODE: Path = Path { backend: Role::Near, cpus: Cpus::Two };
const OTHER_NODE: Path = Path { backend: Role::Far, ..SAME_NODE };

/// Both nodes of every side are programmed, and every dataplane is paused.
pub fn measure(lab: &mut Lab, figures: &mut Figures) -> Result<()> {
    let by_wire = [
        ("same node", SAME_NODE),
        ("other node", OTHER_NODE),
        ("same node and CPU", Path { cpus: Cpus::One, ..SAME_NODE }),
        ("other node, one CPU", Path { cpus: Cpus::One, ..OTHER_NODE }),
    ];
    measure_paths(lab, figures, &by_wire)?;
    set_overlay(lab, true)?;
    measure_paths(lab, figures, &[("other node by VXLAN", OTHER_NODE)])?;
    set_overlay(lab, false)?;
    lab.tidegate_mut().restart_agents(&[])
}

fn set_overlay(lab: &Lab, is_on: bool) -> Result<()> {
    for side in &lab.sides {
        if is_on { overlay::add(&side.cluster) } else { overlay::remove(&side.cluster) }?;
        let set_mtu = format!("link set {UPLINK} mtu {}", if is_on { overlay::MTU } else { 1500 });
        [Role::Client, Role::Far]
            .into_iter()
            .try_for_each(|role| side.pod(role).netns.ip(&set_mtu).map(drop))?;
    }
    Ok(())
}

/// With Tidegate's default flags, and then with host routing.
fn measure_paths(lab: &mut Lab, figures: &mut Figures, paths: &[(&str, Path)]) -> Result<()> {
    lab.tidegate_mut().restart_agents(&[])?;
    for &(place, path) in paths {
        let [connecting, asking, bulk] = rows(lab, place, path)?;
        figures.add(
            connecting
                .target(Rival::NoDataplane, Limit::AtMost(1.05))
                .target(Rival::Nftables, Limit::AtMost(0.9)),
        );
        figures.add(
            asking
                .target(Rival::NoDataplane, Limit::AtMost(1.05))
                .target(Rival::KubeProxy, Limit::AtMost(1.0)),
        );
        figures.add(bulk.target(Rival::NoDataplane, Limit::AtLeast(0.97)));
    }
    lab.tidegate_mut().restart_agents(&["--host-routing"])?;
    for &(place, path) in paths {
        let limits = [Limit::AtMost(0.95), Limit::AtMost(0.85), Limit::AtLeast(1.05)];
        let rows = rows(lab, &format!("{place}, host routing"), path)?.into_iter().zip(limits);
        rows.for_each(|(row, limit)| figures.add(row.target(Rival::NoDataplane, limit)));
    }
    Ok(())
}

fn rows(lab: &Lab, place: &str, path: Path) -> Result<[Row; 3]> {
    progress!("Timing TCP to a backend on the {place}");
    check_policy(lab)?;
    let row = |what: &str, unit: &str, sample: fn(&Side, Path) -> Result<f64>| {
        anyhow::Ok(Row::new(
            format!("{what}, {place}, {unit}"),
            &lab.interleave(ROUNDS, |side| sample(side, path))?,
        ))
    };
    Ok([
        row("TCP connect", "µs", connect)?,
        row("Request and response", "µs", exchange)?,
        row("Bulk TCP", "Gbit/s", pour)?,
    ])
}

/// A point of the chart for each side. Node A of every side is programmed.
pub fn add_to_chart(lab: &Lab, figures: &mut Figures) -> Result<()> {
    check_policy(lab)?;
    for (side, spread) in lab.interleave(ROUNDS, |side| connect(side, SAME_NODE))?.spreads() {
        figures.connect_us.entry(side).or_default().push((lab.services, spread));
    }
    Ok(())
}

/// Every pod answers on this port, and the policy does not allow it.
fn check_policy(lab: &Lab) -> Result<()> {
    let closed = (Role::Near.address(), PORTS[0]).into();
    let outcome = lab.tidegate().pod(Role::Client).ask(Transport::Tcp, closed, SILENCE)?;
    ensure!(outcome == Outcome::Silence, "the policy is not in force: {outcome:?}");
    Ok(())
}

/// The median µs that `connect` takes. The backend must greet each connection before the next is made.
fn connect(side: &Side, path: Path) -> Result<f64> {
    let serve = |listener: &TcpListener| {
        (0..CONNECTIONS).try_for_each(|_| {
            let mut stream = listener.accept()?.0;
            stream.write_all(b"!")?;
            // The client ends it with a reset, so that no port waits out TIME_WAIT.
            let _ = stream.read(&mut [0]);
            Ok(())
        })
    };
    converse(side, path, serve, |targets| {
        let time = |target: &SocketAddr| {
            let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None)?;
            be_impatient(&socket)?;
            let (target, started) = ((*target).into(), Instant::now());
            socket.connect(&target)?;
            let time = microseconds(started);
            (&socket).read_exact(&mut [0])?;
            Ok(time)
        };
        Ok(Spread::of(targets.iter().cycle().take(CONNECTIONS).map(time).collect::<io::Result<Vec<_>>>()?)
            .median)
    })
}

/// The median µs for 64 bytes to go and come back, on one connection.
fn exchange(side: &Side, path: Path) -> Result<f64> {
    let serve = |listener: &TcpListener| {
        let (mut stream, mut message) = (listener.accept()?.0, [0; 64]);
        stream.set_nodelay(true)?;
        (0..REQUESTS)
            .try_for_each(|_| stream.read_exact(&mut message).and_then(|()| stream.write_all(&message)))
    };
    converse(side, path, serve, |targets| {
        let mut stream = open(targets)?;
        let time = |number: usize| {
            let (request, mut response, started) = ([number as u8; 64], [0; 64], Instant::now());
            stream.write_all(&request)?;
            stream.read_exact(&mut response)?;
            let time = microseconds(started);
            ensure!(response == request, "a response is not its request");
            Ok(time)
        };
        Ok(Spread::of((0..REQUESTS).map(time).collect::<Result<Vec<_>>>()?).median)
    })
}

/// Gbit/s on one connection, until the backend says how much it has read.
fn pour(side: &Side, path: Path) -> Result<f64> {
    let serve = |listener: &TcpListener| {
        let (mut stream, mut block, mut total) = (listener.accept()?.0, vec![0; BLOCK], 0);
        while let length @ 1.. = stream.read(&mut block)? {
            total += length;
        }
        stream.write_all(&total.to_ne_bytes())
    };
    converse(side, path, serve, |targets| {
        let (mut stream, block, mut sent) = (open(targets)?, vec![1; BLOCK], 0);
        let (mut received, started) = ([0; size_of::<usize>()], Instant::now());
        while started.elapsed() < BULK {
            stream.write_all(&block)?;
            sent += BLOCK;
        }
        stream.shutdown(Shutdown::Write)?;
        stream.read_exact(&mut received)?;
        ensure!(usize::from_ne_bytes(received) == sent, "the backend did not get all {sent} bytes");
        Ok(sent as f64 * 8.0 / microseconds(started) / 1e3)
    })
}

/// Runs a server in the backend's pod and a client in the client's, each on a thread that is tied to a CPU.
fn converse(
    side: &Side,
    Path { backend, cpus }: Path,
    serve: impl FnOnce(&TcpListener) -> io::Result<()> + Send,
    ask: impl FnOnce(&[SocketAddr]) -> Result<f64> + Send,
) -> Result<f64> {
    let addresses: Vec<Ipv4Addr> = if side.dataplane == Dataplane::None {
        vec![backend.address()]
    } else {
        backend.cluster_ips().collect()
    };
    let targets =
        Vec::from_iter(addresses.into_iter().map(|address| SocketAddr::from((address, TRAFFIC_PORT))));
    let listener = side.pod(backend).netns.run(|| TcpListener::bind((backend.address(), TRAFFIC_PORT)))?;
    // Its connections inherit the limit.
    SockRef::from(&listener).set_read_timeout(Some(TIMEOUT))?;
    thread::scope(|scope| {
        let server = scope.spawn(|| {
            stay_on_cpu(match cpus {
                Cpus::Two => 1,
                Cpus::One => 0,
            })?;
            serve(&listener).context("the backend failed")
        });
        let figure = side.pod(Role::Client).netns.run(|| stay_on_cpu(0).and_then(|()| ask(&targets)));
        let served = server.join().expect("the server does not panic");
        figure.context("the client failed").and_then(|figure| served.map(|()| figure))
    })
}

fn open(targets: &[SocketAddr]) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&targets[fastrand::usize(..targets.len())], TIMEOUT)?;
    stream.set_nodelay(true)?;
    be_impatient(&SockRef::from(&stream))?;
    Ok(stream)
}

fn be_impatient(socket: &socket2::Socket) -> io::Result<()> {
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.set_linger(Some(Duration::ZERO))
}

fn microseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e6
}
