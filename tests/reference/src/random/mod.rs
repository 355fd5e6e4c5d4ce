//! Seeded random clusters, and the questions to ask about them.

pub mod generate;
pub mod history;
pub mod probes;
