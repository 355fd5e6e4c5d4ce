//! What one packet adds to its flow's progress.

use tidegate_common::Flow;

use crate::packet::{Kind, Packet};

/// All that progress depends on, so that the flow cache can keep its packet in registers.
pub struct Step {
    pub sequence: u32,
    pub acknowledgement: u32,
    /// The sequence numbers that the segment takes.
    pub span: u32,
    pub timestamp: u32,
    pub now: u32,
    /// The flow's flags.
    pub flags: u16,
    pub protocol: u8,
    pub tcp_flags: u8,
    pub is_opening: bool,
    /// The progress of the sender, and of the receiver.
    pub sent: u8,
    pub received: u8,
    /// Linux 6.1 wants every byte of an argument written.
    _pad: u8,
}

impl Step {
    #[inline(always)]
    pub fn of(packet: &Packet, flow: &Flow) -> Self {
        let &Packet { sequence, acknowledgement, timestamp, now, tcp_flags, .. } = packet;
        Self {
            sequence,
            acknowledgement,
            span: packet.sequence_span(),
            timestamp,
            now,
            flags: flow.flags,
            protocol: packet.key.protocol,
            tcp_flags,
            is_opening: packet.kind == Kind::Opening && packet.has_ports(),
            sent: 0,
            received: 0,
            _pad: 0,
        }
    }

    #[inline(always)]
    pub fn has(&self, flags: u16) -> bool {
        self.flags & flags != 0
    }

    /// Turns the client's and the server's progress into the sender's and the receiver's, and back.
    #[inline(always)]
    pub fn turn(&self, [first, second]: [u8; 2]) -> [u8; 2] {
        if self.has(Flow::REPLY) { [second, first] } else { [first, second] }
    }
}
