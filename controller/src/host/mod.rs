//! The node's own network: what netlink says of it, and what that means for hooks and maps.

mod netlink;
mod network;
mod topology;

pub use netlink::follow;
pub use network::Network;
pub use topology::{Device, Role, Topology};
