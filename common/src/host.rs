//! What the programs know of the node.

use bytemuck::{Pod, Zeroable};

use crate::{Address, id};

id! {
    /// The kernel's index of a network interface.
    InterfaceIndex
}

impl InterfaceIndex {
    /// The same in every network namespace.
    pub const LOOPBACK: Self = Self { id: 1 };
}

/// The value of `interfaces`. The entry at [`InterfaceIndex::NONE`] holds the node's primary addresses,
/// for interfaces that have none of their own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Interface {
    /// The SNAT addresses for packets that leave here, or [`Address::NONE`].
    pub ipv4: Address,
    pub ipv6: Address,
    pub mac: [u8; 6],
    pub flags: u16,
}

impl Interface {
    /// It has the uplink hooks, so replies that arrive here are translated back.
    pub const UPLINK: u16 = 1 << 0;
    /// It is known to transmit XDP frames.
    pub const XDP_TRANSMIT: u16 = 1 << 1;
    /// Its frames start with the IP header.
    pub const NO_ETHERNET: u16 = 1 << 2;
    /// It leads to other nodes or networks, and not to a card.
    pub const TUNNEL: u16 = 1 << 3;
    /// A bridge. A packet that leaves by it may still pass the hook of a pod on one of its ports.
    pub const BRIDGE: u16 = 1 << 4;
    /// A port of a bridge.
    pub const BRIDGE_PORT: u16 = 1 << 5;
    /// It is in several subnets, so the source depends on the next hop.
    pub const SUBNETS: u16 = 1 << 6;
    /// A veth on a bridge in which the node takes no part.
    pub const ONLY_BRIDGED: u16 = 1 << 7;
    /// It also transmits XDP frames that span several buffers.
    pub const XDP_TRANSMIT_BUFFERS: u16 = 1 << 8;
}

/// Fixed when the programs are loaded.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Settings {
    /// The source ports that translated connections may take.
    pub first_source_port: u16,
    pub last_source_port: u16,
    pub flags: u32,
    /// The bits of the packet's fwmark that the flow's policy marks are copied to, or 0 to leave it alone.
    pub egress_mark: u32,
    pub ingress_mark: u32,
    /// How many entries of `flows` one pod may take. The loader replaces 0 by half of all entries.
    pub flow_quota: u32,
    /// How many flows one pod may open in a second.
    pub flow_rate: u32,
    /// A cached route lasts at most two to this power of timer ticks. The loader fills it in.
    pub shortcut_ticks_log2: u32,
}

impl Settings {
    /// A connection that has been answered is not decided again when policy changes.
    pub const KEEP_CONNECTIONS: u32 = 1 << 0;
    /// A packet that policy denies is answered with a reset or an ICMP error.
    pub const REJECT_DENIED: u32 = 1 << 1;
    /// XDP leaves no packet to tc for the sake of a neighbour: for tests that count what it forwards.
    pub const FIXED_NEIGHBOURS: u32 = 1 << 2;
    /// Connections may be [host-routed](crate::Flow::HOST_ROUTED). `routed_pods` says whether new ones are.
    pub const HOST_ROUTING: u32 = 1 << 3;
    /// The kernel was built without IPsec, and lacks its helper. The loader sets it.
    pub const WITHOUT_IPSEC: u32 = 1 << 28;
    /// Flows may be in the two maps of layout 1. The loader sets it.
    pub const OUTGOING_FLOWS_PENDING: u32 = 1 << 29;
    /// Each says that a map was resized, and that other hooks may still use the outgoing one. The loader sets them.
    pub const OUTGOING_FLOW_TABLE: u32 = 1 << 27;
    pub const OUTGOING_FRAGMENTS: u32 = 1 << 30;
    pub const OUTGOING_AFFINITY: u32 = 1 << 31;

    /// The range is that of kube-proxy's masquerade.
    pub const DEFAULT: Self = Self {
        first_source_port: 1024,
        last_source_port: u16::MAX,
        flags: 0,
        egress_mark: 0,
        ingress_mark: 0,
        flow_quota: 0,
        flow_rate: u32::MAX,
        shortcut_ticks_log2: 0,
    };
}
