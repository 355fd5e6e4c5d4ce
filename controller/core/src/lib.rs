//! Turns Kubernetes objects into the fewest safe map writes. No I/O, no clock.
//!
//! An [`Engine`] observes [`model::Event`]s, makes a [`Plan`] for what they touched, and applies it to a
//! [`MapStore`], keeping its [`Tables`] equal to the store.

#![warn(unreachable_pub)]

mod backoff;
mod balancing;
mod config;
pub mod connection;
mod domain;
mod engine;
mod fingerprints;
mod groups;
mod host;
mod lookup;
mod maps;
pub mod model;
mod plan;
mod policy;
mod problems;
pub mod queue;
mod quota;
mod released;
mod repair;
mod report;
mod service;
mod store;
pub mod text;
mod trie;

pub use backoff::Backoff;
pub use balancing::{Algorithm, Balancing, Forwarding};
pub use config::{Config, LocalDetection};
pub use engine::{Engine, ObjectCounts};
pub use fingerprints::Fingerprints;
pub use lookup::{Decision, find_frontend};
pub use maps::{Entries, MapId, Op, Table, Tables};
pub use plan::Plan;
pub use policy::{Isolation, Miss, Oversized, PolicyView, Question, RuleName, RuleView};
pub use problems::Problems;
pub use quota::{Quotas, Refusal, Refused};
pub use repair::{Noting, Written};
pub use report::{Failure, MapCounts, Owner, SyncReport};
pub use service::{
    FrontendAddress, FrontendKind, FrontendView, HealthCheck, LostFrontend, ServiceView, Traffic,
};
pub use store::{Fault, MapStore, MemoryStore, StoreError};
