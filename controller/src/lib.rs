//! The `tidegate` program.

pub mod agent;
pub mod bpf;
pub mod cli;
pub mod cni;
mod host;
mod http;
mod problems;
mod refusals;
pub mod source;
mod text;
mod what_if;
