//! IPv4 with its options, and IPv6 with its extension headers.

use tidegate_common::{Address, Family, protocol};

use super::{MAX_IP_HEADER, Unparsed};
use crate::kernel::frame::Frame;
use crate::packet::{Packet, Part};
use crate::wire::{Extension, Ipv4, Ipv6, Tcp};

const MAX_EXTENSION_HEADERS: usize = 6;

/// Reads the header at `packet.network`.
#[inline(never)]
pub fn parse(frame: impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    first_header(frame, packet)?;
    if packet.is_ipv6() && is_extension(packet.key.protocol) {
        skip_extensions(frame, packet)
    } else {
        Ok(())
    }
}

#[inline(always)]
pub fn first_header(frame: impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    if packet.is_ipv6() { ipv6(frame, packet) } else { ipv4(frame, packet) }
}

#[inline(always)]
fn ipv4(frame: impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    let header: Ipv4 = frame.load(packet.network.into())?;
    if !(Ipv4::WITHOUT_OPTIONS..=0x4f).contains(&header.version_and_length) {
        return Err(Unparsed::Malformed);
    }
    packet.key.tuple.source = Address::from_v4_word(header.source);
    packet.key.tuple.destination = Address::from_v4_word(header.destination);
    packet.key.protocol = header.protocol;
    packet.transport = packet.network + u16::from(header.version_and_length & 0xf) * 4;
    packet.length = header.total_length.get().into();
    packet.ttl = header.ttl;
    packet.class_bytes = [header.version_and_length, header.traffic_class];

    if header.is_fragment() {
        return note_fragment(packet, header.id.into(), (header.fragment.get() & Ipv4::FRAGMENT_OFFSET) * 8);
    }
    Ok(())
}

#[inline(always)]
fn ipv6(frame: impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    let header: Ipv6 = frame.load(packet.network.into())?;
    // An IPv4-mapped address would pass for the IPv4 address in every map.
    let mapped = (header.source.family() == Family::V4) | (header.destination.family() == Family::V4);
    if header.version_and_class >> 4 != 6 || mapped {
        return Err(Unparsed::Malformed);
    }
    packet.key.tuple.source = header.source;
    packet.key.tuple.destination = header.destination;
    packet.key.protocol = header.next_header;
    packet.transport = packet.network + size_of::<Ipv6>() as u16;
    packet.length = match header.payload_length.get() {
        0 if frame.segment_size() != 0 => 0,
        payload => u32::from(payload) + size_of::<Ipv6>() as u32,
    };
    packet.ttl = header.hop_limit;
    packet.class_bytes = [header.version_and_class, header.flow_label[0]];
    Ok(())
}

#[inline(always)]
fn is_extension(next_header: u8) -> bool {
    matches!(
        next_header,
        Extension::HOP_BY_HOP | Extension::ROUTING | Extension::FRAGMENT | Extension::DESTINATION
    )
}

#[inline(never)]
fn skip_extensions(frame: impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    for _ in 0..MAX_EXTENSION_HEADERS {
        let header: Extension = frame.load(packet.transport.into())?;
        let (kind, detail) = (packet.key.protocol, header.detail.get());
        packet.key.protocol = header.next_header;
        packet.transport += if kind == Extension::FRAGMENT { 8 } else { (u16::from(header.length) + 1) * 8 };

        // With segments left, the destination that policy would see is not the last one.
        let source_routed = kind == Extension::ROUTING && detail & 0xff != 0;
        if source_routed || u32::from(packet.transport - packet.network) > MAX_IP_HEADER {
            return Err(Unparsed::Malformed);
        }
        if kind == Extension::FRAGMENT {
            if packet.part != Part::Whole {
                return Err(Unparsed::Malformed);
            }
            note_fragment(packet, header.fragment_id, detail & !7)?;
        }
        if packet.part == Part::LaterFragment || !is_extension(header.next_header) {
            return Ok(());
        }
    }
    Err(Unparsed::Malformed)
}

#[inline(always)]
fn note_fragment(packet: &mut Packet, id: u32, offset: u16) -> Result<(), Unparsed> {
    (packet.fragment_id, packet.fragment_offset, packet.fragment_protocol) =
        (id, offset, packet.key.protocol);
    packet.part = if offset == 0 { Part::FirstFragment } else { Part::LaterFragment };
    // It would overwrite the flags that the first fragment was judged by (RFC 1858).
    let overlaps_header =
        packet.key.protocol == protocol::TCP && (1..size_of::<Tcp>() as u16).contains(&offset);
    if overlaps_header { Err(Unparsed::Malformed) } else { Ok(()) }
}
