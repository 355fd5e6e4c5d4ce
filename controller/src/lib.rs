//! The `tidegate` program. docs/architecture.md says where each kind of code belongs.

pub mod agent;
pub mod cli;
pub mod cni;
mod config;
mod doctor;
mod health;
mod history;
mod http;
mod metrics;
mod path;
mod released;
mod snapshot;

pub use released::{bpf, source};
