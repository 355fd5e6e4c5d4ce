//! The slots of the per-CPU `drops` and `events` arrays, which count packets.

macro_rules! counters {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $label:literal,)+ }) => {
        $(#[$doc])*
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub const fn label(self) -> &'static str {
                match self {
                    $(Self::$variant => $label,)+
                }
            }
        }
    };
}

/// Room for more counters without a new map layout. New ones go at the end of their list.
pub const COUNTER_SLOTS: usize = 64;

counters! {
    /// Why a packet was dropped.
    DropReason {
        PolicyEgress = "policy_egress",
        PolicyIngress = "policy_ingress",
        /// A pod sent from an address that is not its own.
        SpoofedSource = "spoofed_source",
        /// The headers are cut short, contradict each other, or are too long to follow.
        Malformed = "malformed",
        /// Neither IP nor ARP, to or from an isolated pod.
        UnknownEtherType = "unknown_ether_type",
        /// The first fragment, which has the ports, was not seen.
        OrphanFragment = "orphan_fragment",
        /// The Service has no endpoint. The client is told.
        NoBackend = "no_backend",
        /// The Service has endpoints, but none on this node, and a `Local` traffic policy.
        NoLocalBackend = "no_local_backend",
        /// Several changes in a row took away the backend that was being chosen.
        BackendsChanging = "backends_changing",
        /// The client is outside `loadBalancerSourceRanges`.
        SourceRange = "source_range",
        NoSourcePort = "no_source_port",
        /// The node has no address of the packet's family to masquerade with.
        NoSourceAddress = "no_source_address",
        FlowInsertFailed = "flow_insert_failed",
        NoRoute = "no_route",
        /// The client is told.
        TtlExceeded = "ttl_exceeded",
        /// The client is told.
        TooBig = "too_big",
        /// The kernel refused to change the packet.
        RewriteFailed = "rewrite_failed",
        /// The pod has opened too many flows in this second.
        FlowRate = "flow_rate",
    }
}

counters! {
    /// What else the programs count.
    Event {
        /// Translated and sent on in XDP, without an skb.
        ForwardedXdp = "forwarded_xdp",
        /// Translated and sent on in tc, past the node's stack.
        ForwardedTc = "forwarded_tc",
        /// Translated in tc and left to the node's stack or the pod.
        Translated = "translated",
        FlowOpened = "flow_opened",
        /// A new flow found no record that it could take.
        FlowTableFull = "flow_table_full",
        /// These four passed, and would have been dropped but for audit mode.
        WouldDropEgress = "policy_egress",
        WouldDropIngress = "policy_ingress",
        WouldDropSpoofed = "spoofed_source",
        /// Malformed, or neither IP nor ARP.
        WouldDropUnreadable = "unreadable",
        /// Kept from a listener by the rate limit, or by a full ring buffer.
        VerdictLost = "verdict_lost",
        /// A pod has its share of the table, so a lasting connection can still be evicted.
        FlowQuotaReached = "flow_quota_reached",
    }
}

impl Event {
    pub const WOULD_DROP: [Self; 4] =
        [Self::WouldDropEgress, Self::WouldDropIngress, Self::WouldDropSpoofed, Self::WouldDropUnreadable];
}
