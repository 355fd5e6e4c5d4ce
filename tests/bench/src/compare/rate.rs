//! Packets and connections a second through a NodePort, for each core, beside kube-proxy.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::thread::sleep;

use anyhow::{Context, Result, ensure};
use tidegate_lab::address::Node;
use tidegate_lab::{TIMEOUT, UPLINK};
use tidegate_packets::conversation::{Conversation, SHORT_CONNECTION, Transport};
use tidegate_packets::craft::udp;

use super::lane::{BACKEND_PORT, Lane, frontend};
use super::probes::{OVERLAY_BACKEND, OVERLAY_BACKEND_PORT, OVERLAY_NODE_PORT, REMOTE_BACKEND};
use super::{Dataplane, Figures, Lab, Limit, Pace, Rival, Row, Samples, Side, overlay};
use crate::objects::{ENDPOINTS, nth_address};
use crate::timing::LASTING;

const FLOWS: u16 = 10_000;
const FIRST_PORT: u16 = 20_000;
const CLIENT: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// It makes a frame of 64 bytes.
const PAYLOAD: usize = 22;
const ROUNDS: usize = 15;
/// Over all flows in each round, after one that is not timed.
const PASSES: usize = 8;
/// In each round. Those of all rounds fit netfilter's table, where each stays for two minutes.
const CONNECTIONS: u32 = 4000;

/// A source and a destination.
type Ends = (SocketAddr, SocketAddr);
type Lanes = BTreeMap<Dataplane, Lane>;

/// Every dataplane is on node A, and paused.
pub fn measure(lab: &mut Lab, figures: &mut Figures) -> Result<()> {
    progress!("Timing packets through a NodePort");
    lab.sides.iter_mut().try_for_each(prepare)?;
    let lane = |side: &Side| Ok((side.dataplane, Lane::through(&side.cluster, side.dataplane)?));
    let mut lanes = lab.sides.iter().map(lane).collect::<Result<Lanes>>()?;
    sleep(LASTING);
    packets(lab, &mut lanes, figures)?;
    progress!("Timing new connections through a NodePort");
    lanes.remove(&Dataplane::None);
    connections(&mut lanes, figures)?;
    progress!("Timing packets through a NodePort and VXLAN");
    by_overlay(lab, &mut lanes, figures)
}

/// Millions a second.
fn rate(lane: &mut Lane, frames: &[Vec<u8>]) -> Result<f64> {
    lane.deliver(frames)?;
    let nanoseconds = (0..PASSES).map(|_| lane.deliver(frames)).sum::<Result<f64>>()?;
    Ok((PASSES * frames.len()) as f64 * 1e3 / nanoseconds)
}

/// The requests go into the tunnel, and the replies come out of it.
fn by_overlay(lab: &Lab, lanes: &mut Lanes, figures: &mut Figures) -> Result<()> {
    let frontend = SocketAddr::from((Node::A.address(), OVERLAY_NODE_PORT));
    let mut frames = BTreeMap::new();
    for side in lab.sides.iter().filter(|side| side.dataplane != Dataplane::None) {
        overlay::add(&side.cluster)?;
        // XDP sends into VXLAN only while an agent follows the FDB.
        side.resume()?;
        let answers = open_flows(
            side,
            frontend,
            SocketAddrV4::new(OVERLAY_BACKEND, OVERLAY_BACKEND_PORT),
            Node::A.pods().0,
        )?;
        let reply =
            |(number, (backend, node))| overlay::encapsulate(&udp(backend, node, PAYLOAD).frame(), number);
        let requests = Vec::from_iter(clients().map(|client| udp(client, frontend, PAYLOAD).frame()));
        let mut both = [requests, (FIRST_PORT..).zip(answers).map(reply).collect()];
        both.iter_mut().for_each(|frames| fastrand::shuffle(frames));
        frames.insert(side.dataplane, both);
    }
    sleep(LASTING);
    let mut rates = [Samples::default(), Samples::default()];
    let mut turns = Vec::from_iter(lanes);
    for _ in 0..ROUNDS {
        for (dataplane, lane) in &mut turns {
            lane.expect_ports(overlay::PORT, OVERLAY_NODE_PORT)?;
            for (rates, frames) in rates.iter_mut().zip(&frames[dataplane]) {
                rates.add(**dataplane, rate(lane, frames).context(dataplane.name())?);
            }
        }
        turns.rotate_left(1);
    }
    lab.sides.iter().filter(|side| side.dataplane != Dataplane::None).try_for_each(Side::pause)?;
    for (way, rates) in ["into", "out of"].into_iter().zip(&rates) {
        let row = Row::new(format!("NodePort, {way} VXLAN, million packets a second for each core"), rates);
        figures.add(row.target(Rival::KubeProxy, Limit::AtLeast(4.0)));
    }
    Ok(())
}

fn packets(lab: &Lab, lanes: &mut Lanes, figures: &mut Figures) -> Result<()> {
    let mut frames = Vec::from_iter(clients().map(|client| udp(client, frontend(), PAYLOAD).frame()));
    fastrand::shuffle(&mut frames);
    let rates = lab.interleave(ROUNDS, |side| {
        rate(lanes.get_mut(&side.dataplane).context("the side has no lane")?, &frames)
    })?;
    figures.packet_rate = rates.spreads();
    let row =
        Row::new("NodePort, million packets a second for each core; beside a bare XDP forwarder", &rates);
    figures.add(
        row.target(Rival::KubeProxy, Limit::AtLeast(3.0)).target(Rival::NoDataplane, Limit::AtLeast(0.6)),
    );
    Ok(())
}

/// Whole TCP connections, each from a client of its own.
fn connections(lanes: &mut Lanes, figures: &mut Figures) -> Result<()> {
    let (mut rates, mut turns) = (Samples::default(), Vec::from_iter(lanes));
    for round in 0..ROUNDS as u32 {
        for (dataplane, lane) in &mut turns {
            let connection = |number| {
                let client = (nth_address(CLIENT, round * CONNECTIONS + number), fastrand::u16(32768..));
                Conversation::new(Transport::Tcp, client.into(), frontend())
            };
            let mut connections = Vec::from_iter((0..CONNECTIONS).map(connection));
            let nanoseconds = lane.open(&mut connections, &SHORT_CONNECTION).context(dataplane.name())?;
            rates.add(**dataplane, f64::from(CONNECTIONS) * 1e6 / nanoseconds);
        }
        turns.rotate_left(1);
    }
    let row = Row::new("NodePort, thousand new connections a second for each core", &rates);
    figures.add(row.target(Rival::KubeProxy, Limit::AtLeast(3.0)));
    Ok(())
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
    open_flows(side, frontend(), SocketAddrV4::new(REMOTE_BACKEND, BACKEND_PORT), Node::A.address()).map(drop)
}

/// The backends' addresses start at `first`, and they must see the `node`. Returns the ends of each flow's answers.
fn open_flows(side: &Side, frontend: SocketAddr, first: SocketAddrV4, node: Ipv4Addr) -> Result<Vec<Ends>> {
    let addresses = (0..ENDPOINTS).map(|number| nth_address(*first.ip(), number));
    let outside = &side.cluster.outside.netns;
    let own = addresses.clone().chain([CLIENT]);
    outside.ip_batch(&Vec::from_iter(own.map(|it| format!("address replace {it} dev lo"))))?;
    outside.run(|| {
        let listen = |address| {
            let backend = UdpSocket::bind((address, first.port()))?;
            backend.set_nonblocking(true).map(|()| backend)
        };
        let backends = addresses.map(listen).collect::<Result<Vec<_>, _>>()?;
        let open = |client| {
            let client = UdpSocket::bind(client)?;
            client.connect(frontend)?;
            client.set_read_timeout(Some(TIMEOUT))?;
            let ends = converse(&client, &backends).and_then(|_| converse(&client, &backends))?;
            ensure!(ends.1.ip() == node, "{} is not the node", ends.1);
            Ok(ends)
        };
        clients().map(open).collect::<Result<_>>().context(side.dataplane.name())
    })
}

fn converse(client: &UdpSocket, backends: &[UdpSocket]) -> Result<Ends> {
    client.send(b"?")?;
    let mut polls = backends.iter().cycle().take(1_000_000);
    let asked = polls.find_map(|backend| Some((backend, backend.recv_from(&mut [0]).ok()?.1)));
    let (backend, masqueraded) = asked.context("no backend got the request")?;
    backend.send_to(b"!", masqueraded)?;
    client.recv(&mut [0]).context("the client got no answer")?;
    Ok((backend.local_addr()?, masqueraded))
}
