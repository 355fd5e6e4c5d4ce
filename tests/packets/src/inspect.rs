//! Reads frames with a parser that is not ours, and checks every checksum on the way.

use std::net::SocketAddr;

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpSlice, LaxIpSlice};
use tidegate_common::protocol;

use crate::craft::{Datagram, ETHERNET, crc32c};

fn sums_up(bytes: &[u8]) -> bool {
    Sum16BitWords::new().add_slice(bytes).ones_complement() == 0
}

/// The packet in a frame, or in the fragments of one.
#[track_caller]
pub fn reassemble(frames: &[Vec<u8>]) -> Datagram {
    let mut pieces = frames.iter().map(|frame| {
        let ip = IpSlice::from_slice(&frame[ETHERNET..]).unwrap();
        let ttl = match &ip {
            IpSlice::Ipv4(packet) => {
                assert!(sums_up(packet.header().slice()), "wrong IPv4 header checksum");
                packet.header().ttl()
            }
            IpSlice::Ipv6(packet) => packet.header().hop_limit(),
        };
        Datagram::new(
            ip.source_addr(),
            ip.destination_addr(),
            ip.payload_ip_number().0,
            ip.payload().payload.into(),
        )
        .with_ttl(ttl)
    });
    let mut whole = pieces.next().unwrap();
    for piece in pieces {
        assert_eq!((piece.from, piece.to), (whole.from, whole.to), "a fragment strayed");
        whole.body.extend(piece.body);
    }
    if whole.protocol == protocol::SCTP {
        let zeroed = [&whole.body[..8], &[0; 4], &whole.body[12..]].concat();
        assert_eq!(whole.body[8..12], crc32c(&zeroed).to_le_bytes(), "wrong SCTP checksum");
    } else {
        assert!(sums_up(&[whole.pseudo_header(), whole.body.clone()].concat()), "wrong transport checksum");
    }
    whole
}

#[track_caller]
pub fn read(frame: &[u8]) -> Datagram {
    reassemble(&[frame.into()])
}

/// The source and the destination.
#[track_caller]
pub fn ends(frame: &[u8]) -> (SocketAddr, SocketAddr) {
    read(frame).ends()
}

impl Datagram {
    pub fn ends(&self) -> (SocketAddr, SocketAddr) {
        let port = |at: usize| u16::from_be_bytes([self.body[at], self.body[at + 1]]);
        (SocketAddr::new(self.from, port(0)), SocketAddr::new(self.to, port(2)))
    }

    /// Whether this is an ICMP message with the type and code that `kinds` has for its family.
    pub fn is_icmp(&self, kinds: [[u8; 2]; 2]) -> bool {
        let (protocol, kind) =
            if self.from.is_ipv4() { (protocol::ICMP, kinds[0]) } else { (protocol::ICMPV6, kinds[1]) };
        self.protocol == protocol && self.body[..2] == kind
    }

    /// The ends of the packet that an ICMP error quotes.
    #[track_caller]
    pub fn quoted_ends(&self) -> (SocketAddr, SocketAddr) {
        let (ip, _) = LaxIpSlice::from_slice(&self.body[8..]).unwrap();
        assert!(
            ip.ipv4().is_none_or(|packet| sums_up(packet.header().slice())),
            "wrong quoted header checksum"
        );
        Datagram::new(ip.source_addr(), ip.destination_addr(), 0, ip.payload().payload.into()).ends()
    }
}
