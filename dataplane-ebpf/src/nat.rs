//! Chooses SNAT addresses, and rewrites packets for SNAT and DNAT.

use core::mem::offset_of;

use aya_ebpf::bindings::__sk_buff;
use bytemuck::Zeroable;
use tidegate_common::{Address, DropReason, Flow, Interface, InterfaceIndex, Tuple, protocol};

use crate::checksum::Sum;
use crate::kernel::frame::{Frame, Skb};
use crate::kernel::maps::{INTERFACES, Table};
use crate::kernel::{argument, global};
use crate::packet::{Kind, Packet, Part};
use crate::wire::{Icmp, Ipv4, Ipv6, Ports, Sctp, Tcp, Udp};
use crate::{crc, route};

/// Gives the flow the address of the interface that it leaves by, or else the node's.
#[inline(always)]
pub fn snat(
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
pub fn rewrite<F: Frame>(frame: F, packet: &Packet, new: &Tuple, is_hop: bool) -> Result<(), DropReason> {
    if F::IS_XDP {
        return rewrite_any(frame, packet, new, is_hop);
    }
    match rewrite_in_tc(frame.context().cast(), packet, new, is_hop.into()) {
        0 => Ok(()),
        1 => Err(DropReason::Malformed),
        _ => Err(DropReason::RewriteFailed),
    }
}

global! {
    pub fn rewrite_in_tc(context: *mut __sk_buff, packet: *const Packet, new: *const Tuple, is_hop: u32) -> u32 {
        let (Some(packet), Some(new)) = (argument(packet), argument(new)) else { return 2 };
        rewrite_any(Skb::at(context), packet, new, is_hop != 0).map_or_else(|why| 1 + u32::from(why != DropReason::Malformed), |()| 0)
    }
}

#[inline(always)]
fn rewrite_any(frame: impl Frame, packet: &Packet, new: &Tuple, is_hop: bool) -> Result<(), DropReason> {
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
pub fn translate<F: Frame>(frame: F, packet: &Packet, new: &Tuple, is_hop: bool) -> Result<(), DropReason> {
    let (old, start) = (&packet.key.tuple, u32::from(packet.transport));
    let (addresses, ports) = (address_change(packet, old, new), port_change(old, new));
    let is_plain_ipv4 =
        packet.transport == packet.network + size_of::<Ipv4>() as u16 && packet.part == Part::Whole;
    if !F::IS_XDP && !is_hop && is_plain_ipv4 {
        write_in_one_call(frame, packet.network.into(), new, addresses)?;
    } else {
        write_outer_header(frame, packet, new, addresses, is_hop)?;
        if packet.part == Part::LaterFragment {
            return Ok(());
        }
        frame.store(start, &Ports::of(new))?;
    }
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
    packet.key.tuple.reverse_into(&mut old);
    rewritten.reverse_into(&mut new);
    let icmp = u32::from(packet.transport);
    let quoted = error_change(packet, &old, &new);
    write_addresses(frame, packet.is_ipv6(), icmp + size_of::<Icmp>() as u32, &new, quoted)?;
    frame.store(packet.payload.into(), &Ports::of(&new))?;
    let ports = port_change(&old, &new);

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
fn write_addresses(
    frame: impl Frame,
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
    frame.store(checksum, &change.applied_to(frame.load(checksum)?))?;
    frame
        .store(header + offset_of!(Ipv4, source) as u32, &[new.source.words()[3], new.destination.words()[3]])
}

/// An IPv4 header's checksum and addresses, and the ports right after them. In tc each store is a call.
#[inline(always)]
fn write_in_one_call(frame: impl Frame, header: u32, new: &Tuple, change: Sum) -> Result<(), DropReason> {
    let checksum = header + offset_of!(Ipv4, checksum) as u32;
    let ends = [new.source.words()[3], new.destination.words()[3], bytemuck::cast(Ports::of(new))];
    let [a, b, c, d, e, f] = bytemuck::cast(ends);
    frame.store(checksum, &[change.applied_to(frame.load(checksum)?), a, b, c, d, e, f])
}

#[inline(always)]
fn port_change(old: &Tuple, new: &Tuple) -> Sum {
    Sum::change(bytemuck::cast(Ports::of(old)), bytemuck::cast(Ports::of(new)))
}
