//! Write counts and edge cases of the engine, on the in-memory store.

mod endpoints;
mod fixtures;
mod housekeeping;
mod locality;
mod policy_rules;
mod policy_writes;
mod service_writes;
