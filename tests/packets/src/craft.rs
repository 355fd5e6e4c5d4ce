//! Builds frames, with right checksums, as they arrive at the node.

use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use tidegate_common::protocol;

pub const NODE_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const ROUTER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
pub const ETHERNET: usize = 14;
pub const TTL: u8 = 64;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;
pub const SEQUENCE: u32 = 1000;

/// An IP packet, before its header is written.
#[derive(Clone, Debug)]
pub struct Datagram {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: u8,
    pub ttl: u8,
    /// Whole words of padding, as IPv4 options or in an IPv6 destination options header.
    pub has_options: bool,
    pub body: Vec<u8>,
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    Sum16BitWords::new().add_slice(bytes).to_ones_complement_with_no_zero().to_ne_bytes()
}

/// CRC32c, bit by bit.
pub fn crc32c(bytes: &[u8]) -> u32 {
    let step = |crc: u32, _| (crc >> 1) ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
    !bytes.iter().fold(u32::MAX, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), step))
}

fn ports(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    [from.port().to_be_bytes(), to.port().to_be_bytes()].concat()
}

pub fn tcp(from: SocketAddr, to: SocketAddr, flags: u8) -> Datagram {
    // A reset counts only at the number after the SYN's.
    let sequence = SEQUENCE + u32::from(flags & RST != 0);
    let body =
        [&ports(from, to)[..], &sequence.to_be_bytes(), &[0, 0, 0, 1, 5 << 4, flags, 1, 0, 0, 0, 0, 0]]
            .concat();
    Datagram::new(from.ip(), to.ip(), protocol::TCP, body).with_checksum_at(16)
}

/// A segment with these sequence and acknowledgement numbers, and a timestamp unless that is 0.
pub fn segment(from: SocketAddr, to: SocketAddr, flags: u8, numbers: [u32; 2], timestamp: u32) -> Datagram {
    // A window scale and two bytes of padding come first.
    let options = [&[3, 3, 7, 1, 1, 1, 8, 10][..], &timestamp.to_be_bytes(), &[0; 4]].concat();
    let options = if timestamp == 0 { &[][..] } else { &options };
    let rest = [(5 + options.len() as u8 / 4) << 4, flags, 1, 0, 0, 0, 0, 0];
    let body = [&ports(from, to)[..], &numbers.map(u32::to_be_bytes).concat(), &rest, options].concat();
    Datagram::new(from.ip(), to.ip(), protocol::TCP, body).with_checksum_at(16)
}

pub fn udp(from: SocketAddr, to: SocketAddr, payload_length: usize) -> Datagram {
    udp_with(from, to, &Vec::from_iter((0..payload_length).map(|index| index as u8)))
}

pub fn udp_with(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Datagram {
    let body = [&ports(from, to)[..], &(8 + payload.len() as u16).to_be_bytes(), &[0, 0], payload].concat();
    Datagram::new(from.ip(), to.ip(), protocol::UDP, body).with_checksum_at(6)
}

/// One chunk of this type, with a value of `length` bytes.
pub fn sctp(from: SocketAddr, to: SocketAddr, chunk_type: u8, length: usize) -> Datagram {
    let mut body =
        [&ports(from, to)[..], &[0; 8], &[chunk_type, 0], &(4 + length as u16).to_be_bytes()].concat();
    body.extend((0..length).map(|index| index as u8));
    let crc = crc32c(&body);
    body[8..12].copy_from_slice(&crc.to_le_bytes());
    Datagram::new(from.ip(), to.ip(), protocol::SCTP, body)
}

/// `kinds` holds the type and code for IPv4, then for IPv6.
pub fn icmp(from: IpAddr, to: IpAddr, kinds: [[u8; 2]; 2], detail: [u8; 4], data: &[u8]) -> Datagram {
    let (protocol, kind) =
        if from.is_ipv4() { (protocol::ICMP, kinds[0]) } else { (protocol::ICMPV6, kinds[1]) };
    Datagram::new(from, to, protocol, [&kind[..], &[0, 0], &detail, data].concat()).with_checksum_at(2)
}

pub const ECHO_REQUEST: [[u8; 2]; 2] = [[8, 0], [128, 0]];
pub const ECHO_REPLY: [[u8; 2]; 2] = [[0, 0], [129, 0]];
pub const PORT_UNREACHABLE: [[u8; 2]; 2] = [[3, 3], [1, 4]];
pub const TOO_BIG: [[u8; 2]; 2] = [[3, 4], [2, 0]];
pub const TIME_EXCEEDED: [[u8; 2]; 2] = [[11, 0], [3, 0]];

/// What `reporter` sends back about a packet that is too big for it.
pub fn too_big(reporter: IpAddr, about: &Datagram) -> Datagram {
    icmp(reporter, about.from, TOO_BIG, [0, 0, 5, 0], &about.frame()[ETHERNET..])
}

impl Datagram {
    pub fn new(from: IpAddr, to: IpAddr, protocol: u8, body: Vec<u8>) -> Self {
        Self { from, to, protocol, ttl: TTL, has_options: false, body }
    }

    pub fn with_options(self) -> Self {
        Self { has_options: true, ..self }
    }

    /// For a TCP segment.
    pub fn with_data(mut self, data: &[u8]) -> Self {
        self.body[16..18].fill(0);
        self.body.extend(data);
        self.with_checksum_at(16)
    }

    pub fn with_ttl(self, ttl: u8) -> Self {
        Self { ttl, ..self }
    }

    /// What a transport checksum covers besides the body.
    pub fn pseudo_header(&self) -> Vec<u8> {
        if self.protocol == protocol::ICMP {
            return Vec::new();
        }
        [
            &octets(self.from)[..],
            &octets(self.to),
            &[0, self.protocol],
            &(self.body.len() as u16).to_be_bytes(),
        ]
        .concat()
    }

    fn with_checksum_at(mut self, offset: usize) -> Self {
        let sum = checksum(&[self.pseudo_header(), self.body.clone()].concat());
        self.body[offset..offset + 2].copy_from_slice(&sum);
        self
    }

    pub fn frame(&self) -> Vec<u8> {
        self.frame_of(&self.body, None)
    }

    /// Each has `size` bytes of the body, a multiple of 8.
    pub fn fragments(&self, id: u16, size: usize) -> Vec<Vec<u8>> {
        let piece = |(index, piece): (usize, &[u8])| {
            self.frame_of(piece, Some((id, (index * size) as u16, (index + 1) * size < self.body.len())))
        };
        self.body.chunks(size).enumerate().map(piece).collect()
    }

    fn frame_of(&self, body: &[u8], fragment: Option<(u16, u16, bool)>) -> Vec<u8> {
        let addresses = [octets(self.from), octets(self.to)].concat();
        let (ether_type, header) = if self.from.is_ipv4() {
            let options: &[u8] = if self.has_options { &[1, 1, 1, 1, 1, 1, 1, 0] } else { &[] };
            let (id, flags) = fragment
                .map_or((0, 0x4000), |(id, offset, more)| (id, (offset / 8) | (u16::from(more) << 13)));
            let words = [(20 + options.len() + body.len()) as u16, id, flags].map(u16::to_be_bytes).concat();
            let start = [0x45 + options.len() as u8 / 4, 0];
            let mut header =
                [&start[..], &words, &[self.ttl, self.protocol, 0, 0], &addresses, options].concat();
            let sum = checksum(&header);
            header[10..12].copy_from_slice(&sum);
            ([0x08, 0x00], header)
        } else {
            let (mut next, mut extensions) = (self.protocol, Vec::new());
            if let Some((id, offset, more)) = fragment {
                extensions =
                    [[next, 0], (offset | u16::from(more)).to_be_bytes(), [0, 0], id.to_be_bytes()].concat();
                next = 44;
            }
            if self.has_options {
                extensions.splice(..0, [next, 0, 1, 4, 0, 0, 0, 0]);
                next = 60;
            }
            let length = ((extensions.len() + body.len()) as u16).to_be_bytes();
            (
                [0x86, 0xdd],
                [&[0x60, 0, 0, 0][..], &length, &[next, self.ttl], &addresses, &extensions].concat(),
            )
        };
        [&NODE_MAC[..], &ROUTER_MAC, &ether_type, &header, body].concat()
    }
}
