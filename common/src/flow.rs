//! The flow table, which serves translation and policy with one lookup.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Backend, InterfaceIndex, MemberKey, Port, RuleId, SetId};

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Tuple {
    pub source: Address,
    pub destination: Address,
    pub source_port: Port,
    pub destination_port: Port,
}

impl Tuple {
    /// Writes the tuple with its ends swapped. Returning it would cost the programs a copy on the stack.
    #[inline(always)]
    pub fn reverse_into(&self, to: &mut Self) {
        (to.source, to.destination) = (self.destination, self.source);
        (to.source_port, to.destination_port) = (self.destination_port, self.source_port);
    }
}

/// Where on the node a packet is seen. A tuple enters once and leaves once.
pub mod side {
    /// Entering, from a pod or an uplink.
    pub const IN: u8 = 0;
    /// Leaving, to a pod or an uplink.
    pub const OUT: u8 = 1;
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowKey {
    pub tuple: Tuple,
    pub protocol: u8,
    pub side: u8,
    pub _pad: [u8; 2],
}

/// One direction of a connection at one hook. The other direction has the reverse of `rewritten` as its key. Layout
/// 1 stored these, and now one [`crate::table::FlowRecord`] holds both.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Flow {
    pub rewritten: Tuple,
    /// The pod's veth, or none at an uplink. For host DNAT, the device where the flow began.
    pub interface: InterfaceIndex,
    /// Seconds on the monotonic clock. From then on the entry counts as absent.
    pub deadline: u32,
    /// The low half of the policy epoch at which `marks`, `audit` and the rules were decided. At an uplink,
    /// where no policy applies, the [arrival](Self::arrival).
    pub epoch: u32,
    /// The set that the backend came from, if this hook chose one.
    pub set: SetId,
    /// The rule that allowed or denied the connection at this hook.
    pub rule: RuleId,
    /// The one that would, if audited policies were enforced.
    pub audited_rule: RuleId,
    pub marks: u16,
    pub flags: u16,
    /// The [`progress`] of this direction, and of the other.
    pub sent: u8,
    pub received: u8,
    pub partner_side: u8,
    /// An [`audit`] verdict.
    pub audit: u8,
    /// The quota owner's veth: the client's if that is a local pod, else the server's. None if neither is. The
    /// field's name is part of the pinned layout.
    pub payer: InterfaceIndex,
}

impl Flow {
    /// This direction runs from the server to the client.
    pub const REPLY: u16 = 1 << 0;
    /// `rewritten` differs from the key: DNAT, SNAT or their reverse.
    pub const TRANSLATED: u16 = 1 << 1;
    /// The hook forwards the packet itself, past the node's stack.
    pub const DIRECT: u16 = 1 << 2;
    /// The hook where the connection leaves the node must apply SNAT (masquerade).
    pub const SNAT_ON_EXIT: u16 = 1 << 3;
    /// The client is the pod's own node, to which no policy applies, or the pod itself, which only a cluster policy
    /// can deny.
    pub const EXEMPT: u16 = 1 << 4;
    /// First seen in mid-stream.
    pub const PICKED_UP: u16 = 1 << 5;
    /// DNAT is applied as the flow leaves, since its client passed no hook on the way in.
    pub const HOST_DNAT: u16 = 1 << 6;
    /// Where a host DNAT flow leaves the node. Replies go by `lo`, which undoes the DNAT.
    pub const REPLY_BY_LOOPBACK: u16 = 1 << 7;
    /// Policy denied the connection at its last decision.
    pub const DENIED: u16 = 1 << 8;
    /// IPv4 host DNAT whose replies may fail the stack's checks of their addresses, and so are delivered with a
    /// route attached.
    pub const REPLY_DELIVERED: u16 = 1 << 9;
    /// Host DNAT for a client behind IPsec, which an uplink has handed to `lo`. netfilter tracks none of it.
    pub const HANDED_OVER: u16 = 1 << 10;
    /// Host DNAT for a socket that takes replies only from the device where it began.
    pub const BOUND_TO_DEVICE: u16 = 1 << 11;
    /// Older than the hooks. `older_flows` has the ends that policy must judge.
    pub const OLDER: u16 = 1 << 12;
    /// It is addressed to a frontend, but a socket on the node takes it instead.
    pub const YIELDED: u16 = 1 << 13;
    /// The client is a pod that a `domainNames` rule selects, and asks port 53. Its packets are read.
    pub const DNS: u16 = 1 << 14;
    /// The node routed the request from another of its pods. Replies must not cut across their bridge.
    pub const REPLY_BY_NODE: u16 = 1 << 15;

    /// The flags are used up, so these four are among the `marks`. The flow counts in `backend_loads` while it is open.
    pub const COUNTED: u16 = 1 << 1;
    /// Another node chose its backend, under direct server return.
    pub const UNWRAPPED: u16 = 1 << 2;
    /// It has skipped the node's stack from its first packet on.
    pub const HOST_ROUTED: u16 = 1 << 3;
    /// A direct flow whose way to the backend has a smaller MTU than that to the client, so that its requests may need
    /// the stack to fragment them.
    pub const NARROWS: u16 = 1 << 4;

    #[inline(always)]
    pub fn has(&self, flags: u16) -> bool {
        self.flags & flags != 0
    }

    /// Whether this hook chose a Service's backend for the flow.
    #[inline(always)]
    pub fn is_balanced(&self) -> bool {
        self.set != SetId::NONE
    }

    /// The backend of a request that [is balanced](Self::is_balanced).
    #[inline(always)]
    pub fn member(&self) -> MemberKey {
        MemberKey {
            set: self.set,
            backend: Backend::new(self.rewritten.destination, self.rewritten.destination_port),
        }
    }

    /// For a Service's flow at an uplink, the device that its last request came in by. Otherwise none.
    #[inline(always)]
    pub fn arrival(&self) -> InterfaceIndex {
        InterfaceIndex { id: self.epoch }
    }
}

/// The value of `flow_usage`, whose key is an [owner](crate::share::owner) or [`crate::share::TOTAL`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowUsage {
    /// The entries of `flows` that count against its quota. CPUs can lose each other's updates, so each sweep counts
    /// anew.
    pub entries: u32,
    /// A second on the monotonic clock, and the flows that the pod opened in it.
    pub second: u32,
    pub opened: u32,
}

/// The bits of `older_kinds`: which kinds of entry `older_flows` has, so that needless lookups are skipped.
pub mod older {
    /// Flows of any protocol but TCP.
    pub const DATAGRAMS: u32 = 1 << 0;
    pub const MASQUERADED: u32 = 1 << 1;
}

/// What would become of a connection if audited policies were enforced.
pub mod audit {
    /// No audited policy selects the pod.
    pub const NONE: u8 = 0;
    pub const ALLOWED: u8 = 1;
    pub const DENIED: u8 = 2;
    /// The source check would drop it.
    pub const SPOOFED: u8 = 3;
}

/// What one direction of a connection has sent.
pub mod progress {
    /// Any packet.
    pub const SEEN: u8 = 1 << 0;
    /// The flow is lasting: its client has answered its server, and in UDP they have talked for over 2 s.
    pub const CONFIRMED: u8 = 1 << 1;
    pub const FINISHED: u8 = 1 << 2;
    pub const RESET: u8 = 1 << 3;
    pub(crate) const OF_LAYOUT_1: u8 = SEEN | CONFIRMED | FINISHED | RESET;
    /// In TCP: its next sequence number is known.
    pub const SEQUENCED: u8 = 1 << 4;
    /// In TCP: a SYN on an open connection, which the other end has not answered. In UDP: a request after a pause.
    pub const REOPENING: u8 = 1 << 5;
    /// Of a TCP server: it closed first, and so is in TIME_WAIT.
    pub const WAITING: u8 = 1 << 6;
    /// Of a UDP client: a request straight after an answer.
    pub const TALKING: u8 = 1 << 7;
}

/// The key of `fragments`, which gives later fragments the ports of the first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct FragmentKey {
    pub source: Address,
    pub destination: Address,
    pub id: u32,
    pub protocol: u8,
    pub side: u8,
    pub _pad: [u8; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct FragmentPorts {
    pub source_port: Port,
    pub destination_port: Port,
    pub deadline: u32,
}
