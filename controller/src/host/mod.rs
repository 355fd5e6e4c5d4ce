//! The node's own network: what netlink says of it, and what that means for hooks and maps.

mod netlink;
mod network;
mod sysctl;
mod topology;

pub use netlink::follow;
pub use network::Network;
pub use sysctl::{accept_local_sources, restore_settings};
pub use topology::{Device, Role, Topology};
