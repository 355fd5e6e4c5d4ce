//! Reports the objects that a quota has refused, and the Services whose writes have failed.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use tidegate_core::{Engine, Failure, Owner, Refused};
use tidegate_explain::refusals::{MOST_NAMED, name_refusals};

use crate::agent::shared::Shared;

/// Whether it fails the node's health checks. One tenant's failure never does.
pub fn is_node_failure(failure: &Failure) -> bool {
    matches!(failure.owner, Owner::Policy | Owner::Node)
}

#[derive(Default)]
pub struct Tenants {
    /// The failures of Services, which the engine holds until a retry, by owner.
    failed: BTreeMap<String, BTreeSet<String>>,
    is_retrying: bool,
}

impl Tenants {
    pub fn has_failures(&self) -> bool {
        !self.failed.is_empty()
    }

    pub fn retry(&mut self, engine: &mut Engine) {
        self.is_retrying = true;
        engine.retry_failures();
    }

    /// Takes the failures of a whole sync.
    pub fn synced(&mut self, failures: &[Failure], engine: &Engine, shared: &Shared) {
        if mem::take(&mut self.is_retrying) {
            self.failed.clear();
        }
        for failure in failures.iter().filter(|failure| !is_node_failure(failure)) {
            self.failed.entry(failure.owner.to_string()).or_default().insert(format!("{failure}; retrying"));
        }
        let mut problems = Vec::from_iter(self.failed.values().take(MOST_NAMED).flatten().cloned());
        let unnamed = self.failed.len().saturating_sub(MOST_NAMED);
        problems
            .extend((unnamed > 0).then(|| format!("{unnamed} more Services cannot be written; retrying")));
        shared.metrics.tenants.set_failed(self.failed.len());

        for &what in Refused::ALL {
            let (sentences, count) = name_refusals(engine, what);
            problems.extend(sentences);
            shared.metrics.tenants.set_refused(what, count);
        }
        shared.problems.set("tenants", problems);
    }
}
