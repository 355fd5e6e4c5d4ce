//! Chooses the source address of a masqueraded flow, and rewrites packets.

use core::mem::offset_of;

use bytemuck::Zeroable;
use tidegate_common::{Address, DropReason, Flow, Interface, InterfaceIndex, Tuple, protocol};

use crate::checksum::Sum;
use crate::kernel::frame::Frame;
use crate::kernel::maps::{INTERFACES, Table};
use crate::packet::{Kind, Packet, Part, reverse};
use crate::wire::{Icmp, Ipv4, Ipv6, Ports, Sctp, Tcp, Udp};
use crate::{crc, route};

/// Gives the flow the address of the interface that it leaves by, or else the node's.
#[inline(always)]
pub fn masquerade(
    frame: impl Frame,
    packet: &Packet,
    exit: InterfaceIndex,
    flow: &mut Flow,
) -> Result<(), DropReason> {
    match take_address(packet, exit, flow) {
        Taken::Nothing => return Err(DropReason::NoSourceAddress),
        Taken::OneOfSeveral => route::choose_source(frame, packet, exit, &mut flow.rewritten),
        Taken::TheOnly => {}
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum Taken {
    Nothing,
    TheOnly,
    OneOfSeveral,
}

#[inline(never)]
fn take_address(packet: &Packet, exit: InterfaceIndex, flow: &mut Flow) -> Taken {
    let mut flags = 0;
    let mut take_from = |interface| {
        let source = &mut flow.rewritten.source;
        INTERFACES.read_settled(&interface, |found| {
            (*source, flags) = (if packet.is_ipv6() { found.ipv6 } else { found.ipv4 }, found.flags)
        }) && !source.is(&Address::NONE)
    };
    match take_from(exit) || take_from(InterfaceIndex::NONE) {
        false => Taken::Nothing,
        true if flags & Interface::SUBNETS == 0 => Taken::TheOnly,
        true => Taken::OneOfSeveral,
    }
}

/// With `is_hop`, the packet also loses one from its TTL.
#[inline(always)]
pub fn rewrite(frame: impl Frame, packet: &Packet, new: &Tuple, is_hop: bool) -> Result<(), DropReason> {
    if packet.kind == Kind::Error {
        rewrite_error(frame, packet, new, is_hop)
    } else {
        rewrite_headers(frame, packet, new, is_hop)
    }
}

#[inline(never)]
fn rewrite_headers(frame: impl Frame, packet: &Packet, new: &Tuple, is_hop: bool) -> Result<(), DropReason> {
    translate(frame, packet, new, is_hop)?;
    if packet.key.protocol == protocol::SCTP && packet.part != Part::LaterFragment {
        adjust_crc(frame, packet, new)?;
    }
    Ok(())
}

/// All of [`rewrite`] for TCP and UDP.
#[inline(always)]
pub fn translate(frame: impl Frame, packet: &Packet, new: &Tuple, is_hop: bool) -> Result<(), DropReason> {
    let old = &packet.key.tuple;
    let addresses = address_change(packet, old, new);
    write_outer_header(frame, packet, new, addresses, is_hop)?;
    if packet.part == Part::LaterFragment {
        return Ok(());
    }
    let start = u32::from(packet.transport);
    let ports = write_ports(frame, start, old, new)?;
    match packet.key.protocol {
        protocol::TCP => {
            frame.adjust_checksum(start + offset_of!(Tcp, checksum) as u32, addresses, ports, false)
        }
        protocol::UDP => {
            frame.adjust_checksum(start + offset_of!(Udp, checksum) as u32, addresses, ports, true)
        }
        _ => Ok(()),
    }
}

#[inline(always)]
fn write_outer_header(
    frame: impl Frame,
    packet: &Packet,
    new: &Tuple,
    mut change: Sum,
    is_hop: bool,
) -> Result<(), DropReason> {
    let header = u32::from(packet.network);
    if is_hop {
        let (field, one) = match packet.is_ipv6() {
            true => (offset_of!(Ipv6, hop_limit), [0, 1]),
            false => (offset_of!(Ipv4, ttl), [1, 0]),
        };
        frame.store(header + field as u32, &(packet.ttl - 1))?;
        change = change + Sum::word((!u16::from_ne_bytes(one)).into());
    }
    write_addresses(frame, packet.is_ipv6(), header, new, change)?;
    if packet.is_ipv6() {
        frame.adjust_device_checksum(change);
    }
    Ok(())
}

/// SCTP's checksum covers the ports, but not the addresses.
#[inline(never)]
fn adjust_crc(frame: impl Frame, packet: &Packet, new: &Tuple) -> Result<(), DropReason> {
    let word = |tuple| u32::from_le(bytemuck::cast(Ports::of(tuple)));
    let (change, offset) = (
        word(&packet.key.tuple) ^ word(new),
        u32::from(packet.transport) + offset_of!(Sctp, checksum) as u32,
    );
    let old = u32::from_le(frame.load(offset)?);
    // A sender that leaves the checksum to a device writes zero.
    if change == 0 || old == 0 {
        return Ok(());
    }
    if packet.part != Part::Whole {
        // The change depends on the whole length, which a fragment does not tell.
        return Err(DropReason::RewriteFailed);
    }
    let length = packet.length - u32::from(packet.transport - packet.network);
    frame.store(offset, &(old ^ crc::change(change, length)).to_le())
}

/// Translates an ICMP error and the packet that it quotes, which went the other way.
#[inline(never)]
fn rewrite_error(
    frame: impl Frame,
    packet: &Packet,
    rewritten: &Tuple,
    is_hop: bool,
) -> Result<(), DropReason> {
    let (mut old, mut new) = (Tuple::zeroed(), Tuple::zeroed());
    reverse(&packet.key.tuple, &mut old);
    reverse(rewritten, &mut new);
    let icmp = u32::from(packet.transport);
    let quoted = error_change(packet, &old, &new);
    write_addresses(frame, packet.is_ipv6(), icmp + size_of::<Icmp>() as u32, &new, quoted)?;
    let ports = write_ports(frame, packet.payload.into(), &old, &new)?;

    // As in netfilter, the reporter's address is kept unless the flow hides the side that it is on.
    let hides_reporter = !old.destination.is(&new.destination);
    (old.source, old.destination) = (packet.reporter, packet.key.tuple.destination);
    new.source = *if hides_reporter { &rewritten.source } else { &packet.reporter };
    new.destination = rewritten.destination;
    let outer = error_change(packet, &old, &new);
    write_outer_header(frame, packet, &new, outer, is_hop)?;

    let checksum = icmp + offset_of!(Icmp, checksum) as u32;
    if packet.is_ipv6() {
        frame.adjust_checksum(checksum, outer, quoted + ports, false)
    } else {
        // ICMPv4 has no pseudo-header, and the quoted header's own checksum offsets its addresses.
        frame.adjust_checksum(checksum, Sum::ZERO, ports, false)
    }
}

#[inline(never)]
fn error_change(packet: &Packet, old: &Tuple, new: &Tuple) -> Sum {
    address_change(packet, old, new)
}

#[inline(always)]
fn address_change(packet: &Packet, old: &Tuple, new: &Tuple) -> Sum {
    let change = |word: usize| {
        Sum::change(old.source.words()[word], new.source.words()[word])
            + Sum::change(old.destination.words()[word], new.destination.words()[word])
    };
    if packet.is_ipv6() { change(0) + change(1) + change(2) + change(3) } else { change(3) }
}

#[inline(always)]
fn write_addresses<F: Frame>(
    frame: F,
    is_ipv6: bool,
    header: u32,
    new: &Tuple,
    change: Sum,
) -> Result<(), DropReason> {
    if is_ipv6 {
        let both: &[u32; 8] = bytemuck::from_bytes(&bytemuck::bytes_of(new)[..32]);
        return frame.store(header + offset_of!(Ipv6, source) as u32, both);
    }
    let checksum = header + offset_of!(Ipv4, checksum) as u32;
    let (sum, both) =
        (change.applied_to(frame.load(checksum)?), [new.source.words()[3], new.destination.words()[3]]);
    if F::IS_XDP {
        frame.store(checksum, &sum)?;
        return frame.store(header + offset_of!(Ipv4, source) as u32, &both);
    }
    // Each store is a call.
    let [a, b, c, d] = bytemuck::cast(both);
    frame.store(checksum, &[sum, a, b, c, d])
}

#[inline(always)]
fn write_ports<F: Frame>(frame: F, header: u32, old: &Tuple, new: &Tuple) -> Result<Sum, DropReason> {
    let (old, new) = (Ports::of(old), Ports::of(new));
    if !F::IS_XDP && bytemuck::cast::<_, u32>(old) == bytemuck::cast(new) {
        return Ok(Sum::ZERO);
    }
    frame.store(header, &new)?;
    Ok(Sum::change(bytemuck::cast(old), bytemuck::cast(new)))
}
