//! What a node should do with a connection, read plainly from the Kubernetes spec.
//!
//! Every question is answered from the objects, with no index and no cache. The evaluator shares nothing
//! with the compiler in `tidegate-core`, apart from the types in its `model`. [`random`] makes cases for both.

mod cluster;
mod policy;
pub mod random;
mod service;

pub use cluster::Cluster;
pub use policy::{Connection, End, RuleAt, Verdict};
pub use service::{Balancing, Frontend, Masquerade, Pool};
