//! [Direct server return](tidegate_common::dsr): a stage before an uplink's handler, on nodes that have it turned on.
//!
//! `send` is the balancing node's part, and `receive` the backend's node's.

mod choices;
pub mod receive;
pub mod send;
pub mod wrapping;
