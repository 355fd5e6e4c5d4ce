//! The node's kernel, as the agent sees it: programs, maps and hooks in [`bpf`], devices and routes in [`host`].

#![warn(unreachable_pub)]

pub mod bpf;
pub mod host;
#[allow(unsafe_code)]
mod sys;
