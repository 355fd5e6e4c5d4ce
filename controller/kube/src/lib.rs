//! Where objects come from: an API server or manifests. Both give the same [`Update`]s.

#![warn(unreachable_pub)]

pub mod cluster;
pub mod in_force;
pub mod manifests;
mod object;
mod problem;
mod protobuf;
mod released;
mod syntax;

pub use object::{
    Key, Kind, Placement, Scope, Target, Wiring, awaits_shaping, check_label, parse_address, parse_network,
    read_policy,
};
pub use problem::Problem;
pub use released::printable;
use tidegate_core::model::Event;

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// What one watch event, list or save changed. It may be nothing. Before `Listed`, a list may come in parts.
    Changes(Vec<Event>),
    /// Every resource has listed once. Sent once.
    Listed,
    /// A problem was raised, or cleared with `None`. The message is complete without the key. A receiver that
    /// gave the source its `Problems` can ignore this.
    Problem { key: String, message: Option<String> },
}
