//! What the parser found in a packet.

use tidegate_common::table::Life;
use tidegate_common::{
    Address, DropReason, Family, Flow, FlowKey, InterfaceIndex, Port, Tuple, protocol, side,
};

use crate::wire::{Tcp, ethernet};

pub struct Packet {
    /// For an ICMP error, the key of the flow which it is about, in the direction in which the error travels.
    pub key: FlowKey,
    /// The source of an ICMP error.
    pub reporter: Address,
    /// The pod's veth, or none at an uplink.
    pub pod: InterfaceIndex,
    /// The device that routing rules would see it come in by: for a bridge's port, the bridge.
    pub device: InterfaceIndex,
    /// The flags of the uplink that it is on.
    pub device_flags: u16,
    /// The first two bytes of its IP header, which hold its traffic class.
    pub class_bytes: [u8; 2],
    pub now: u32,
    pub fragment_id: u32,
    /// The length of the whole IP packet.
    pub length: u32,
    /// Of a TCP segment. The timestamp is read only of a SYN or a FIN, and is 0 if there is none.
    pub sequence: u32,
    pub acknowledgement: u32,
    pub timestamp: u32,
    /// Its flow's life at the time of the lookup.
    pub life: Life,
    /// The peer and port that policy must see, in an [older](tidegate_common::Flow::OLDER) flow.
    pub older_peer: Address,
    pub older_port: Port,
    /// Where the headers start, and where the payload does.
    pub network: u16,
    pub transport: u16,
    pub payload: u16,
    /// The MTU of the next link, once the packet has turned out too big for it.
    pub mtu: u16,
    /// Of a fragment. Its key loses the protocol if the first was not seen.
    pub fragment_offset: u16,
    pub fragment_protocol: u8,
    pub kind: Kind,
    pub part: Part,
    /// Not a `bool`: the compiler would use that as an index, and the verifier does not know its range.
    pub family: Family,
    pub ttl: u8,
    pub tcp_flags: u8,
    /// Why it is dropped. As an argument, each reason would be a separate walk for the verifier.
    pub drop_reason: DropReason,
    pub is_dropped: bool,
    pub judged: Judged,
    /// Its connection cannot go on, and its sender must be told.
    pub must_reset: bool,
    /// The packet is the agent's test run, and must change no state.
    pub is_dry_run: bool,
    /// It is on `lo`, and came from an uplink.
    pub is_handed_over: bool,
    /// Its key has a flow that no longer counts. In a register, this would double the verifier's work.
    pub has_leftover: bool,
    /// It answers a SYN from that flow's server.
    pub has_turned_round: bool,
    /// Once policy has decided: a `domainNames` rule selects the pod.
    pub learns_names: bool,
}

/// Whether the flow in the workspace holds a verdict of policy on this packet.
#[derive(Clone, Copy, PartialEq)]
pub enum Judged {
    No,
    /// The same as on its connection's last packet.
    AsBefore,
    Anew,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Belongs to a flow, or starts one in a protocol that has no handshake.
    Ordinary,
    /// A TCP SYN, an SCTP INIT or an echo request.
    Opening,
    /// An ICMP error that quotes a packet. `transport` is the ICMP header, `payload` the quoted ports.
    Error,
    /// Subject to policy, but part of no flow.
    Loose,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Whole,
    FirstFragment,
    /// It has no transport header.
    LaterFragment,
}

impl Packet {
    pub const BLANK: Self = Self {
        key: bytemuck::zeroed(),
        reporter: Address::NONE,
        pod: InterfaceIndex::NONE,
        device: InterfaceIndex::NONE,
        device_flags: 0,
        class_bytes: [0; 2],
        now: 0,
        fragment_id: 0,
        length: 0,
        sequence: 0,
        acknowledgement: 0,
        timestamp: 0,
        life: bytemuck::zeroed(),
        older_peer: Address::NONE,
        older_port: Port { number: 0 },
        network: ethernet::LENGTH as u16,
        transport: 0,
        payload: 0,
        mtu: 0,
        fragment_offset: 0,
        fragment_protocol: 0,
        kind: Kind::Ordinary,
        part: Part::Whole,
        family: Family::V4,
        ttl: 0,
        tcp_flags: 0,
        drop_reason: DropReason::Malformed,
        is_dropped: false,
        judged: Judged::No,
        must_reset: false,
        is_dry_run: false,
        is_handed_over: false,
        has_leftover: false,
        has_turned_round: false,
        learns_names: false,
    };

    #[inline(always)]
    pub fn is_ipv6(&self) -> bool {
        self.family == Family::V6
    }

    #[inline(always)]
    pub fn has_ethernet(&self) -> bool {
        self.network != 0
    }

    #[inline(always)]
    pub fn has_ports(&self) -> bool {
        matches!(self.key.protocol, protocol::TCP | protocol::UDP | protocol::SCTP)
    }

    #[inline(always)]
    pub fn is_tcp_or_udp(&self) -> bool {
        matches!(self.key.protocol, protocol::TCP | protocol::UDP)
    }

    #[inline(always)]
    pub fn icmp_protocol(&self) -> u8 {
        if self.is_ipv6() { protocol::ICMPV6 } else { protocol::ICMP }
    }

    /// Whether this can be the first packet of a connection. One from the middle of a connection that we
    /// do not know may belong to netfilter, so it is never sent to a backend.
    #[inline(always)]
    pub fn can_start_connection(&self) -> bool {
        match self.key.protocol {
            protocol::UDP => self.kind == Kind::Ordinary && self.part != Part::LaterFragment,
            protocol::TCP | protocol::SCTP => self.kind == Kind::Opening,
            _ => false,
        }
    }

    /// Whether the packet gets a flow entry, if it has none and is allowed.
    #[inline(always)]
    pub fn is_trackable(&self) -> bool {
        matches!(self.kind, Kind::Ordinary | Kind::Opening)
            && self.part != Part::LaterFragment
            && self.tcp_flags & Tcp::RST == 0
            && !self.is_dry_run
    }

    /// Whether the pod at this hook is the connection's client.
    #[inline(always)]
    pub fn is_egress(&self, flow: &Flow) -> bool {
        (self.key.side == side::IN) != flow.has(Flow::REPLY)
    }

    /// How many sequence numbers a TCP segment takes.
    #[inline(always)]
    pub fn sequence_span(&self) -> u32 {
        let data = self.length.wrapping_sub(self.payload.wrapping_sub(self.network).into());
        data + u32::from(self.tcp_flags & Tcp::FIN) + u32::from(self.tcp_flags & Tcp::SYN) / 2
    }

    /// Makes an ICMP error about no known flow an ICMP packet like any other.
    #[inline(always)]
    pub fn loosen(&mut self) {
        self.key.tuple.source = self.reporter;
        self.set_ports(0, 0);
        self.key.protocol = self.icmp_protocol();
        self.kind = Kind::Loose;
    }

    #[inline(always)]
    pub fn set_ports(&mut self, source: u16, destination: u16) {
        self.key.tuple.source_port = Port::from(source);
        self.key.tuple.destination_port = Port::from(destination);
    }
}

#[inline(always)]
pub fn is_loopback(address: &Address) -> bool {
    address.octets[12] == 127 && address.family() == Family::V4
}

/// `a == b` without a loop over bytes, which costs the verifier dearly.
#[inline(always)]
pub fn same(a: &Tuple, b: &Tuple) -> bool {
    a.source_port == b.source_port
        && a.destination_port == b.destination_port
        && a.source.is(&b.source)
        && a.destination.is(&b.destination)
}
