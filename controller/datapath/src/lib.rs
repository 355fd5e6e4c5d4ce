//! The node's kernel, as the agent sees it: programs, maps and hooks in [`bpf`], devices and routes in [`host`].

#![warn(unreachable_pub)]

pub mod attach;
pub mod bpf;
pub mod bpffs;
pub mod host;
mod lock;
#[allow(unsafe_code)]
mod sys;

pub use lock::WriterLock;
