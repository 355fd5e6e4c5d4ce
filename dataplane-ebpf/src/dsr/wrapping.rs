//! The headers around a wrapped packet: IP from the balancing node to the backend, and GRE with a key.

use core::mem::offset_of;

use bytemuck::Zeroable;
use tidegate_common::dsr::{Event, tag};
use tidegate_common::{DropReason, Tuple, protocol};

use crate::checksum::Sum;
use crate::kernel::frame::{Frame, Skb, Xdp};
use crate::kernel::maps::count_slot;
use crate::packet::{Packet, Part};
use crate::wire::{Be16, Gre, Ipv4, Ipv6, ethernet};

const TTL: u8 = 64;

#[inline(always)]
pub fn overhead(packet: &Packet) -> u32 {
    (size_of::<Gre>() + if packet.is_ipv6() { size_of::<Ipv6>() } else { size_of::<Ipv4>() }) as u32
}

/// Also of a fragment, or behind options: a node that forwards it may put it together, and masquerade it.
#[inline(never)]
pub fn header(skb: Skb, packet: &Packet, header: &mut Gre) -> bool {
    packet.part != Part::LaterFragment
        && skb.load(packet.transport.into()).map(|found| *header = found).is_ok()
        && header.flags == Be16::new(Gre::HAS_KEY)
        && matches!(header.tag.get(), tag::PROBE..=tag::PACKET)
}

#[inline(always)]
pub fn is_wrapped(skb: Skb, packet: &Packet) -> bool {
    packet.key.protocol == protocol::GRE && header(skb, packet, &mut Gre::zeroed())
}

#[inline(always)]
pub fn wrap_frame(frame: Xdp, packet: &Packet, outer: &Tuple) -> Result<(), DropReason> {
    let link: [u16; ethernet::LENGTH as usize / 2] = frame.load(0)?;
    frame.prepend(overhead(packet))?;
    frame.store(0, &link)?;
    write(frame, packet, ethernet::LENGTH, outer, tag::PACKET)
}

#[inline(never)]
pub fn wrap_skb(skb: Skb, packet: &Packet, outer: &Tuple, tag: u16) -> Result<(), DropReason> {
    skb.insert_before_ip_header(overhead(packet))?;
    write(skb, packet, packet.network.into(), outer, tag)
}

/// Leaves only the headers, as a packet that can be parsed.
#[inline(never)]
pub fn cut_to_headers(skb: Skb, packet: &mut Packet) -> Result<(), DropReason> {
    skb.truncate(packet.payload.into())?;
    packet.length = (packet.payload - packet.network).into();
    let (field, length) = match packet.is_ipv6() {
        true => (offset_of!(Ipv6, payload_length), packet.length - size_of::<Ipv6>() as u32),
        false => (offset_of!(Ipv4, total_length), packet.length),
    };
    skb.store(u32::from(packet.network) + field as u32, &Be16::new(length as u16))
}

#[inline(always)]
fn write(frame: impl Frame, packet: &Packet, at: u32, outer: &Tuple, tag: u16) -> Result<(), DropReason> {
    let (length, [first, second]) = (packet.length + size_of::<Gre>() as u32, packet.class_bytes);
    let gre = |ether_type| Gre {
        flags: Be16::new(Gre::HAS_KEY),
        ether_type: Be16::new(ether_type),
        tag: Be16::new(tag),
        port: outer.destination_port.into(),
    };
    count_slot(Event::Wrapped as u8);
    // The traffic class is the packet's, without ECN: nothing would carry a mark over to the packet inside.
    if packet.is_ipv6() {
        let header = Ipv6 {
            version_and_class: first,
            flow_label: [second & 0xc0, 0, 0],
            payload_length: Be16::new(length as u16),
            next_header: protocol::GRE,
            hop_limit: TTL,
            source: outer.source,
            destination: outer.destination,
        };
        frame.store(at, &header)?;
        return frame.store(at + size_of::<Ipv6>() as u32, &gre(ethernet::IPV6));
    }
    let mut header = Ipv4 {
        version_and_length: Ipv4::WITHOUT_OPTIONS,
        traffic_class: second & 0xfc,
        total_length: Be16::new((length + size_of::<Ipv4>() as u32) as u16),
        fragment: Be16::new(Ipv4::DONT_FRAGMENT),
        ttl: TTL,
        protocol: protocol::GRE,
        source: outer.source.words()[3],
        destination: outer.destination.words()[3],
        ..Ipv4::zeroed()
    };
    header.checksum = Sum::words::<5>(bytemuck::cast(header)).checksum();
    frame.store(at, &header)?;
    frame.store(at + size_of::<Ipv4>() as u32, &gre(ethernet::IPV4))
}
