//! The control API, by which commands and the CNI plugin ask a running agent.
//!
//! A client connects to a Unix socket in the agent's state folder, and sends one line of JSON. The agent answers with
//! one JSON value, and closes. [`command`] lists what can be asked. Most answers are also the commands' JSON output.
//!
//! Client and agent may be of different releases. So a field is never renamed or removed, and a new one has a default.
//! A request that an older agent would misread is a new command, in a new [`VERSION`].

#![warn(unreachable_pub)]

pub mod answer;
pub mod client;
pub mod command;
pub mod flows;
pub mod history;
pub mod plan;
pub mod policies;
pub mod question;
pub mod sandbox;
pub mod server;
pub mod services;
mod socket;
pub mod status;

pub use client::Client;
pub use socket::{MAX_REQUEST_BYTES, SOCKET};

/// Version 1 is that of the agents which do not know the command `version`.
pub const VERSION: u32 = 2;
