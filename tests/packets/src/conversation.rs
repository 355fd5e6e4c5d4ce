//! The frames of one connection, with sequence numbers as real ends would give them.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpHeaders, Ipv4Header, PacketBuilder, TcpHeader};

use crate::craft::{ACK, FIN, NODE_MAC, ROUTER_MAC, SYN, TTL};

/// Shorter frames are padded, as on a wire.
const FRAME_BYTES: usize = 64;
const WINDOW: u16 = 64240;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speaker {
    Client,
    Server,
}

/// With UDP, each of them is just a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Segment {
    /// From the server, a SYN-ACK.
    Syn,
    Ack,
    /// As much as fills an IPv4 frame of 64 bytes.
    Data,
    Fin,
}

/// A handshake, a request, its reply, and an orderly end.
pub const SHORT_CONNECTION: [(Speaker, Segment); 8] = [
    (Speaker::Client, Segment::Syn),
    (Speaker::Server, Segment::Syn),
    (Speaker::Client, Segment::Ack),
    (Speaker::Client, Segment::Data),
    (Speaker::Server, Segment::Data),
    (Speaker::Client, Segment::Fin),
    (Speaker::Server, Segment::Fin),
    (Speaker::Client, Segment::Ack),
];

#[derive(Clone, Debug)]
pub struct Conversation {
    transport: Transport,
    /// The source and the destination of each speaker's packets.
    ends: [(SocketAddr, SocketAddr); 2],
    next_sequence: [u32; 2],
    /// Of its IPv4 packets.
    pub identification: u16,
}

impl Conversation {
    pub fn new(transport: Transport, client: SocketAddr, server: SocketAddr) -> Self {
        let start = u32::from(client.port()).wrapping_mul(0x9e37_79b9);
        Self {
            transport,
            ends: [(client, server), (server, client)],
            next_sequence: [start, !start],
            identification: 0,
        }
    }

    /// The server answers the ends that it sees, which the node may have translated.
    pub fn arrives_as(&mut self, (source, destination): (SocketAddr, SocketAddr)) {
        self.ends[Speaker::Server as usize] = (destination, source);
    }

    /// The source and the destination with which this speaker's packets must reach the other.
    pub fn delivered(&self, speaker: Speaker) -> (SocketAddr, SocketAddr) {
        let (destination, source) = self.ends[1 - speaker as usize];
        (source, destination)
    }

    /// The speaker's next frame. It acknowledges all that the other has said.
    pub fn say(&mut self, speaker: Speaker, segment: Segment) -> Vec<u8> {
        let (from, to) = self.ends[speaker as usize];
        let ethernet = PacketBuilder::ethernet2(ROUTER_MAC, NODE_MAC);
        let ip = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let header = Ipv4Header {
                    source: from.octets(),
                    destination: to.octets(),
                    time_to_live: TTL,
                    identification: self.identification,
                    ..Ipv4Header::default()
                };
                ethernet.ip(IpHeaders::Ipv4(header, Default::default()))
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), TTL),
            _ => panic!("{from} and {to} are of two families"),
        };
        let mut frame = Vec::with_capacity(2 * FRAME_BYTES);
        let written = if self.transport == Transport::Udp {
            ip.udp(from.port(), to.port()).write(&mut frame, &[1; 22])
        } else {
            let (flags, payload): (u8, &[u8]) = match (segment, speaker) {
                (Segment::Syn, Speaker::Client) => (SYN, &[]),
                (Segment::Syn, Speaker::Server) => (SYN | ACK, &[]),
                (Segment::Ack, _) => (ACK, &[]),
                (Segment::Data, _) => (ACK, &[1; 10]),
                (Segment::Fin, _) => (FIN | ACK, &[]),
            };
            let sequence = self.next_sequence[speaker as usize];
            let mut header = TcpHeader::new(from.port(), to.port(), sequence, WINDOW);
            [header.syn, header.ack, header.fin] = [SYN, ACK, FIN].map(|flag| flags & flag != 0);
            header.psh = !payload.is_empty();
            if header.ack {
                header.acknowledgment_number = self.next_sequence[1 - speaker as usize];
            }
            let length = payload.len() as u32 + u32::from(header.syn || header.fin);
            self.next_sequence[speaker as usize] = sequence.wrapping_add(length);
            ip.tcp_header(header).write(&mut frame, payload)
        };
        written.expect("the payload is short");
        frame.resize(frame.len().max(FRAME_BYTES), 0);
        frame
    }
}
