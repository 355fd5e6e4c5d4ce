//! Write counts and edge cases of the engine, on the in-memory store.

mod endpoints;
mod fixtures;
mod housekeeping;
mod locality;
mod maglev;
mod neighbours;
mod policy_audit;
mod policy_rules;
mod policy_size;
mod policy_tiers;
mod policy_views;
mod policy_writes;
mod quotas;
mod repair;
mod service_writes;
