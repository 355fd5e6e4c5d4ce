//! The tasks whose results users get, run as a user would.

mod demo;
mod packages;
