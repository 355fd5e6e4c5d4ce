//! Reads a pod's questions to its resolvers, and their answers, as the packets pass. It changes and holds none.

mod learn;
mod pieces;

use core::ops::ControlFlow;

use aya_ebpf::bindings::__sk_buff;
use tidegate_common::dns::{Answer, Buffer, Client, ODD, Place};
use tidegate_common::table::{hash_ends, mix};
use tidegate_common::{Flow, protocol, side};

use self::pieces::Step;
use crate::kernel::dns::{DNS_SERVERS, InKernel, Reading, buffer, reading, with_client};
use crate::kernel::frame::Skb;
use crate::kernel::maps::{Table, count_slot};
use crate::kernel::{argument, global, repeat};
use crate::packet::{Kind, Packet, Part};
use crate::wire::Tcp;

/// Enough for 64 KiB of segments with hundreds of messages.
const MOST_STEPS: u32 = 1024;

global! {
    /// For a packet of a [`Flow::DNS`] flow that has passed policy.
    pub fn read_dns(skb: *mut __sk_buff, packet: *const Packet, flow: *const Flow) -> i32 {
        if let (Some(packet), Some(flow), Some(reading)) = (argument(packet), argument(flow), reading()) {
            read(Skb::at(skb), packet, flow, reading);
        }
        0
    }
}

#[inline(always)]
fn read(skb: Skb, packet: &Packet, flow: &Flow, reading: &mut Reading) {
    let is_tcp = packet.key.protocol == protocol::TCP;
    let is_udp = protocol::UDP
        == if packet.part == Part::Whole { packet.key.protocol } else { packet.fragment_protocol };
    let is_readable = if is_tcp {
        packet.part == Part::Whole && packet.sequence_span() != 0 || packet.tcp_flags & Tcp::RST != 0
    } else {
        is_udp
    };
    if !is_readable || packet.kind == Kind::Error {
        return;
    }
    (reading.pod, reading.now) = (packet.pod, packet.now);
    (reading.is_answer, reading.is_tcp) = ((packet.key.side == side::OUT).into(), is_tcp.into());
    // The server as the pod knows it, and the backend behind that.
    let (port, backend) = if packet.key.side == side::OUT {
        reading.address = flow.rewritten.source;
        (flow.rewritten.destination_port, &packet.key.tuple.source)
    } else {
        reading.address = packet.key.tuple.destination;
        (packet.key.tuple.source_port, &flow.rewritten.destination)
    };
    let Some(server) = DNS_SERVERS.entry(&reading.address) else {
        if packet.key.side == side::OUT
            && packet.kind != Kind::Loose
            && packet.tcp_flags & (Tcp::SYN | Tcp::FIN | Tcp::RST) == 0
        {
            count_slot(Answer::OtherServer as u8);
        }
        return;
    };
    reading.grace = server.read(|server| server.grace);
    reading.server = hash_ends(&reading.address, backend, ODD).wrapping_add(reading.is_tcp.into());

    let outcome = with_client(packet.pod, |client| {
        if !pieces::place(packet, port.number, client, reading) {
            return Some(());
        }
        let buffer = buffer(Place::new(reading.pod, reading.assembly))?;
        repeat(MOST_STEPS, |_| match pieces::step(skb, client, buffer, reading) {
            Step::Message { start, length, is_cut } => {
                read_message(client, buffer, reading, (start, length), is_cut);
                ControlFlow::Continue(())
            }
            Step::Other => ControlFlow::Continue(()),
            Step::Done => ControlFlow::Break(()),
        });
        Some(())
    });
    if outcome.is_none() {
        count_slot(Answer::Lost as u8);
    }
}

#[inline(always)]
fn read_message(
    client: &mut Client,
    buffer: &Buffer,
    reading: &mut Reading,
    (start, length): (u32, u32),
    is_cut: bool,
) {
    let is_well_formed = reading.reader.read_question::<InKernel>(buffer, start, length)
        && u32::from(reading.reader.is_response()) == reading.is_answer;
    if is_well_formed && !reading.reader.asks_for_addresses() {
        return;
    }
    let ends = mix(reading.server ^ u64::from(client.assembly(reading.assembly).port), ODD);
    let hash = (mix(reading.reader.digest() ^ ends, ODD) >> 32) as u32;
    if reading.is_answer == 0 {
        if is_well_formed {
            client.ask::<InKernel>(hash, reading.now);
        }
        return;
    }
    let answer = if !is_well_formed {
        Answer::Malformed
    } else if !client.has_asked::<InKernel>(hash, reading.now) {
        Answer::Unasked
    } else if !reading.reader.read_records::<InKernel>(buffer, is_cut) {
        Answer::Malformed
    } else {
        client.note_answer();
        learn::learn(client, buffer, reading)
    };
    count_slot(answer as u8);
}
