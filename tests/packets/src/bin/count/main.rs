//! Counts the instructions that packets cost. `cargo xtask count` runs it in a guest where one takes a nanosecond.

mod count;
mod meter;

use std::env;
use std::net::Ipv4Addr;
use std::ops::Add;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use tidegate_lab::objects::{self, Edit, manifest};
use tidegate_packets::Action::{Pass, Sent};
use tidegate_packets::Family::{V4, V6};
use tidegate_packets::conversation::Segment::{Ack, Data, Fin, Syn};
use tidegate_packets::conversation::Speaker::{Client, Server};
use tidegate_packets::conversation::Transport::{Tcp, Udp};
use tidegate_packets::conversation::{SHORT_CONNECTION, Segment, Speaker};
use tidegate_packets::manifest::{PORT, TARGET_PORT, edited_service, pods, policy};
use tidegate_packets::{CLIENT, Device, Family, Hook, Host, NODE, OUTSIDE, REMOTE, Rig, SERVER, SERVICE};

use crate::count::Count;
use crate::meter::{Meter, Path};

const LOAD_BALANCER: Host = Host(Ipv4Addr::new(203, 0, 113, 10));
const BACKENDS: [Host; 2] = [REMOTE, Host(Ipv4Addr::new(10, 2, 0, 3))];

const XDP: Path = Path {
    client: OUTSIDE,
    server: (LOAD_BALANCER, PORT),
    backends: &BACKENDS,
    hooks: [Hook::Xdp; 2],
    action: Sent,
};
const POD: Path = Path {
    client: CLIENT,
    server: (SERVICE, PORT),
    backends: &BACKENDS,
    hooks: [Hook::From(Device::Client), Hook::To(Device::Client)],
    action: Pass,
};
const POD_TO_POD: Path = Path { server: (REMOTE, TARGET_PORT), backends: &[], ..POD };
const TO_NODE: Path = Path {
    client: OUTSIDE,
    server: (NODE, 22),
    backends: &[],
    hooks: [Hook::Xdp, Hook::NodeTo(Device::Uplink)],
    action: Pass,
};
const TO_POD: Path =
    Path { client: REMOTE, server: (SERVER, TARGET_PORT), hooks: [Hook::Xdp, Hook::UplinkEgress], ..TO_NODE };
const TO_NODE_IN_TC: Path = Path { hooks: [Hook::UplinkIngress, Hook::NodeTo(Device::Uplink)], ..TO_NODE };
const TO_POD_IN_TC: Path = Path { hooks: [Hook::UplinkIngress, Hook::UplinkEgress], ..TO_POD };
const FROM_NODE: Path = Path {
    client: NODE,
    server: (OUTSIDE, 443),
    hooks: [Hook::NodeTo(Device::Uplink), Hook::UplinkIngress],
    ..TO_NODE
};

type Step = (Speaker, Segment);

const SHORT_NAMES: [&str; SHORT_CONNECTION.len()] =
    ["SYN", "SYN-ACK", "ACK", "request", "reply", "FIN", "FIN back", "last ACK"];
const HANDSHAKE: [Step; 3] = [(Client, Syn), (Server, Syn), (Client, Ack)];
const EXCHANGE: [Step; 2] = [(Client, Data), (Server, Data)];
/// The last of them is the packet of a busy connection.
const BUSY: [Step; 5] = [(Client, Data), (Server, Data), (Client, Data), (Server, Data), (Client, Data)];

const PAUSE: Duration = Duration::from_secs(1);
/// A UDP flow that still talks after this long is a lasting one.
const LASTING: Duration = Duration::from_secs(4);

fn main() -> Result<()> {
    let connections = env::args().nth(1).context("usage: count CONNECTIONS")?.parse()?;
    Rig::with(|rig| {
        rig.apply(&manifests())?;
        let meter = &mut Meter::new(rig, connections)?;
        for (place, path, foreign) in [("XDP", XDP, TO_NODE), ("pod", POD, POD_TO_POD)] {
            short_tcp(meter, place, path)?;
            long_tcp(meter, &format!("{place}, TCP"), path, V4)?;
            let [syn, _, data, _] = opening(meter, foreign)?;
            show(place, "TCP, not for a Service", syn.max(data));
            udp(meter, place, path)?;
            show(place, "UDP, not for a Service", datagrams(meter, foreign)?[0]);
            let first = meter.play(&mut meter.connections(path, Tcp, V6), &HANDSHAKE)?[0];
            show(place, "IPv6 TCP, first packet", first);
            long_tcp(meter, &format!("{place}, IPv6 TCP"), path, V6)?;
        }
        let [syn, _, data, _] = opening(meter, TO_POD)?;
        show("XDP", "TCP, not for a Service, to a pod", syn.max(data));
        foreign_in_tc(meter, "to the node", TO_NODE_IN_TC, ["uplink in", "uplink out"])?;
        foreign_in_tc(meter, "to a pod", TO_POD_IN_TC, ["uplink in", "uplink out"])?;
        foreign_in_tc(meter, "from the node", FROM_NODE, ["uplink out", "uplink in"])?;
        schedulers(meter)?;
        direct_return(meter)
    })
}

fn balance_by(meter: &mut Meter, algorithm: &str, forwarding: &str, backends: &[Host]) -> Result<()> {
    let service = edited_service("", backends, |service| {
        let service =
            service.load_balancer(LOAD_BALANCER.ips(), "VIP").annotation("tidegate.io/algorithm", algorithm);
        service.annotation("tidegate.io/forwarding", forwarding)
    });
    meter.rig.end_unkept_flows();
    meter.rig.apply(&service).map(drop)
}

fn schedulers(meter: &mut Meter) -> Result<()> {
    let many = Vec::from_iter((1..=200).map(|last| Host(Ipv4Addr::new(10, 2, 0, last)))).leak();
    for (algorithm, count) in [("round-robin", 16), ("least-connection", 16), ("least-connection", 200)] {
        balance_by(meter, algorithm, "snat", &many[..count])?;
        let path =
            Path { client: Host(Ipv4Addr::new(198, 51, 100, count as u8)), backends: &many[..count], ..XDP };
        let [first] = meter.send(&mut meter.connections(path, Tcp, V4), [Syn])?;
        show("XDP", &format!("{algorithm}, {count} backends, first packet"), first);
    }
    Ok(())
}

fn direct_return(meter: &mut Meter) -> Result<()> {
    balance_by(meter, "maglev", "dsr", &BACKENDS)?;
    meter.rig.turn_dsr_on(&[])?;
    let path = Path { client: Host(Ipv4Addr::new(198, 51, 100, 99)), ..XDP };
    for (family, name) in [(V4, "TCP"), (V6, "IPv6 TCP")] {
        let mut connections = meter.connections(path, Tcp, family);
        let [first, second, busy] = meter.send(&mut connections, [Syn, Ack, Data])?;
        sleep(PAUSE);
        let [paused, last] = meter.send(&mut connections, [Data, Fin])?;
        show("XDP", &format!("DSR, {name}, first packet"), first);
        show("XDP", &format!("DSR, {name}, busy connection"), busy);
        show("XDP", &format!("DSR, {name}, the dearest other packet"), second.max(paused).max(last));
    }
    let [first, later] = meter.send(&mut meter.connections(path, Udp, V4), [Data, Data])?;
    show("XDP", "DSR, UDP, first datagram", first);
    show("XDP", "DSR, UDP, next datagram", later);
    let [syn, _, data, _] = opening(meter, TO_POD_IN_TC)?;
    show("uplink in", "DSR, TCP, not for a Service", syn.max(data));
    Ok(())
}

/// The client pod is isolated both ways, and may reach the backends' port.
fn manifests() -> String {
    let service = edited_service("", &BACKENDS, |service| service.load_balancer(LOAD_BALANCER.ips(), "VIP"));
    let second_backend = manifest([objects::pod("second", BACKENDS[1].ips()).label("app", "remote")]);
    let rules = format!(
        "policyTypes: [Ingress, Egress], egress: [{{to: [{{podSelector: {{matchLabels: {{app: remote}}}}}}], \
         ports: [{{port: {TARGET_PORT}}}, {{port: {TARGET_PORT}, protocol: UDP}}]}}]"
    );
    [pods(), second_backend, service, policy("client", &rules)].concat()
}

fn show(place: &str, packet: &str, Count { median, mean }: Count) {
    println!("count: {median} {mean} {place}, {packet}");
}

fn short_tcp(meter: &mut Meter, place: &str, path: Path) -> Result<()> {
    let counts = meter.play(&mut meter.connections(path, Tcp, V4), &SHORT_CONNECTION)?;
    show(place, "TCP, first packet", counts[0]);
    show(place, "TCP, whole short connection", counts.into_iter().fold(Count::default(), Count::add));
    for (number, (name, count)) in (1..).zip(SHORT_NAMES.iter().zip(counts)) {
        show(place, &format!("TCP, short connection, {number}: {name}"), count);
    }
    Ok(())
}

fn long_tcp(meter: &mut Meter, place: &str, path: Path, family: Family) -> Result<()> {
    let mut connections = meter.connections(path, Tcp, family);
    meter.play(&mut connections, &HANDSHAKE)?;
    let [.., reply, request] = meter.play(&mut connections, &BUSY)?;
    show(place, "busy connection", request);
    show(place, "busy connection, reply", reply);
    sleep(PAUSE);
    show(place, "after a second's pause", meter.play(&mut connections, &EXCHANGE)?[0]);
    Ok(())
}

fn udp(meter: &mut Meter, place: &str, path: Path) -> Result<()> {
    let mut flows = meter.connections(path, Udp, V4);
    let [first, answer] = meter.play(&mut flows, &EXCHANGE)?;
    show(place, "UDP, first datagram", first);
    show(place, "UDP, answer", answer);
    show(place, "UDP, whole exchange", first + answer);
    meter.play(&mut flows, &EXCHANGE)?;
    sleep(LASTING);
    let [.., request] = meter.play(&mut flows, &BUSY)?;
    show(place, "UDP, busy lasting flow", request);
    Ok(())
}

/// The SYN, the SYN-ACK, and the first data each way.
fn opening(meter: &mut Meter, path: Path) -> Result<[Count; 4]> {
    let steps = [(Client, Syn), (Server, Syn), (Client, Data), (Server, Data)];
    meter.play(&mut meter.connections(path, Tcp, V4), &steps)
}

fn datagrams(meter: &mut Meter, path: Path) -> Result<[Count; 2]> {
    meter.play(&mut meter.connections(path, Udp, V4), &EXCHANGE)
}

/// `places` names the hook of the client's packets, and that of the server's.
fn foreign_in_tc(meter: &mut Meter, whither: &str, path: Path, places: [&str; 2]) -> Result<()> {
    let [syn, syn_ack, request, reply] = opening(meter, path)?;
    let (tcp, udp) = ([syn.max(request), syn_ack.max(reply)], datagrams(meter, path)?);
    for (side, place) in places.into_iter().enumerate() {
        show(place, &format!("TCP, not for a Service, {whither}"), tcp[side]);
        show(place, &format!("UDP, not for a Service, {whither}"), udp[side]);
    }
    Ok(())
}
