//! Turns a packet that we drop into the answer to its sender: a TCP reset or an ICMP error.

use core::mem::offset_of;
use core::ops::ControlFlow;

use bytemuck::Zeroable;
use tidegate_common::{Address, DropReason, Settings, protocol};

use crate::checksum::Sum;
use crate::kernel::frame::{Frame, Skb};
use crate::kernel::{is_set, repeat};
use crate::packet::{Kind, Packet, Part};
use crate::wire::{Be16, Icmp, Ipv4, Ipv6, Macs, Ports, Sctp, Tcp, Udp, icmp4, icmp6};

const TTL: u8 = 64;
/// All of a TCP header's fixed part, and enough of an SCTP INIT for the sender to recognise it.
const LONGEST_QUOTE: u32 = 20;

/// Returns whether the frame is now an answer, to be sent back the way that it came.
#[inline(never)]
pub fn answer(skb: Skb, packet: &Packet) -> bool {
    if packet.kind == Kind::Error || packet.part == Part::LaterFragment {
        return false;
    }
    let refuses = match packet.drop_reason {
        DropReason::PolicyEgress | DropReason::PolicyIngress => {
            is_set(Settings::REJECT_DENIED) && may_be_refused(skb, packet)
        }
        other => other == DropReason::NoBackend || packet.must_reset,
    };
    let (kind, code) = match (packet.drop_reason, packet.is_ipv6()) {
        _ if refuses && packet.key.protocol == protocol::TCP => return reset(skb, packet).is_ok(),
        (_, false) if refuses => (icmp4::UNREACHABLE, icmp4::CODE_PORT),
        (_, true) if refuses => (icmp6::UNREACHABLE, icmp6::CODE_PORT),
        (DropReason::TtlExceeded, false) => (icmp4::TIME_EXCEEDED, 0),
        (DropReason::TtlExceeded, true) => (icmp6::TIME_EXCEEDED, 0),
        (DropReason::TooBig, false) => (icmp4::UNREACHABLE, icmp4::CODE_FRAGMENTATION_NEEDED),
        (DropReason::TooBig, true) => (icmp6::TOO_BIG, 0),
        _ => return false,
    };
    icmp_error(skb, packet, kind, code).is_ok()
}

/// An error, a reset or a packet to many hosts gets no answer, so that no two hosts keep each other busy.
#[inline(never)]
fn may_be_refused(skb: Skb, packet: &Packet) -> bool {
    let is_abort = packet.key.protocol == protocol::SCTP
        && skb.load(packet.transport.into()).is_ok_and(|header: Sctp| header.chunk_type == Sctp::ABORT);
    let to_group = skb.load(0).is_ok_and(|first_of_mac: u8| first_of_mac & 1 != 0);
    !(is_abort || to_group || packet.kind == Kind::Loose || packet.tcp_flags & Tcp::RST != 0)
        && is_one_host(&packet.key.tuple.source, packet)
        && is_one_host(&packet.key.tuple.destination, packet)
}

#[inline(always)]
fn is_one_host(address: &Address, packet: &Packet) -> bool {
    if packet.is_ipv6() {
        (1..0xff).contains(&address.octets[0])
    } else {
        (1..224).contains(&address.octets[12])
    }
}

/// Answers a segment as a closed port would.
#[inline(never)]
fn reset(skb: Skb, packet: &Packet) -> Result<(), DropReason> {
    let segment: Tcp = skb.load(packet.transport.into())?;
    let mut header = Tcp {
        ports: Ports { source: segment.ports.destination, destination: segment.ports.source },
        data_offset: 5 << 4,
        flags: Tcp::RST,
        ..Tcp::zeroed()
    };
    if segment.flags & Tcp::ACK != 0 {
        header.sequence = segment.acknowledgement;
    } else {
        let data = packet.length - u32::from(packet.payload - packet.network);
        let controls = (segment.flags & (Tcp::SYN | Tcp::FIN)).count_ones();
        header.acknowledgement = u32::from_be(segment.sequence).wrapping_add(controls + data).to_be();
        header.flags |= Tcp::ACK;
    }
    let length = size_of::<Tcp>() as u32;
    skb.truncate(u32::from(packet.transport) + length)?;
    let start = u32::from(packet.network) + ip_header_length(packet);
    if u32::from(packet.transport) > start {
        skb.remove_ip_options(u32::from(packet.transport) - start)?;
    }
    turn_around(skb, packet, protocol::TCP, length)?;
    skb.store(start, &header)?;
    // Built up from zero by the kernel, which alone knows whether a device is to finish this checksum.
    let (pseudo, covered) =
        (pseudo_header(packet, protocol::TCP, length), Sum::words::<5>(bytemuck::cast(header)));
    skb.adjust_checksum(start + offset_of!(Tcp, checksum) as u32, pseudo, covered, false)
}

#[inline(never)]
fn icmp_error(skb: Skb, packet: &Packet, kind: u8, code: u8) -> Result<(), DropReason> {
    let (network, transport) = (u32::from(packet.network), u32::from(packet.transport));
    let (quoted, checksum) = match packet.key.protocol {
        protocol::UDP => (size_of::<Udp>() as u32, Some(offset_of!(Udp, checksum))),
        protocol::TCP => (LONGEST_QUOTE, Some(offset_of!(Tcp, checksum))),
        _ => (LONGEST_QUOTE, None),
    };
    let end = transport + quoted;
    skb.truncate(end)?;
    if let Some(checksum) = checksum {
        // The sender may have left the quoted checksum for a device to finish, which would spoil ours.
        // Finishing turns a value s into -(rest + s), so -rest / 2 is the one value that it leaves alone.
        skb.store(transport + checksum as u32, &0_u16)?;
        skb.store(transport + checksum as u32, &sum_of(skb, transport, end).checksum().rotate_right(1))?;
    }

    let length = size_of::<Icmp>() as u32 + end - network;
    let mut header = Icmp { kind, code, mtu: Be16::new(packet.mtu), ..Icmp::zeroed() };
    let pseudo = if packet.is_ipv6() { pseudo_header(packet, protocol::ICMPV6, length) } else { Sum::ZERO };
    header.checksum =
        (pseudo + Sum::words::<2>(bytemuck::cast(header)) + sum_of(skb, network, end)).checksum();

    skb.insert_before_ip_header(ip_header_length(packet) + size_of::<Icmp>() as u32)?;
    skb.store(network + ip_header_length(packet), &header)?;
    turn_around(skb, packet, packet.icmp_protocol(), length)
}

#[inline(never)]
fn sum_of(skb: Skb, start: u32, end: u32) -> Sum {
    let mut sum = Sum::ZERO;
    repeat((end - start) / 4, |word| {
        sum = sum + Sum::word(skb.load(start + word * 4).unwrap_or(0));
        ControlFlow::Continue(())
    });
    sum
}

#[inline(always)]
fn ip_header_length(packet: &Packet) -> u32 {
    (if packet.is_ipv6() { size_of::<Ipv6>() } else { size_of::<Ipv4>() }) as u32
}

#[inline(always)]
fn pseudo_header(packet: &Packet, protocol: u8, length: u32) -> Sum {
    let addresses = Sum::address(&packet.key.tuple.source) + Sum::address(&packet.key.tuple.destination);
    addresses + Sum::words([u32::from(protocol).to_be(), length.to_be()])
}

/// Writes the Ethernet and IP headers of an answer with `length` bytes of `protocol`.
#[inline(never)]
fn turn_around(skb: Skb, packet: &Packet, protocol: u8, length: u32) -> Result<(), DropReason> {
    if packet.has_ethernet() {
        let macs: Macs = skb.load(0)?;
        skb.store(0, &Macs { destination: macs.source, source: macs.destination })?;
    }

    let (source, destination) = (packet.key.tuple.destination, packet.key.tuple.source);
    if packet.is_ipv6() {
        let header = Ipv6 {
            version_and_class: 6 << 4,
            flow_label: [0; 3],
            payload_length: Be16::new(length as u16),
            next_header: protocol,
            hop_limit: TTL,
            source,
            destination,
        };
        return skb.store(packet.network.into(), &header);
    }
    let mut header = Ipv4 {
        version_and_length: 0x45,
        total_length: Be16::new((size_of::<Ipv4>() as u32 + length) as u16),
        fragment: Be16::new(Ipv4::DONT_FRAGMENT),
        ttl: TTL,
        protocol,
        source: source.words()[3],
        destination: destination.words()[3],
        ..Ipv4::zeroed()
    };
    header.checksum = Sum::words::<5>(bytemuck::cast(header)).checksum();
    skb.store(packet.network.into(), &header)
}
