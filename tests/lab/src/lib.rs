//! A small cluster in network namespaces, to run the real agent in.
//!
//! Nothing here has a name on the machine or a route to it, and everything ends with the process.

pub mod address;
mod agent;
mod api_client;
mod api_server;
mod bpffs;
mod client;
mod cluster;
mod cni;
pub mod dns;
mod exec_server;
pub mod greedy;
mod host;
mod http;
mod kube_proxy;
mod metrics;
mod neighbour;
mod netns;
mod network;
pub mod objects;
mod plugin;
mod process;
mod relay;
mod resolver;
mod server;
mod syscalls;
mod tun;

pub use agent::{Agent, Source, tidegate_binary};
pub use api_server::ApiServer;
pub use bpffs::Bpffs;
pub use client::{Answer, Connection, Outcome, SILENCE, TIMEOUT, Transport};
pub use cluster::{Cluster, Options, Pod, UPLINK, Xdp, quiet_namespace};
pub use exec_server::{Exec, ExecServer, Reaction};
pub use host::Host;
pub use http::http_get;
pub use kube_proxy::KubeProxy;
pub use metrics::Metrics;
pub use neighbour::{Cable, Neighbour};
pub use netns::Netns;
pub use network::{Network, OVERLAY};
pub use plugin::Plugin;
pub use process::{Daemon, eventually, output_for, output_of};
pub use relay::Relay;
pub use resolver::{Upstream, start_dnsmasq};
pub use server::{PORTS, Server};
pub use tidegate_common::Family;
pub use tun::TunPair;
