//! For each namespace with NetworkPolicies on this node: which are refused, and when to check them again.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_common::InterfaceIndex;

use crate::model::{Name, Text};
use crate::quota::{Cause, Quotas};

/// The most calls of [`Tenants::retry`] that a namespace skips.
const LONGEST_WAIT: u32 = 31;

/// A NetworkPolicy whose rules are left out. It still isolates its pods.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "NetworkPolicy {policy} allows nothing on this node: its rules need up to {entries} entries of \
     policy_rules, and its namespace is over quota; list fewer ports or peers, or select fewer pods"
)]
pub struct Oversized {
    pub policy: Name,
    pub entries: usize,
}

/// The NetworkPolicies that select a local pod, for each direction.
pub(super) type Shape = [Vec<Text>; 2];

#[derive(Clone, Debug, Default)]
pub(super) struct Tenant {
    /// The number of local pods with each shape.
    pub shapes: BTreeMap<Shape, usize>,
    pub refused: BTreeMap<Text, (Oversized, Cause)>,
    pub peer_entries: usize,
    /// The retries left to skip. `None` unless a refusal can end without an edit of the namespace's policies.
    pub wait: Option<u32>,
    last_wait: u32,
}

impl Tenant {
    pub(super) fn back_off(&mut self) {
        if self.wait.is_none() {
            self.wait = Some(self.last_wait);
            self.last_wait = LONGEST_WAIT.min(2 * self.last_wait + 1);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Tenants {
    pub quotas: Quotas,
    /// Only the namespaces in which a NetworkPolicy selects a local pod.
    pub(super) tenants: BTreeMap<Text, Tenant>,
    pub(super) pods: BTreeMap<InterfaceIndex, (Text, Shape)>,
    /// The namespaces to measure again at the next plan. Measuring is costly, so the others are skipped.
    pub(super) due: BTreeSet<Text>,
}

impl Tenants {
    pub(super) fn refuses(&self, policy: &Name) -> bool {
        self.tenants.get(&policy.namespace).is_some_and(|tenant| tenant.refused.contains_key(&policy.name))
    }

    pub(crate) fn refused(&self) -> impl Iterator<Item = &(Oversized, Cause)> {
        self.tenants.values().flat_map(|tenant| tenant.refused.values())
    }

    pub(super) fn note_edit(&mut self, namespace: &Text) {
        if self.tenants.contains_key(namespace) {
            self.due.insert(namespace.clone());
        }
    }

    pub(crate) fn set_quotas(&mut self, quotas: Quotas) {
        self.quotas = quotas;
        self.due.extend(self.tenants.keys().cloned());
    }

    /// Retries refused namespaces, with exponential backoff. One whose own policies need too many entries is not
    /// retried: only an edit can help it.
    pub(crate) fn retry(&mut self) {
        for (namespace, tenant) in &mut self.tenants {
            match &mut tenant.wait {
                Some(0) => _ = self.due.insert(namespace.clone()),
                Some(wait) => *wait -= 1,
                None => tenant.last_wait = 0,
            }
        }
    }

    pub(super) fn set_pod(&mut self, interface: InterfaceIndex, new: Option<(Text, Shape)>) {
        if self.pods.get(&interface) == new.as_ref() {
            return;
        }
        if let Some((namespace, shape)) = self.pods.remove(&interface)
            && let Some(tenant) = self.tenants.get_mut(&namespace)
            && let Some(pods) = tenant.shapes.get_mut(&shape)
        {
            *pods -= 1;
            if *pods == 0 {
                tenant.shapes.remove(&shape);
                self.due.insert(namespace);
            }
        }
        if let Some((namespace, shape)) = new {
            let pods =
                self.tenants.entry(namespace.clone()).or_default().shapes.entry(shape.clone()).or_default();
            *pods += 1;
            if *pods == 1 {
                self.due.insert(namespace.clone());
            }
            self.pods.insert(interface, (namespace, shape));
        }
    }
}
