//! Released names of items that have since been renamed.

pub use crate::Verdict as Decision;
