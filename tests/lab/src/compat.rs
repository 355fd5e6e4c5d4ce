//! Released names of what has since been renamed.

pub use crate::client::TIMEOUT as PATIENCE;
