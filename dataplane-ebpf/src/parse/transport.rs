//! Ports, TCP flags, and what an ICMP message is about.

use core::ops::ControlFlow;

use tidegate_common::{InterfaceIndex, protocol, side};

use super::{Unparsed, holds, ip};
use crate::kernel::frame::Frame;
use crate::kernel::maps::quoted_packet;
use crate::kernel::repeat;
use crate::packet::{Kind, Packet, Part};
use crate::wire::{Icmp, Ports, Sctp, Tcp, Udp, icmp4, icmp6};

/// An echo has its id as the client's port and this as the server's, so that the reply is its reverse.
const ECHO_PORT: u16 = 0;

#[inline(never)]
pub fn parse(frame: impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    match tcp_or_udp(frame, packet) {
        Some(Ok(())) if may_have_timestamp(packet) => note_timestamp(frame, packet),
        Some(outcome) => return outcome,
        None if packet.key.protocol == protocol::SCTP => {
            let header: Sctp = frame.load(packet.transport.into())?;
            if header.chunk_type == Sctp::INIT {
                packet.kind = Kind::Opening;
            }
            return note_header(packet, header.ports, size_of::<Sctp>() as u32);
        }
        None if packet.key.protocol == packet.icmp_protocol() => return icmp(frame, packet),
        None => {}
    }
    Ok(())
}

/// `None` for another protocol.
#[inline(always)]
pub fn tcp_or_udp(frame: impl Frame, packet: &mut Packet) -> Option<Result<(), Unparsed>> {
    match packet.key.protocol {
        protocol::TCP => Some(tcp(frame, packet)),
        protocol::UDP => Some(udp(frame, packet)),
        _ => None,
    }
}

#[inline(always)]
fn tcp(frame: impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    let header: Tcp = frame.load(packet.transport.into())?;
    if header.header_length() < size_of::<Tcp>() as u32 {
        return Err(Unparsed::Malformed);
    }
    (packet.sequence, packet.acknowledgement) =
        (u32::from_be(header.sequence), u32::from_be(header.acknowledgement));
    packet.tcp_flags = header.flags;
    if header.flags & (Tcp::SYN | Tcp::ACK | Tcp::RST) == Tcp::SYN {
        packet.kind = Kind::Opening;
    }
    note_header(packet, header.ports, header.header_length())
}

#[inline(always)]
fn udp(frame: impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    note_header(packet, frame.load(packet.transport.into())?, size_of::<Udp>() as u32)
}

#[inline(always)]
fn note_header(packet: &mut Packet, ports: Ports, length: u32) -> Result<(), Unparsed> {
    let end = u32::from(packet.transport) + length;
    packet.set_ports(ports.source.get(), ports.destination.get());
    packet.payload = end as u16;
    if holds(packet, end) { Ok(()) } else { Err(Unparsed::Malformed) }
}

/// Whether it is a SYN or a FIN with options.
#[inline(always)]
pub fn may_have_timestamp(packet: &Packet) -> bool {
    (packet.kind == Kind::Opening || packet.tcp_flags & Tcp::FIN != 0)
        && packet.payload - packet.transport > size_of::<Tcp>() as u16
}

/// Walks the options with `timestamp` as its offset: in a variable, the verifier would follow each value.
#[inline(never)]
fn note_timestamp(frame: impl Frame, packet: &mut Packet) {
    const MOST_OPTIONS: u32 = 12;
    const NO_OPERATION: u8 = 1;
    const TIMESTAMPS: [u8; 2] = [8, 10];
    let mut found = 0;
    packet.timestamp = u32::from(packet.transport) + size_of::<Tcp>() as u32;
    repeat(MOST_OPTIONS, |_| {
        let has_room = packet.timestamp + u32::from(TIMESTAMPS[1]) <= packet.payload.into();
        match has_room.then(|| frame.load::<[u8; 6]>(packet.timestamp)) {
            Some(Ok([NO_OPERATION, ..])) => packet.timestamp += 1,
            Some(Ok([kind, length, value @ ..])) if [kind, length] == TIMESTAMPS => {
                found = u32::from_be_bytes(value);
                return ControlFlow::Break(());
            }
            Some(Ok([(2..), length @ (2..), ..])) => packet.timestamp += u32::from(length),
            _ => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    });
    packet.timestamp = found;
}

#[inline(never)]
fn icmp(frame: impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    let header: Icmp = frame.load(packet.transport.into())?;
    if !holds(packet, u32::from(packet.transport) + size_of::<Icmp>() as u32) {
        return Err(Unparsed::Malformed);
    }
    if is_link_control(packet, header.kind) {
        return Err(Unparsed::LinkControl);
    }
    if !note_echo(packet, &header) {
        packet.kind = Kind::Loose;
        if is_error(packet, header.kind) && packet.part == Part::Whole {
            // An error whose quote cannot be read stays loose.
            let _ = follow_quote(frame, packet);
        }
    }
    Ok(())
}

/// No router forwards these: they need a full hop limit, or a link-scope multicast destination.
#[inline(always)]
fn is_link_control(packet: &Packet, kind: u8) -> bool {
    let to_link_group = packet.key.tuple.destination.octets[..2] == [0xff, 0x02];
    packet.is_ipv6()
        && packet.part == Part::Whole
        && match kind {
            icmp6::ROUTER_SOLICITATION..=icmp6::NEIGHBOUR_ADVERTISEMENT => packet.ttl == u8::MAX,
            icmp6::LISTENER_QUERY..=icmp6::LISTENER_DONE | icmp6::LISTENER_REPORT_V2 => to_link_group,
            _ => false,
        }
}

#[inline(always)]
fn is_error(packet: &Packet, kind: u8) -> bool {
    if packet.is_ipv6() {
        (icmp6::UNREACHABLE..=icmp6::PARAMETER_PROBLEM).contains(&kind)
    } else {
        matches!(kind, icmp4::UNREACHABLE | icmp4::TIME_EXCEEDED | icmp4::PARAMETER_PROBLEM)
    }
}

#[inline(always)]
fn note_echo(packet: &mut Packet, header: &Icmp) -> bool {
    match (packet.is_ipv6(), header.kind) {
        (false, icmp4::ECHO_REQUEST) | (true, icmp6::ECHO_REQUEST) => {
            packet.set_ports(header.echo_id.get(), ECHO_PORT);
            packet.kind = Kind::Opening;
        }
        (false, icmp4::ECHO_REPLY) | (true, icmp6::ECHO_REPLY) => {
            packet.set_ports(ECHO_PORT, header.echo_id.get())
        }
        _ => return false,
    }
    true
}

/// Gives an error the key of the flow that it is about.
#[inline(always)]
fn follow_quote(frame: impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    let quoted = quoted_packet(packet.is_dry_run).ok_or(Unparsed::Malformed)?;
    quoted.network = packet.transport + size_of::<Icmp>() as u16;
    quoted.family = packet.family;
    ip::parse(frame, quoted)?;

    // Every error quotes eight bytes of the transport header.
    let start: Icmp = frame.load(quoted.transport.into())?;
    if quoted.has_ports() {
        let [ports, _]: [Ports; 2] = bytemuck::cast(start);
        quoted.set_ports(ports.source.get(), ports.destination.get());
    } else if quoted.key.protocol == quoted.icmp_protocol() && !note_echo(quoted, &start) {
        return Ok(());
    }

    // Otherwise a quote of any allowed flow would carry a packet to any address, or from any.
    let (outer, inner) = (&packet.key.tuple, &quoted.key.tuple);
    let from_pod = packet.key.side == side::IN && packet.pod != InterfaceIndex::NONE;
    let genuine = outer.destination.is(&inner.source) && (!from_pod || outer.source.is(&inner.destination));
    if genuine && quoted.part != Part::LaterFragment && holds(packet, u32::from(quoted.transport) + 8) {
        packet.reporter = outer.source;
        inner.reverse_into(&mut packet.key.tuple);
        packet.key.protocol = quoted.key.protocol;
        packet.payload = quoted.transport;
        packet.kind = Kind::Error;
    }
    Ok(())
}
