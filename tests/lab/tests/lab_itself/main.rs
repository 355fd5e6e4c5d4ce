//! The lab works without an agent, and leaves the machine alone.

mod cluster;
mod isolation;
