//! Names of release 0.1.0 that have a successor.

use crate::Flow;

impl Flow {
    /// Now [`Flow::HOST_DNAT`].
    pub const DETOUR: u16 = Self::HOST_DNAT;
    /// Now [`Flow::SNAT_ON_EXIT`].
    pub const MASQUERADE_ON_EXIT: u16 = Self::SNAT_ON_EXIT;
}

/// Now the `capacity` of each row in [`crate::maps`].
pub mod capacity {
    use crate::maps;

    pub const FRONTENDS: usize = maps::FRONTENDS.capacity;
    pub const BACKEND_SETS: usize = maps::BACKEND_SETS.capacity;
    pub const BACKENDS: usize = maps::BACKEND_SLOTS.capacity;
    pub const MAGLEV_ROWS: usize = maps::MAGLEV_ROWS.capacity;
    pub const SOURCE_RANGES: usize = maps::SOURCE_RANGES.capacity;
    pub const NODE_ADDRESSES: usize = maps::NODE_ADDRESSES.capacity;
    pub const POD_RANGES: usize = maps::POD_RANGES.capacity;
    pub const INTERFACES: usize = maps::INTERFACES.capacity;
    pub const POLICY_PODS: usize = maps::POLICY_PODS.capacity;
    pub const POLICY_PEERS: usize = maps::POLICY_PEERS.capacity;
    pub const POLICY_RULES: usize = maps::POLICY_RULES.capacity;
    pub const FRAGMENTS: usize = maps::FRAGMENTS.capacity;
    pub const AFFINITY: usize = maps::AFFINITY.capacity;
    pub const RULE_COUNTERS: usize = maps::RULE_COUNTERS.capacity;
    pub const VERDICTS: usize = maps::VERDICTS.capacity;

    // The sizes of layout 1's maps, which nothing uses now.
    pub const FLOWS: usize = 1 << 19;
    pub const UNCONFIRMED_FLOWS: usize = 1 << 17;
    pub const SHORTCUTS_IPV4: usize = 1 << 16;
    pub const SHORTCUTS_IPV6: usize = 1 << 15;
}
