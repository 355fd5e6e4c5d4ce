//! The `tidegate` program.

pub mod agent;
pub mod cli;
pub mod cni;
mod http;
mod refusals;
mod what_if;

pub use tidegate_datapath::bpf;
pub use tidegate_kube as source;
