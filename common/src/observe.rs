//! What the programs report about policy: traffic by rule, and single verdicts.

use bytemuck::{Pod, Zeroable};

use crate::{Flow, FlowKey};

/// The value of the per-CPU `rule_counters`, whose key is a [`crate::RuleId`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct RuleTraffic {
    pub packets: u64,
    /// From the IP header on.
    pub bytes: u64,
}

/// The verdict on a packet, as [`Ending`] stores it.
pub mod outcome {
    pub const ALLOW: u8 = 0;
    pub const DENY: u8 = 1;
    pub const WOULD_DROP: u8 = 2;
    pub const COUNT: usize = 3;

    /// For a packet that passes with this [`crate::audit`] verdict.
    #[inline(always)]
    pub fn of_passing(audit: u8) -> u8 {
        if audit >= crate::audit::DENIED { WOULD_DROP } else { ALLOW }
    }
}

/// An item of the ring buffer `verdicts`. A dry run leaves one in place of its packet.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Record {
    pub key: FlowKey,
    pub flow: Flow,
    pub ending: Ending,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Ending {
    /// On the monotonic clock.
    pub nanoseconds: u64,
    /// An [`outcome`].
    pub outcome: u8,
    /// With [`outcome::DENY`], a [`crate::DropReason`].
    pub reason: u8,
    pub _pad: [u8; 6],
}

/// A value of `verdict_leases`, which has one for each [`outcome`]. A listener must keep renewing it, so
/// none outlives its holder for long.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Lease {
    /// Seconds on the monotonic clock.
    pub deadline: u32,
    /// How many records each CPU may send in a second.
    pub rate: u32,
}
