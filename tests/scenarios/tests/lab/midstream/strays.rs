//! A reset that belongs to no connection, and connections that belong to no flow.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use etherparse::{Ipv4HeaderSlice, TcpHeader};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use tidegate_lab::address::{LOAD_BALANCERS, Node, in_family};
use tidegate_lab::{Family, Host, Outcome, TIMEOUT, Transport, Xdp};
use tidegate_scenarios::{Kept, Lab, WEB};

use super::{expect_on, lab_with_netfilter, remove_tidegate, start};

/// Longer than a connection that was reset stays in the table.
const IDLE: Duration = Duration::from_secs(15);

#[test]
fn a_reset_far_outside_the_window_ends_nothing() -> Result<()> {
    let mut lab = Lab::with_manifests(Xdp::Native)?;
    lab.play(WEB)?;
    let paths = [
        "client -> local:80",
        "client -> remote:80",
        "outside -> local@lb:80",
        "outside -> remote@node-a:80",
        "node-a -> remote:80",
    ];
    let (mut connections, mut ports) = (Vec::new(), 11_000..);
    for (path, family) in paths.iter().flat_map(|path| Family::ALL.map(|family| (path, family))) {
        let (client, target) = lab.path(path, family)?;
        for (is_from_client, port) in [true, false].into_iter().zip(&mut ports) {
            let client = lab.host(client)?;
            let connection = client.open(Transport::Tcp, Some(port), target)?;
            let answer = connection.ask(TIMEOUT)?.answer()?;
            let end = if is_from_client {
                End::new(client, port, target)?
            } else {
                End::new(lab.host(&answer.server)?, answer.port, answer.peer)?
            };
            connection.ask(TIMEOUT)?.answer()?;
            connections.push((connection, answer, end.next_sequence_number()?, end));
        }
    }
    // Any packet after the reset would take it back, so the delayed acknowledgements go first.
    thread::sleep(Duration::from_millis(500));
    connections.iter().try_for_each(|(.., next, end)| end.send_reset(next.wrapping_add(1 << 30)))?;
    thread::sleep(IDLE);
    for (connection, answer, _, End { own, peer, .. }) in connections {
        let outcome = connection.ask(TIMEOUT)?;
        ensure!(outcome == Outcome::Answered(answer), "after a reset from {own} to {peer}: {outcome:?}");
    }
    Ok(())
}

#[test]
fn blind_syns_from_the_backends_address_end_nothing() -> Result<()> {
    let mut lab = Lab::with_manifests(Xdp::Native)?;
    lab.play(WEB)?;
    for family in Family::ALL {
        let kept = Kept::open(&lab, "client", Transport::Tcp, lab.target("remote", 80, family)?)?;
        let end = End::new(lab.host(&kept.answer.server)?, kept.answer.port, kept.answer.peer)?;
        // Linux answers at most two a second, so the second gets no answer.
        for pause in [500, 50, 1100] {
            thread::sleep(Duration::from_millis(pause));
            end.send(1 << 30, |header| header.syn = true)?;
        }
        kept.expect_same_answer()?;
    }
    Ok(())
}

/// A raw socket beside one end of a connection.
struct End {
    socket: UdpSocket,
    own: SocketAddr,
    peer: SocketAddr,
}

impl End {
    fn new(host: &Host, port: u16, peer: SocketAddr) -> Result<Self> {
        let family = if peer.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let raw =
            host.netns.run(|| socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::Tcp))?;
        let (socket, own) = (UdpSocket::from(raw), SocketAddr::new(host.ip(Family::of(peer.ip())), port));
        socket.connect((peer.ip(), 0))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self { socket, own, peer })
    }

    /// As a segment from the peer acknowledges it.
    fn next_sequence_number(&self) -> Result<u32> {
        let mut buffer = [0; 1500];
        loop {
            let length = self.socket.recv(&mut buffer).context("the raw socket saw no segment")?;
            let start =
                if self.peer.is_ipv4() { Ipv4HeaderSlice::from_slice(&buffer)?.slice().len() } else { 0 };
            let (header, _) = TcpHeader::from_slice(&buffer[start..length])?;
            if (header.source_port, header.destination_port) == (self.peer.port(), self.own.port()) {
                return Ok(header.acknowledgment_number);
            }
        }
    }

    fn send_reset(&self, sequence_number: u32) -> Result<()> {
        self.send(sequence_number, |header| header.rst = true)
    }

    fn send(&self, sequence_number: u32, set_flags: fn(&mut TcpHeader)) -> Result<()> {
        let mut header = TcpHeader::new(self.own.port(), self.peer.port(), sequence_number, 0);
        set_flags(&mut header);
        header.checksum = match (self.own.ip(), self.peer.ip()) {
            (IpAddr::V4(own), IpAddr::V4(peer)) => {
                header.calc_checksum_ipv4_raw(own.octets(), peer.octets(), &[])?
            }
            (IpAddr::V6(own), IpAddr::V6(peer)) => {
                header.calc_checksum_ipv6_raw(own.octets(), peer.octets(), &[])?
            }
            _ => bail!("the ends differ in their families"),
        };
        Ok(self.socket.send(&header.to_bytes()).map(drop)?)
    }
}

#[test]
fn a_connection_that_cannot_go_on_is_reset() -> Result<()> {
    let mut lab = lab_with_netfilter(WEB)?;
    let route_to = |lab: &Lab, node: Node| {
        lab.cluster.outside.netns.ip_batch(&Family::ALL.map(|family| {
            format!("route replace {} via {}", LOAD_BALANCERS.cidr(family), in_family(family, node.address()))
        }))
    };
    // Node `b` meets them in tc, and then node `a` in XDP.
    lab.agents[1].flags.push("--xdp=off".into());
    start(&mut lab.agents[1])?;
    for node in [Node::B, Node::A] {
        let paths = ["outside -> local@lb:80/tcp", "outside -> remote@lb:80/tcp"];
        expect_on(&mut lab, node.name(), &paths[..1], "near")?;
        expect_on(&mut lab, node.name(), &paths[1..], "far")?;
        route_to(&lab, node)?;
        expect_on(&mut lab, node.name(), &paths, "refused").context("the address has moved")?;
    }

    // netfilter has these only as they were after the translation, if at all.
    let paths = ["client -> remote:80/tcp", "node-a -> remote:80/tcp", "outside -> remote@lb:80/tcp"];
    expect_on(&mut lab, "forgotten", &paths, "far")?;
    remove_tidegate(&mut lab.agents[0])?;
    start(&mut lab.agents[0])?;
    expect_on(&mut lab, "forgotten", &paths, "refused").context("the flow table is new")
}
