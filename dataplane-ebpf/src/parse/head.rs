//! Plain TCP and UDP packets, for code that is compiled once for each family and protocol.

use core::mem::offset_of;

use tidegate_common::{Family, protocol};

use crate::kernel::frame::{Frame, Head};
use crate::packet::{Packet, Part};
use crate::wire::{Be16, Ipv4, Ipv6, Tcp, Udp, ethernet};

/// The bytes of the shortest packet of each kind, which stand for that kind.
pub const UDP4: u32 = ethernet::LENGTH + (size_of::<Ipv4>() + size_of::<Udp>()) as u32;
pub const TCP4: u32 = ethernet::LENGTH + (size_of::<Ipv4>() + size_of::<Tcp>()) as u32;
pub const UDP6: u32 = ethernet::LENGTH + (size_of::<Ipv6>() + size_of::<Udp>()) as u32;
pub const TCP6: u32 = ethernet::LENGTH + (size_of::<Ipv6>() + size_of::<Tcp>()) as u32;

/// The family, and what follows the IP header.
#[inline(always)]
pub fn kind_of(head: Head<impl Frame, UDP4>, ether_type: Be16) -> Option<(Family, u8)> {
    let protocol_at = |offset| head.load(ethernet::LENGTH + offset as u32).ok();
    if ether_type == Be16::new(ethernet::IPV4) {
        Some((Family::V4, protocol_at(offset_of!(Ipv4, protocol))?))
    } else if ether_type == Be16::new(ethernet::IPV6) {
        Some((Family::V6, protocol_at(offset_of!(Ipv6, next_header))?))
    } else {
        None
    }
}

#[inline(always)]
pub fn parse_as<F: Frame, const HEAD: u32>(frame: F, packet: &mut Packet) -> Option<Head<F, HEAD>> {
    packet.family = if matches!(HEAD, UDP4 | TCP4) { Family::V4 } else { Family::V6 };
    let protocol = if matches!(HEAD, TCP4 | TCP6) { protocol::TCP } else { protocol::UDP };
    let head = Head::of(frame)?;
    super::plain(head, protocol, packet).map(|()| head)
}

/// Writes again what [`parse_as`] found, which the compiler forgets at a call. Offsets must stay constants.
#[inline(always)]
pub fn restate<const HEAD: u32>(packet: &mut Packet) {
    let (is_ipv4, is_tcp) = (matches!(HEAD, UDP4 | TCP4), matches!(HEAD, TCP4 | TCP6));
    (packet.family, packet.part) = (if is_ipv4 { Family::V4 } else { Family::V6 }, Part::Whole);
    packet.key.protocol = if is_tcp { protocol::TCP } else { protocol::UDP };
    packet.network = ethernet::LENGTH as u16;
    packet.transport = (HEAD as usize - if is_tcp { size_of::<Tcp>() } else { size_of::<Udp>() }) as u16;
}
