//! What the watches of one agent share: where their updates go, and in which order.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use tidegate_core::Problems;
use tidegate_core::model::Event;
use tokio::sync::mpsc::Sender;

use super::looks::Looks;
use crate::cluster::peer_nodes::{Demand, has_node_peer};
use crate::{Key, Kind, Problem, Update};

pub(crate) struct Shared<'a> {
    pub node_name: &'a str,
    pub state_dir: Option<&'a Path>,
    pub peer_nodes: Demand,
    pub(super) looks: Looks,
    problems: Problems,
    updates: &'a Sender<Update>,
    /// How many kinds have yet to list.
    unlisted: AtomicUsize,
}

impl<'a> Shared<'a> {
    pub(crate) fn new(
        node_name: &'a str,
        state_dir: Option<&'a Path>,
        problems: Problems,
        updates: &'a Sender<Update>,
        kinds: &[Kind],
    ) -> Self {
        let (peer_nodes, unlisted) = (Demand::default(), kinds.len().into());
        Self { node_name, state_dir, peer_nodes, looks: Looks::default(), problems, updates, unlisted }
    }

    /// Sends `Listed` when the last kind has listed.
    pub(crate) async fn count_listed(&self) {
        if self.unlisted.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.send(Update::Listed).await;
        }
    }

    /// Nodes are sent before the first policy that needs them, and withdrawn after the last.
    pub(crate) async fn publish(&self, kind: Kind, events: Vec<Event>) {
        let (mut needs_nodes, mut released) = (false, Vec::new());
        for event in &events {
            let Event::ClusterPolicy(_, name, _) = event else { continue };
            let key = Key::new(kind, "", name);
            if has_node_peer(event) {
                self.peer_nodes.add(key);
                needs_nodes = true;
            } else {
                released.push(key);
            }
        }
        if needs_nodes {
            self.peer_nodes.until_listed(self.unlisted.load(Ordering::Relaxed) > 0).await;
        }
        self.send(Update::Changes(events)).await;
        released.iter().for_each(|key| self.peer_nodes.remove(key));
    }

    /// Raises a problem, or clears it with `None`.
    pub(crate) async fn report(&self, key: &str, message: Option<String>) {
        let update = match message {
            Some(message) => Problem::new(key, &message).raise(&self.problems),
            None => Problem::clear(key, &self.problems),
        };
        if let Some(update) = update {
            self.send(update).await;
        }
    }

    async fn send(&self, update: Update) {
        // It fails only once the receiver is gone, and the watches are then dropped.
        let _ = self.updates.send(update).await;
    }
}
