//! The contract between the kernel programs and the controller: every map's key and value.
//!
//! Ports and numbers are in host order, so that `bpftool map dump` is readable. The exception is the
//! port in a trie key, which is matched bit by bit from the top.

#![no_std]

mod counter;
pub mod filter;
mod flow;
mod host;
pub mod maglev;
mod net;
mod observe;
mod policy;
mod released;
pub mod routing;
mod service;
pub mod share;
pub mod table;

pub use counter::*;
pub use flow::*;
pub use host::*;
pub use net::*;
pub use observe::*;
pub use policy::*;
pub use service::*;

/// Stored with the pins. It goes up when a release could not use the maps of the next: see docs/maps.md.
pub const LAYOUT_VERSION: u32 = 2;

/// How many entries each map holds. A node's memory and the agent's flags change some: see docs/maps.md.
pub mod capacity {
    pub const FRONTENDS: usize = 1 << 18;
    pub const BACKEND_SETS: usize = 1 << 18;
    pub const BACKENDS: usize = 1 << 20;
    pub const MAGLEV_ROWS: usize = 1 << 18;
    pub const SOURCE_RANGES: usize = 1 << 18;
    pub const NODE_ADDRESSES: usize = 1 << 12;
    pub const POD_RANGES: usize = 1 << 8;
    pub const INTERFACES: usize = 1 << 13;
    pub const POLICY_PODS: usize = 1 << 13;
    pub const POLICY_PEERS: usize = 1 << 20;
    pub const POLICY_RULES: usize = 1 << 21;
    pub const FLOWS: usize = 1 << 19;
    pub const UNCONFIRMED_FLOWS: usize = 1 << 17;
    pub const FRAGMENTS: usize = 1 << 13;
    pub const AFFINITY: usize = 1 << 16;
    pub const RULE_COUNTERS: usize = 1 << 16;
    pub const ENCRYPTED: usize = 1 << 16;
    pub const SOURCE_ADDRESSES: usize = 1 << 14;
    pub const NEXT_HOPS: usize = 1 << 13;
    pub const OLDER_FLOWS: usize = 1 << 16;
    pub const PORT_CURSORS: usize = 1 << 14;
    /// Pairs of entries.
    pub const ROUTE_CACHE: usize = 1 << 15;
    /// Layout 1 had these two.
    pub const SHORTCUTS_IPV4: usize = 1 << 16;
    pub const SHORTCUTS_IPV6: usize = 1 << 15;
    /// In bytes.
    pub const VERDICTS: usize = 1 << 19;
}

/// Declares a number that cannot be mixed up with another kind. Zero always means "none".
macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, bytemuck::Pod, bytemuck::Zeroable)]
        pub struct $name {
            pub id: u32,
        }

        impl $name {
            pub const NONE: Self = Self { id: 0 };
        }
    };
}
pub(crate) use id;
