//! Crafted frames through a NodePort, to backends behind the node's uplink.
//!
//! ```text
//! packet socket ─ veth ─ XDP forwarder ─ veth ─ node ─ the same veth ─ sink
//! ```
//!
//! The forwarder hands the node batches of XDP frames, as a driver would. A kernel thread of the node's uplink
//! receives them, runs the dataplane, sends them on and runs the sink. Its CPU time is the measure.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType, bind, send, socket};
use tidegate_common::InterfaceIndex;
use tidegate_lab::address::Node;
use tidegate_lab::{Cluster, Netns, TIMEOUT, UPLINK, output_of};
use tidegate_packets::Yardsticks;
use tidegate_packets::conversation::{Conversation, Segment, Speaker};

use super::Dataplane;
use super::probes::NODE_PORT;

pub const BACKEND_PORT: u16 = 80;
/// How long frames gather before the forwarder takes them: about one batch of 64.
const GATHERING: Duration = Duration::from_micros(120);
/// Frames under way. A veth's ring has 256 places, and frees them 16 at a time.
const WINDOW: u64 = 224;
const BATCH: usize = 56;
/// Their place in a frame. With UDP that is a byte of the payload.
const TCP_FLAGS: usize = 47;

pub fn frontend() -> SocketAddr {
    (Node::A.address(), NODE_PORT).into()
}

pub struct Lane {
    socket: OwnedFd,
    /// The forwarder and the sink.
    ends: Yardsticks,
    sent: u64,
    /// The node's receiving threads, in `/proc`.
    threads: Vec<PathBuf>,
    _bare_forwarder: Option<Yardsticks>,
}

impl Lane {
    /// Through node A, which has this dataplane.
    pub fn through(cluster: &Cluster, dataplane: Dataplane) -> Result<Self> {
        let (wire, node, exit) = (&cluster.wire, &cluster.node(Node::A).netns, Node::A.name());
        wire.ip_batch(&[
            "link add source up type veth peer name gather".into(),
            "link set gather up".into(),
        ])?;
        tune(wire, "gather", "gro_flush_timeout", GATHERING.as_nanos())?;
        tune(wire, "gather", "napi_defer_hard_irqs", 10)?;
        wire.ip("link show source")?;

        let (uplink, router) = (node.link_address(UPLINK)?, cluster.outside.netns.link_address(UPLINK)?);
        let macs = [uplink.addr().context("no MAC address")?, router.addr().context("no MAC address")?];
        let (source, to_node) = (wire.link_address("source")?, wire.link_address(exit)?);
        let mut ends = Yardsticks::load()?;
        let socket = wire.run(|| {
            ends.forward("gather", index(&to_node), macs)?;
            ends.sink_ports(if dataplane == Dataplane::None { NODE_PORT } else { BACKEND_PORT }, NODE_PORT)?;
            match dataplane {
                Dataplane::None | Dataplane::Tidegate => ends.sink_frames(exit),
                Dataplane::Iptables | Dataplane::Nftables => ends.sink_packets(exit),
            }?;
            let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
            bind(socket.as_raw_fd(), &source)?;
            anyhow::Ok(socket)
        })?;
        let mut bare = (dataplane == Dataplane::None).then(Yardsticks::load).transpose()?;
        if let Some(bare) = &mut bare {
            node.run(|| bare.forward(UPLINK, index(&uplink), [macs[1], macs[0]]))?;
        }

        let others = receiving_threads()?;
        tune(node, UPLINK, "threaded", 1)?;
        let threads = Vec::from_iter(receiving_threads()?.difference(&others).cloned());
        ensure!(!threads.is_empty(), "/proc shows no kernel threads: run the benchmark outside a container");
        Ok(Self { socket, ends, sent: 0, threads, _bare_forwarder: bare })
    }

    /// From here on, frames end their way with this destination port, or with that source port.
    pub fn expect_ports(&mut self, to: u16, from: u16) -> Result<()> {
        self.ends.sink_ports(to, from)
    }

    /// Takes new connections through these steps, all of them through each before the next, and checks how
    /// each packet was translated. Returns the node's nanoseconds.
    pub fn open(&mut self, connections: &mut [Conversation], steps: &[(Speaker, Segment)]) -> Result<f64> {
        (0..).zip(connections.iter_mut()).for_each(|(number, it)| it.identification = number);
        self.ends.keep_headers(true)?;
        let mut nanoseconds = 0.0;
        for (step, &(speaker, segment)) in steps.iter().enumerate() {
            let frames = Vec::from_iter(connections.iter_mut().map(|it| it.say(speaker, segment)));
            nanoseconds += self.deliver(&frames).with_context(|| format!("{speaker:?}'s {segment:?}"))?;
            for (connection, sent) in connections.iter_mut().zip(frames) {
                let headers = self.ends.kept(connection.identification)?;
                let ends = ends_of(&headers);
                if step == 0 && ends.0.ip() == frontend().ip() && ends.1.port() == BACKEND_PORT {
                    connection.arrives_as(ends);
                }
                let is_right = ends == connection.delivered(speaker) && headers[TCP_FLAGS] == sent[TCP_FLAGS];
                ensure!(is_right, "{speaker:?}'s {segment:?} of {connection:?} left as {headers:02x?}");
            }
        }
        self.ends.keep_headers(false).map(|()| nanoseconds)
    }

    /// Fails unless every frame reaches the sink. Returns the node's nanoseconds.
    pub fn deliver(&mut self, frames: &[impl AsRef<[u8]>]) -> Result<f64> {
        let before = self.nanoseconds()?;
        for batch in frames.chunks(BATCH) {
            self.await_all_but(WINDOW - BATCH as u64)?;
            batch.iter().try_for_each(|frame| {
                send(self.socket.as_raw_fd(), frame.as_ref(), MsgFlags::empty()).map(drop)
            })?;
            self.sent += batch.len() as u64;
        }
        self.await_all_but(0)?;
        Ok(self.nanoseconds()? - before)
    }

    /// For frames that the sink may not know once the node has sent them on.
    pub fn send_unwatched(&mut self, frames: &[Vec<u8>]) -> Result<()> {
        for batch in frames.chunks(BATCH) {
            batch
                .iter()
                .try_for_each(|frame| send(self.socket.as_raw_fd(), frame, MsgFlags::empty()).map(drop))?;
            sleep(20 * GATHERING);
        }
        sleep(1000 * GATHERING);
        self.ends.sunk().map(|sunk| self.sent = sunk)
    }

    fn await_all_but(&mut self, under_way: u64) -> Result<()> {
        let started = Instant::now();
        while self.ends.sunk()? + under_way < self.sent {
            ensure!(started.elapsed() < TIMEOUT, "{} of {} frames arrived", self.ends.sunk()?, self.sent);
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

/// The source and the destination of an IPv4 frame with no options.
fn ends_of(frame: &[u8]) -> (SocketAddr, SocketAddr) {
    let end = |address: usize, port: usize| {
        let address: [u8; 4] = std::array::from_fn(|byte| frame[address + byte]);
        SocketAddr::from((address, u16::from_be_bytes([frame[port], frame[port + 1]])))
    };
    (end(26, 34), end(30, 36))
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

fn index(link: &LinkAddr) -> InterfaceIndex {
    InterfaceIndex { id: link.ifindex() as u32 }
}
