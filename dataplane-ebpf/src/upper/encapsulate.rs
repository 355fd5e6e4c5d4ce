//! The headers of VXLAN and IPIP, as the kernel's devices write them.

use bytemuck::{Zeroable, cast};
use tidegate_common::table::Table as _;
use tidegate_common::upper::{Upper, kind};
use tidegate_common::{DropReason, Family, protocol};

use crate::checksum::Sum;
use crate::kernel::frame::{Frame, Xdp};
use crate::kernel::random_below;
use crate::kernel::table::CURRENT;
use crate::kernel::upper::Descent;
use crate::wire::{Be16, Gre, Ipv4, Ipv6, Ports, Udp, Vxlan, ecn, ethernet, traffic_class};

/// What VXLAN puts between the two IP headers.
const VXLAN_LENGTH: u32 = size_of::<Vxlan>() as u32 + ethernet::LENGTH;

#[inline(always)]
pub fn overhead(tunnel: &Upper) -> u32 {
    let header = if tunnel.remote.family() == Family::V6 { size_of::<Ipv6>() } else { size_of::<Ipv4>() };
    header as u32 + if tunnel.kind == kind::VXLAN { VXLAN_LENGTH } else { 0 }
}

/// An IP header with no options, of a packet that is no fragment.
#[derive(Clone, Copy)]
struct Header {
    is_ipv6: bool,
    protocol: u8,
    ttl: u8,
    traffic_class: u8,
    forbids_fragments: bool,
    /// The offsets of its payload, and of the packet's end.
    payload: u32,
    end: u32,
    addresses: Sum,
    /// Of the whole header.
    sum: Sum,
}

impl Header {
    #[inline(always)]
    fn at(frame: Xdp, offset: u32) -> Option<Self> {
        let header: Ipv4 = frame.load(offset).ok()?;
        let traffic_class = traffic_class([header.version_and_length, header.traffic_class]);
        if header.version_and_length >> 4 == 6 {
            let header: Ipv6 = frame.load(offset).ok()?;
            let (payload, [first, second, ..]) =
                (offset + size_of::<Ipv6>() as u32, cast::<_, [u32; 10]>(header));
            let addresses = Sum::address(&header.source) + Sum::address(&header.destination);
            return Some(Self {
                is_ipv6: true,
                protocol: header.next_header,
                ttl: header.hop_limit,
                traffic_class,
                forbids_fragments: false,
                payload,
                end: payload + u32::from(header.payload_length.get()),
                addresses,
                sum: Sum::words([first, second]) + addresses,
            });
        }
        (header.version_and_length == Ipv4::WITHOUT_OPTIONS && !header.is_fragment()).then(|| Self {
            is_ipv6: false,
            protocol: header.protocol,
            ttl: header.ttl,
            traffic_class,
            forbids_fragments: header.fragment.get() & Ipv4::DONT_FRAGMENT != 0,
            payload: offset + size_of::<Ipv4>() as u32,
            end: offset + u32::from(header.total_length.get()),
            addresses: Sum::words([header.source, header.destination]),
            sum: Sum::ZERO,
        })
    }

    /// Of the whole packet. A TCP or UDP checksum makes its bytes cancel the pseudo-header, so no data is read.
    #[inline(always)]
    fn packet_sum(&self) -> Sum {
        let length = Sum::number((self.end - self.payload) as u16);
        self.sum + (self.addresses + length + Sum::number(self.protocol.into())).negated()
    }
}

/// Only for plain TCP and UDP, whose ports pick the source port, and whose checksum stands for their data.
#[inline(never)]
pub fn is_possible(frame: Xdp, tunnel: &Upper) -> bool {
    let Some(header) = Header::at(frame, ethernet::LENGTH) else { return false };
    let is_summed =
        |udp: Udp| udp.checksum != 0 && header.payload + u32::from(udp.length.get()) == header.end;
    match header.protocol {
        _ if tunnel.kind == kind::IPIP && header.is_ipv6 => false,
        protocol::UDP => !tunnel.has(Upper::CHECKSUM) || frame.load(header.payload).is_ok_and(is_summed),
        other => other == protocol::TCP,
    }
}

/// The sum of the frame's bytes, if direct server return has wrapped its packet.
#[inline(never)]
fn sum_of_wrapped(frame: Xdp, gre: u32) -> Sum {
    let inner = Header::at(frame, gre + size_of::<Gre>() as u32).map_or(Sum::ZERO, |it| it.packet_sum());
    inner + Sum::words::<2>(frame.load(gre).unwrap_or_default())
}

#[inline(always)]
pub fn apply(frame: Xdp, descent: &Descent) -> Result<(), DropReason> {
    let inner = Header::at(frame, ethernet::LENGTH).ok_or(DropReason::Malformed)?;
    let tunnel = &descent.tunnel;
    let class = if tunnel.has(Upper::COPIES_CLASS) { inner.traffic_class } else { tunnel.traffic_class };
    let congestion = inner.traffic_class & ecn::MASK;
    let class = class & !ecn::MASK | if congestion == ecn::CONGESTED { ecn::CAPABLE_0 } else { congestion };
    let ttl = if tunnel.ttl == 0 { inner.ttl } else { tunnel.ttl };
    let forbidding = Upper::DONT_FRAGMENT
        | if inner.forbids_fragments { Upper::COPIES_DONT_FRAGMENT } else { 0 }
        | if inner.is_ipv6 { Upper::DONT_FRAGMENT_IPV6 } else { 0 };
    let fragment = if tunnel.has(forbidding) { Ipv4::DONT_FRAGMENT } else { 0 };

    let padding = frame.length().saturating_sub(inner.end);
    if padding != 0 {
        frame.remove_from_end(padding)?;
    }
    let mut length = inner.end - ethernet::LENGTH;
    if tunnel.kind == kind::VXLAN {
        length += VXLAN_LENGTH;
        add_vxlan(frame, tunnel, &inner, length as u16)?;
    } else {
        frame.prepend(overhead(tunnel))?;
    }
    frame.store(0, &descent.macs)?;
    if tunnel.remote.family() == Family::V6 {
        frame.store(ethernet::TYPE_OFFSET, &Be16::new(ethernet::IPV6))?;
        let header = Ipv6 {
            version_and_class: 6 << 4 | class >> 4,
            flow_label: [class << 4, 0, 0],
            payload_length: Be16::new(length as u16),
            next_header: protocol::UDP,
            hop_limit: ttl,
            source: tunnel.local,
            destination: tunnel.remote,
        };
        return frame.store(ethernet::LENGTH, &header);
    }
    // A router may fragment it, and must then tell it from those that other CPUs send.
    let id = random_below(1 << 16) as u16;
    let mut header = Ipv4 {
        version_and_length: Ipv4::WITHOUT_OPTIONS,
        traffic_class: class,
        total_length: Be16::new((length + size_of::<Ipv4>() as u32) as u16),
        id,
        fragment: Be16::new(fragment),
        ttl,
        protocol: if tunnel.kind == kind::VXLAN { protocol::UDP } else { protocol::IPIP },
        source: tunnel.local.words()[3],
        destination: tunnel.remote.words()[3],
        ..Ipv4::zeroed()
    };
    header.checksum = Sum::words::<5>(cast(header)).checksum();
    frame.store(ethernet::TYPE_OFFSET, &Be16::new(ethernet::IPV4))?;
    frame.store(ethernet::LENGTH, &header)
}

/// Also makes room for the outer IP and Ethernet headers. `length` is that of the datagram.
#[inline(always)]
fn add_vxlan(frame: Xdp, tunnel: &Upper, inner: &Header, length: u16) -> Result<(), DropReason> {
    let flow = u64::from(frame.load::<u32>(inner.payload)?) << 16 | u64::from(inner.addresses.fold());
    let place = ((flow.wrapping_mul(CURRENT.seed()) >> 48) * u64::from(tunnel.source_ports)) >> 16;
    let source = Be16::new(tunnel.first_source_port + place as u16);
    let ports = Ports { source, destination: Be16::new(tunnel.port) };
    let udp = Udp { ports, length: Be16::new(length), checksum: 0 };
    let mut header = Vxlan { udp, flags: Vxlan::HAS_VNI, vni: (tunnel.id << 8).to_be() };
    if tunnel.has(Upper::CHECKSUM) {
        let packet = match inner.protocol {
            protocol::GRE => inner.sum + sum_of_wrapped(frame, inner.payload),
            _ => inner.packet_sum(),
        };
        let link =
            Sum::words::<3>(frame.load(0)?) + Sum::word(frame.load::<u16>(ethernet::TYPE_OFFSET)?.into());
        let ends = Sum::address(&tunnel.local) + Sum::address(&tunnel.remote);
        let pseudo = ends + Sum::number(length) + Sum::number(protocol::UDP.into());
        let checksum = (pseudo + Sum::words::<4>(cast(header)) + link + packet).checksum();
        header.udp.checksum = if checksum == 0 { u16::MAX } else { checksum };
    }
    let added = overhead(tunnel);
    frame.prepend(added)?;
    frame.store(added - size_of::<Vxlan>() as u32, &header)
}
