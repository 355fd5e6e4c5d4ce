//! Packets a second through a NodePort, to backends behind the node's uplink.
//!
//! ```text
//! packet socket ─ veth ─ XDP forwarder ─ veth ─ node ─ the same veth ─ sink
//! ```
//!
//! The forwarder hands the node batches of XDP frames, as a driver would. A kernel thread of the node's uplink
//! receives them, runs the dataplane, sends them on and runs the sink. Its CPU time is the measure.

use std::collections::BTreeSet;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType, bind, send, socket};
use tidegate_common::InterfaceIndex;
use tidegate_lab::address::Node;
use tidegate_lab::{Netns, PATIENCE, UPLINK, output_of};
use tidegate_packets::Yardsticks;
use tidegate_packets::craft::udp;

use super::probes::{NODE_PORT, REMOTE_BACKEND};
use super::{Dataplane, Figures, Lab, Limit, Pace, Rival, Row, Side};
use crate::objects::{ENDPOINTS, nth_address};
use crate::timing::Frame;

const FLOWS: u16 = 10_000;
const FIRST_PORT: u16 = 20_000;
const CLIENT: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const BACKEND_PORT: u16 = 80;
/// It makes a frame of 64 bytes.
const PAYLOAD: usize = 22;
const ROUNDS: usize = 15;
/// Over all flows in each round, after one that is not timed.
const PASSES: usize = 8;
/// How long frames gather before the forwarder takes them: about one batch of 64.
const GATHERING: Duration = Duration::from_micros(120);
/// Frames under way. A veth's ring has 256 places, and frees them 16 at a time.
const WINDOW: u64 = 224;
const BATCH: usize = 56;

/// Every dataplane is on node A, and paused.
pub fn measure(lab: &mut Lab, figures: &mut Figures) -> Result<()> {
    progress!("Timing packets through a NodePort");
    lab.sides.iter_mut().try_for_each(prepare)?;
    let mut lanes = lab.sides.iter().map(Lane::through).collect::<Result<Vec<_>>>()?;
    let mut frames = Vec::from_iter(clients().map(|client| udp(client, frontend(), PAYLOAD).frame()));
    fastrand::shuffle(&mut frames);
    let rates = lab.interleave(ROUNDS, |side| {
        let lane = lanes.iter_mut().find(|lane| lane.dataplane == side.dataplane);
        lane.context("the side has no lane")?.millions_a_second(&frames)
    })?;
    figures.packet_rate = rates.spreads();
    let row =
        Row::new("NodePort, million packets a second for each core; beside a bare XDP forwarder", &rates);
    figures.add(
        row.target(Rival::KubeProxy, Limit::AtLeast(3.0)).target(Rival::NoDataplane, Limit::AtLeast(0.6)),
    );
    Ok(())
}

fn frontend() -> SocketAddr {
    (Node::A.address(), NODE_PORT).into()
}

fn clients() -> impl Iterator<Item = SocketAddr> {
    (FIRST_PORT..FIRST_PORT + FLOWS).map(|port| (CLIENT, port).into())
}

/// Lets the node take XDP frames, and has real sockets open every flow and answer it.
fn prepare(side: &mut Side) -> Result<()> {
    let node = side.cluster.node(Node::A).netns.clone();
    match side.dataplane {
        Dataplane::None => return Ok(()),
        Dataplane::Tidegate => {
            side.cluster.wire.offloads(Node::A.name(), "gro on tx off")?;
            side.agents[Node::A as usize].flags.push("--xdp=native".into());
            side.start(Node::A, Pace::Default)?;
            side.pause()?;
        }
        Dataplane::Iptables | Dataplane::Nftables => {
            node.offloads(UPLINK, "gro on")?;
            for device in ["all", UPLINK] {
                node.sysctl(&format!("net.ipv4.conf.{device}.send_redirects"), "0")?;
            }
        }
    }
    let addresses = (0..ENDPOINTS).map(|number| nth_address(REMOTE_BACKEND, number)).chain([CLIENT]);
    let outside = &side.cluster.outside.netns;
    outside.ip_batch(&Vec::from_iter(addresses.clone().map(|it| format!("address add {it} dev lo"))))?;
    outside.run(|| {
        let listen = |address| {
            let backend = UdpSocket::bind((address, BACKEND_PORT))?;
            backend.set_nonblocking(true).map(|()| backend)
        };
        let backends = addresses.map(listen).collect::<Result<Vec<_>, _>>()?;
        clients().try_for_each(|client| converse(client, &backends).context(side.dataplane.name()))
    })
}

fn converse(client: SocketAddr, backends: &[UdpSocket]) -> Result<()> {
    let client = UdpSocket::bind(client)?;
    client.connect(frontend())?;
    client.set_read_timeout(Some(PATIENCE))?;
    for _ in 0..2 {
        client.send(b"?")?;
        let polls = backends.iter().cycle().take(1_000_000);
        let asked =
            polls.into_iter().find_map(|backend| Some((backend, backend.recv_from(&mut [0]).ok()?.1)));
        let (backend, masqueraded) = asked.context("no backend got the request")?;
        ensure!(masqueraded.ip() == Node::A.address(), "{masqueraded} is not the node");
        backend.send_to(b"!", masqueraded)?;
        client.recv(&mut [0]).context("the client got no answer")?;
    }
    Ok(())
}

struct Lane {
    dataplane: Dataplane,
    socket: OwnedFd,
    /// The forwarder and the sink.
    ends: Yardsticks,
    sent: u64,
    /// The node's receiving threads, in `/proc`.
    threads: Vec<PathBuf>,
    _bare_forwarder: Option<Yardsticks>,
}

impl Lane {
    fn through(side: &Side) -> Result<Self> {
        let (wire, node, exit) = (&side.cluster.wire, &side.cluster.node(Node::A).netns, Node::A.name());
        wire.ip_batch(&[
            "link add source up type veth peer name gather".into(),
            "link set gather up".into(),
        ])?;
        tune(wire, "gather", "gro_flush_timeout", GATHERING.as_nanos())?;
        tune(wire, "gather", "napi_defer_hard_irqs", 10)?;
        wire.ip("link show source")?;

        let (uplink, router) = (link(node, UPLINK)?, link(&side.cluster.outside.netns, UPLINK)?);
        let macs = [uplink.addr().context("no MAC address")?, router.addr().context("no MAC address")?];
        let (source, to_node) = (link(wire, "source")?, link(wire, exit)?);
        let mut ends = Yardsticks::load(None)?;
        let socket = wire.run(|| {
            ends.forward("gather", index(&to_node), macs)?;
            match side.dataplane {
                Dataplane::None => ends.sink_frames(exit, NODE_PORT),
                Dataplane::Tidegate => ends.sink_frames(exit, BACKEND_PORT),
                Dataplane::Iptables | Dataplane::Nftables => ends.sink_packets(exit, BACKEND_PORT),
            }?;
            let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
            bind(socket.as_raw_fd(), &source)?;
            anyhow::Ok(socket)
        })?;
        let mut bare = (side.dataplane == Dataplane::None).then(|| Yardsticks::load(None)).transpose()?;
        if let Some(bare) = &mut bare {
            node.run(|| bare.forward(UPLINK, index(&uplink), [macs[1], macs[0]]))?;
        }

        let others = receiving_threads()?;
        tune(node, UPLINK, "threaded", 1)?;
        let threads = Vec::from_iter(receiving_threads()?.difference(&others).cloned());
        ensure!(!threads.is_empty(), "/proc shows no kernel threads: run the benchmark outside a container");
        Ok(Self { dataplane: side.dataplane, socket, ends, sent: 0, threads, _bare_forwarder: bare })
    }

    fn millions_a_second(&mut self, frames: &[Frame]) -> Result<f64> {
        self.deliver(frames)?;
        let before = self.nanoseconds()?;
        (0..PASSES).try_for_each(|_| self.deliver(frames))?;
        Ok((PASSES * frames.len()) as f64 * 1e3 / (self.nanoseconds()? - before))
    }

    /// Fails unless every frame reaches the sink.
    fn deliver(&mut self, frames: &[Frame]) -> Result<()> {
        for batch in frames.chunks(BATCH) {
            self.await_all_but(WINDOW - BATCH as u64)?;
            batch
                .iter()
                .try_for_each(|frame| send(self.socket.as_raw_fd(), frame, MsgFlags::empty()).map(drop))?;
            self.sent += batch.len() as u64;
        }
        self.await_all_but(0)
    }

    fn await_all_but(&mut self, under_way: u64) -> Result<()> {
        let started = Instant::now();
        while self.ends.sunk()? + under_way < self.sent {
            ensure!(started.elapsed() < PATIENCE, "{} of {} frames arrived", self.ends.sunk()?, self.sent);
            sleep(GATHERING / 4);
        }
        Ok(())
    }

    fn nanoseconds(&self) -> Result<f64> {
        let on_cpu = |thread: &PathBuf| {
            let counts = fs::read_to_string(thread.join("schedstat"))?;
            Ok(counts.split(' ').next().unwrap_or_default().parse::<f64>()?)
        };
        self.threads.iter().map(on_cpu).sum()
    }
}

/// Only sysfs has these settings, and it shows the network namespace of whoever mounts it.
fn tune(netns: &Netns, device: &str, setting: &str, value: u128) -> Result<()> {
    let script = format!("mount -t sysfs sysfs /sys && echo {value} >/sys/class/net/{device}/{setting}");
    output_of(netns.command("unshare").args(["--mount", "sh", "-c", &script])).map(drop)
}

fn receiving_threads() -> Result<BTreeSet<PathBuf>> {
    let name = format!("napi/{UPLINK}-");
    let receives =
        |thread: &PathBuf| fs::read_to_string(thread.join("comm")).is_ok_and(|it| it.starts_with(&name));
    Ok(fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(receives).collect())
}

fn link(netns: &Netns, device: &str) -> Result<LinkAddr> {
    let find = || {
        let mut own = nix::ifaddrs::getifaddrs().ok()?.filter(|found| found.interface_name == device);
        own.find_map(|found| found.address?.as_link_addr().copied())
    };
    netns.run(find).with_context(|| format!("there is no device {device}"))
}

fn index(link: &LinkAddr) -> InterfaceIndex {
    InterfaceIndex { id: link.ifindex() as u32 }
}
