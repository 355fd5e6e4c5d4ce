//! Sends the same frames through XDP and through the kernel's tunnels, and compares what reaches the wire.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use etherparse::checksum::Sum16BitWords;
use socket2::Socket;
use tidegate_common::protocol;
use tidegate_lab::address::{Node, in_family};
use tidegate_lab::{Family, Netns, UPLINK, eventually};
use tidegate_packets::craft::{self, ACK, ETHERNET, SYN};
use tidegate_packets::inspect;

use super::forwarded;
use super::site::{Site, Tunnel};

/// No host has it, so nothing resets its connections.
const CLIENT: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const DATA: &[u8] = b"an odd number of bytes.";

const IN_IPV6: Tunnel = Tunnel { underlay: Family::V6, ..Tunnel::vxlan("nolearning") };

#[test]
fn vxlan_frames_equal_the_kernels() -> Result<()> {
    equal_the_kernels(&[
        Tunnel::vxlan("nolearning"),
        Tunnel::vxlan("noudpcsum ttl 9 tos 0x28 df set srcport 100 110"),
        Tunnel::vxlan("ttl inherit tos inherit df inherit"),
        Tunnel { has_local: false, ..Tunnel::vxlan("nolearning") },
        IN_IPV6,
        Tunnel { options: "udp6zerocsumtx udp6zerocsumrx ttl 7 tos inherit", ..IN_IPV6 },
    ])
}

pub fn through_ipip(options: &'static str) -> Tunnel {
    Tunnel { is_vxlan: false, has_local: !options.is_empty(), ..Tunnel::vxlan(options) }
}

pub fn equal_the_kernels(tunnels: &[Tunnel]) -> Result<()> {
    let mut site = Site::new(tunnels)?;
    let wire = Wire::tap(&site)?;
    let mut cases = Vec::new();
    for (number, tunnel) in (0..).zip(tunnels) {
        for &family in tunnel.families() {
            let client = SocketAddr::new(in_family(family, CLIENT), 20_000 + u16::from(number));
            let frontend = site.frontend(number, family);
            wire.send(&craft::tcp(client, frontend, SYN).frame())?;
            let datagram = craft::udp_with(client, frontend, DATA);
            let segment = craft::segment(client, frontend, ACK, [7, 7], 9).with_data(DATA);
            // Each class has another of the four values of ECN.
            for (class, may_fragment) in [(0, false), (0xb9, true), (0x22, false), (0x03, false)] {
                let frames = [&datagram, &segment].map(|it| with_class(it.frame(), class, may_fragment));
                cases.extend(frames.map(|frame| (tunnel, frame)));
            }
        }
    }

    let mut of_xdp = Vec::new();
    for (tunnel, frame) in &cases {
        // Padding must not get into the tunnel. Every other second, tc gets a packet for each next hop.
        let by_xdp = eventually(|| {
            let before = forwarded(&site.lab)?;
            let seen = wire.exchange(tunnel, &[frame, &[0xee; 5][..]].concat())?;
            let after = forwarded(&site.lab)?;
            ensure!(after[0] > before[0] && after[1] == before[1], "tc forwarded it");
            Ok(seen)
        });
        of_xdp.push(by_xdp.with_context(|| format!("{tunnel:?}: {frame:02x?}"))?);
    }
    let agent = &mut site.lab.agents[Node::A as usize];
    agent.flags.push("--xdp=off".into());
    agent.start()?;
    agent.wait_ready()?;
    let before = forwarded(&site.lab)?[0];
    for ((tunnel, frame), of_xdp) in cases.iter().zip(of_xdp) {
        assert_eq!(format!("{of_xdp:02x?}"), format!("{:02x?}", wire.exchange(tunnel, frame)?), "{tunnel:?}");
    }
    assert_eq!(forwarded(&site.lab)?[0], before);
    Ok(())
}

fn with_class(mut frame: Vec<u8>, class: u8, may_fragment: bool) -> Vec<u8> {
    let header = &mut frame[ETHERNET..][..20];
    if header[0] >> 4 == 6 {
        header[..2].copy_from_slice(&[0x60 | class >> 4, class << 4]);
    } else {
        (header[1], header[6], header[10], header[11]) = (class, if may_fragment { 0 } else { 0x40 }, 0, 0);
        let checksum = Sum16BitWords::new().add_slice(header).ones_complement();
        header[10..12].copy_from_slice(&checksum.to_ne_bytes());
    }
    frame
}

/// The two hosts' ends of node A's wire.
struct Wire {
    outside: Socket,
    far: Socket,
    macs: [u8; 12],
}

impl Wire {
    fn tap(site: &Site) -> Result<Self> {
        let cluster = &site.lab.cluster;
        let [node, far] = Node::ALL.map(|node| &cluster.node(node).netns);
        // The kernel's frames then carry finished checksums too.
        node.offloads(UPLINK, "tx off")?;
        let mac = |netns: &Netns| netns.link_address(UPLINK)?.addr().context("it has no MAC address");
        let macs = bytemuck::cast([mac(node)?, mac(&cluster.outside.netns)?]);
        Ok(Self {
            outside: cluster.outside.netns.packet_socket(UPLINK)?,
            far: far.packet_socket(UPLINK)?,
            macs,
        })
    }

    fn send(&self, frame: &[u8]) -> Result<()> {
        Ok(self.outside.send(&[&self.macs, &frame[12..]].concat()).map(drop)?)
    }

    /// Returns the tunnel's frame, with zeroes in the fields that may vary. Its checksums are checked first.
    fn exchange(&self, tunnel: &Tunnel, frame: &[u8]) -> Result<Vec<u8>> {
        self.send(frame)?;
        let mut seen = loop {
            let mut buffer = vec![0; 2048];
            let length = (&self.far).read(&mut buffer).context("nothing reached the far node")?;
            buffer.truncate(length);
            if buffer[6..12] == self.macs[..6] && buffer.windows(DATA.len()).any(|it| it == DATA) {
                break buffer;
            }
        };
        let is_ipv4 = tunnel.underlay == Family::V4;
        let udp = ETHERNET + if is_ipv4 { 20 } else { 40 };
        if tunnel.is_vxlan {
            let source_port = u16::from_be_bytes([seen[udp], seen[udp + 1]]);
            let range = if tunnel.options.contains("srcport") { 100..=110 } else { 32_768..=60_999 };
            ensure!(range.contains(&source_port), "the source port is {source_port}");
            inspect::read(&seen[udp + 16..]);
            if seen[udp + 6..][..2] != [0, 0] {
                assert_eq!(inspect::read(&seen).protocol, protocol::UDP);
                seen[udp + 6..][..2].fill(0xff);
            }
            seen[udp..][..2].fill(0);
        } else {
            inspect::read(&seen[udp - ETHERNET..]);
        }
        if is_ipv4 {
            assert_eq!(Sum16BitWords::new().add_slice(&seen[ETHERNET..udp]).ones_complement(), 0);
            // The identification, and the checksum.
            [4, 10].into_iter().for_each(|field| seen[ETHERNET + field..][..2].fill(0));
        }
        Ok(seen)
    }
}
