//! A small cluster in network namespaces, to run the real agent in.
//!
//! Nothing here has a name on the machine or a route to it, and everything ends with the process.

pub mod address;
mod agent;
mod api_server;
mod bpffs;
mod client;
mod cluster;
mod host;
mod metrics;
mod netns;
mod process;
mod server;

pub use agent::{Agent, Source, tidegate_binary};
pub use api_server::ApiServer;
pub use bpffs::Bpffs;
pub use client::{Answer, Connection, Outcome, PATIENCE, SILENCE, Transport};
pub use cluster::{Cluster, Options, Pod, UPLINK, Xdp};
pub use host::Host;
pub use metrics::Metrics;
pub use netns::Netns;
pub use process::{Daemon, eventually, output_of};
pub use server::PORTS;
pub use tidegate_common::Family;
