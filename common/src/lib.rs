//! The contract between the kernel programs and the controller: the registry of [`maps`], and their keys and values.
//!
//! Ports and numbers are in host order, so that `bpftool map dump` is readable. The exception is the
//! port in a trie key, which is matched bit by bit from the top.

#![no_std]
#![warn(unreachable_pub)]

mod counter;
pub mod dns;
pub mod dsr;
pub mod filter;
mod flow;
mod host;
pub mod host_routing;
pub mod maglev;
pub mod maps;
mod net;
mod observe;
pub mod paths;
mod policy;
mod released;
pub mod routing;
mod service;
pub mod share;
pub mod table;
pub mod upper;

pub use counter::*;
pub use flow::*;
pub use host::*;
pub use net::*;
pub use observe::*;
pub use policy::*;
pub use released::capacity;
pub use service::*;

/// Stored with the pins. It goes up when a release could not use the maps of the next: see docs/maps.md.
pub const LAYOUT_VERSION: u32 = 2;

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
