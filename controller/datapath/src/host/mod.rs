//! The node's own network: what netlink says of it, and what that means for hooks and maps.

mod call;
mod card;
pub mod conntrack;
pub mod conntrack_limits;
mod device;
mod drivers;
pub mod firewall;
mod ipsec;
pub mod neighbours;
mod netlink;
mod network;
mod pod_addresses;
mod request;
mod routing;
mod service_routes;
mod snat;
pub mod survey;
mod sysctl;
pub mod tc;
mod topology;
pub mod untracked;
mod upper;
mod xdp_support;

#[cfg(test)]
pub(crate) use card::example_card;
pub use card::{Card, Redirects};
pub(crate) use card::{has_xdp_program, while_xdp_can_detach};
pub use device::{Device, Role, Sides};
pub use netlink::{follow, follow_with_pods, identity_of};
pub use network::{Identity, Network};
pub use routing::RoutingTables;
pub use service_routes::{Origin, ServiceRoutes, Target};
pub use survey::Filter;
pub(crate) use sysctl::local_ports;
pub use sysctl::path_of as sysctl_path;
pub use sysctl::{Switch, accept_local_sources, read_sysctl, switch_on_again, switches_that_are_on};
pub use topology::{Past, Topology};
