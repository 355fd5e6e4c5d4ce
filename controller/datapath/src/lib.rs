//! The node's kernel, as the agent sees it: programs, maps and hooks in [`bpf`], devices and routes in [`host`].

pub mod attach;
pub mod bpf;
pub mod bpffs;
pub mod host;
mod lock;

pub use lock::WriterLock;
