//! Watching every Node is costly, so it is done only while some policy has a node peer, or for direct server return.

use std::collections::HashSet;
use std::time::Duration;

use tidegate_core::model::Event;
use tokio::sync::watch;

use crate::Key;

/// How long a running agent delays a policy while it waits for the list of Nodes.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

pub fn has_node_peer(event: &Event) -> bool {
    let Event::ClusterPolicy(_, _, Some(policy)) = event else { return false };
    let rules = policy.ingress.iter().chain(&policy.egress);
    rules.flat_map(|ordered| ordered.rule.peers.iter().flatten()).any(|peer| peer.nodes().is_some())
}

#[derive(Default)]
struct State {
    /// The policies that have a node peer, and this Node if it needs the others.
    wanted_by: HashSet<Key>,
    listed: bool,
}

#[derive(Default)]
pub(super) struct Demand(watch::Sender<State>);

impl Demand {
    pub(super) fn add(&self, policy: Key) {
        self.0.send_if_modified(|state| state.wanted_by.insert(policy));
    }

    pub(super) fn remove(&self, policy: &Key) {
        self.0.send_if_modified(|state| state.wanted_by.remove(policy));
    }

    pub(super) fn set_listed(&self) {
        self.0.send_modify(|state| state.listed = true);
    }

    /// A policy that came before its Nodes would cut connections that it allows. A starting agent writes
    /// nothing yet, so it can wait for ever; a running one must apply the policy's other rules.
    pub(super) async fn until_listed(&self, is_starting: bool) {
        let listed = self.until(|state| state.listed);
        if is_starting {
            listed.await
        } else {
            tokio::time::timeout(LIST_TIMEOUT, listed).await.unwrap_or(())
        }
    }

    pub(super) async fn until_wanted(&self) {
        self.until(|state| !state.wanted_by.is_empty()).await;
    }

    /// The Nodes then count as not listed.
    pub(super) async fn until_unwanted(&self) {
        self.until(|state| state.wanted_by.is_empty()).await;
        self.0.send_modify(|state| state.listed = false);
    }

    async fn until(&self, holds: impl FnMut(&State) -> bool) {
        // It fails only when the sender is dropped, and `self` holds the sender.
        let _ = self.0.subscribe().wait_for(holds).await;
    }
}
