//! The history of a day's traffic: [names](naming) what the programs have counted, [keeps](store) it within a limit,
//! and [saves](mod@file) it.

pub mod file;
mod naming;
mod store;
#[cfg(test)]
mod tests;

pub use naming::{Departures, Namer};
pub use store::Store;
