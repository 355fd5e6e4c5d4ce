//! From packets to whole messages. A packet is copied into a buffer, to which later ones may add.

use bytemuck::Zeroable;
use tidegate_common::dns::{Assembly, Buffer, Client, ODD};
use tidegate_common::table::mix;

use crate::kernel::dns::{InKernel, Reading, copy};
use crate::kernel::frame::Skb;
use crate::packet::{Packet, Part};
use crate::wire::{Tcp, Udp};

/// A stream that is this far past its last whole message has lost one. Its sequence numbers must not come round.
const FURTHEST: i32 = 1 << 24;

/// Chooses the packet's assembly, and notes which bytes go where. Returns whether there are any.
#[inline(never)]
pub fn place(packet: &Packet, port: u16, client: &mut Client, reading: &mut Reading) -> bool {
    (reading.from, reading.to) = (packet.transport.into(), packet.fragment_offset.into());
    reading.end = u32::from(packet.network) + packet.length;
    if reading.is_tcp == 0 && packet.part == Part::Whole {
        (reading.assembly, *client.assembly(0)) = (0, Assembly::zeroed());
    } else {
        let owner = if reading.is_tcp == 0 {
            reading.server ^ u64::from(packet.fragment_id)
        } else if follow_stream(packet, port, client, reading) {
            let stream = client.stream(reading.stream);
            stream.hash ^ u64::from(stream.first[direction(reading)])
        } else {
            return false;
        };
        let owner = mix(owner, ODD) ^ u64::from(reading.is_answer);
        reading.assembly = client.find_assembly::<InKernel>(owner, reading.is_tcp == 0, reading.now);
    }
    if packet.part != Part::LaterFragment {
        client.assembly(reading.assembly).port = port.into();
    }
    true
}

#[inline(always)]
fn direction(reading: &Reading) -> usize {
    reading.is_answer as usize % 2
}

/// Returns whether the segment has new bytes, in a stream whose SYN was seen.
#[inline(never)]
fn follow_stream(packet: &Packet, port: u16, client: &mut Client, reading: &mut Reading) -> bool {
    let is_syn = packet.tcp_flags & Tcp::SYN != 0;
    let Some(place) = client.find_stream::<InKernel>(mix(reading.server ^ u64::from(port), ODD), is_syn)
    else {
        return false;
    };
    reading.stream = place;
    let (stream, direction) = (client.stream(place), direction(reading));
    if is_syn && (stream.is_known[direction] == 0 || stream.first[direction] != packet.sequence) {
        (stream.first[direction], stream.next[direction]) =
            (packet.sequence, packet.sequence.wrapping_add(1));
        // It is open once the server has answered.
        (stream.is_known[direction], stream.is_open) = (1, reading.is_answer);
    }
    if packet.tcp_flags & (Tcp::FIN | Tcp::RST) != 0 {
        stream.is_open = 0;
    }
    let offset = packet.sequence.wrapping_add(is_syn.into()).wrapping_sub(stream.next[direction]) as i32;
    if packet.tcp_flags & Tcp::RST != 0 {
        return false;
    }
    if offset > FURTHEST {
        stream.is_known[direction] = 0;
    }
    reading.to = offset.max(0) as u32;
    reading.from = u32::from(packet.payload) + offset.min(0).unsigned_abs();
    stream.is_known[direction] != 0 && reading.from < reading.end
}

pub enum Step {
    /// With `is_cut`, the rest does not fit the buffer.
    Message {
        start: u32,
        length: u32,
        is_cut: bool,
    },
    Other,
    Done,
}

/// Takes the next message if it is whole, or else copies more of the packet, or makes room.
#[inline(always)]
pub fn step(skb: Skb, client: &mut Client, buffer: &mut Buffer, reading: &mut Reading) -> Step {
    let assembly = client.assembly(reading.assembly);
    let start = assembly.start + if reading.is_tcp != 0 { 2 } else { size_of::<Udp>() as u32 };
    let end = match reading.is_tcp {
        0 => buffer.short(4).max(start),
        _ => start + buffer.short(assembly.start),
    };
    let is_full = assembly.start == 0 && assembly.filled >= Buffer::CAPACITY;
    if assembly.filled >= end || is_full {
        assembly.start = end;
        return Step::Message {
            start,
            length: end.min(assembly.filled) - start,
            is_cut: end > assembly.filled,
        };
    }
    if advance(skb, client, buffer, reading) { Step::Other } else { Step::Done }
}

#[inline(never)]
fn advance(skb: Skb, client: &mut Client, buffer: &mut Buffer, reading: &mut Reading) -> bool {
    let assembly = client.assembly(reading.assembly);
    let length = reading.end.saturating_sub(reading.from).min(Buffer::CAPACITY.saturating_sub(reading.to));
    let (length, taken) = (length.min(Buffer::CHUNK), assembly.start);
    if reading.is_tcp == 0 && taken != 0 {
        assembly.seen = 0;
        return false;
    }
    if length != 0 {
        if !copy(skb, reading.from, length, buffer, reading.to) {
            return false;
        }
        let to = reading.to;
        (reading.from, reading.to) = (reading.from + length, to + length);
        assembly.add::<InKernel>(to, reading.to);
        return true;
    }
    if taken == 0 {
        if assembly.end() == 0 {
            assembly.seen = 0;
        }
        return false;
    }
    assembly.compact::<InKernel>(buffer);
    (reading.from, reading.to) =
        (reading.from + taken.saturating_sub(reading.to), reading.to.saturating_sub(taken));
    let next = &mut client.stream(reading.stream).next[direction(reading)];
    *next = next.wrapping_add(taken);
    true
}
