//! Where objects come from: an API server or manifests. Both give the same [`Update`]s.

pub mod cluster;
pub mod in_force;
pub mod manifests;
mod object;
mod problem;
pub mod snapshot;
mod syntax;

pub use object::awaits_shaping;
pub use object::{Key, Kind, Placement, Scope, Target, Wiring, check_label, parse_address, parse_network};
pub use problem::Problem;

pub use tidegate_core::text::printable;

use tidegate_core::model::Event;

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// What one watch event, list or save changed. It may be nothing.
    Changes(Vec<Event>),
    /// Every resource has listed once. Sent once.
    Listed,
    /// Sets a standing complaint, or clears it with `None`. The message is complete without the key.
    Problem { key: String, message: Option<String> },
}
