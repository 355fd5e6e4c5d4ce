//! Follows an API server.

mod answer;
mod api;
mod class_names;
mod client;
mod contact;
mod discovery;
mod failure;
mod flow_control;
mod frames;
mod history;
mod item;
mod jitter;
mod page;
mod peer_nodes;
mod servers;
#[cfg(test)]
mod tests;
pub mod user;
mod watch;

use std::path::PathBuf;

pub use flow_control::Class;
use futures::stream::{FuturesUnordered, StreamExt};
pub use peer_nodes::has_node_peer;
pub use servers::{ApiOptions, Servers};
use tidegate_core::Problems;
use tidegate_core::model::Event;
use tokio::sync::mpsc::{self, Sender};

pub use crate::released::{follow_cluster as follow, follow_kinds};
use crate::{Key, Kind, Update};

/// Every Node, once.
pub async fn list_peer_nodes(servers: Servers) -> anyhow::Result<Vec<Event>> {
    let (updates, mut received) = mpsc::channel(1);
    let list = async move {
        let shared = watch::Shared::new("", None, Problems::default(), &updates, &[Kind::PeerNode]);
        watch::Watch::new(api::Api::new(servers, Kind::PeerNode, ""), &shared).list_or_give_up().await
    };
    let collect = async {
        let mut events = Vec::new();
        while let Some(update) = received.recv().await {
            if let Update::Changes(changes) = update {
                events.extend(changes);
            }
        }
        events
    };
    let (outcome, events) = tokio::join!(list, collect);
    outcome.map(|()| events)
}

/// Asks one address for one Service, as the agent's first request would. The error says what to do.
pub async fn try_listing(servers: Servers) -> anyhow::Result<()> {
    let mut api = api::Api::new(servers, Kind::Service, "");
    api.fields = None;
    let outcome = api.sample(None).await.map(drop);
    outcome.map_err(|failure| anyhow::anyhow!(api.advice(&failure)))
}

/// Runs until `updates` is closed. Failures go to `problems`, and are retried. In `state_dir` it records which
/// cluster policies are in force, and reads what the last agent recorded.
pub async fn follow_noting(
    servers: Servers,
    node_name: String,
    kinds: &[Kind],
    state_dir: Option<PathBuf>,
    problems: Problems,
    updates: Sender<Update>,
) -> anyhow::Result<()> {
    let shared = watch::Shared::new(&node_name, state_dir.as_deref(), problems, &updates, kinds);
    let watch = |kind| watch::Watch::new(api::Api::new(servers.clone(), kind, &node_name), &shared);
    let watches = kinds.iter().copied().map(|kind| async move { watch(kind).run().await });
    let want_all_nodes = async {
        servers.all_nodes.notified().await;
        shared.peer_nodes.add(Key::new(Kind::Node, "", &node_name));
        std::future::pending().await
    };
    tokio::select! {
        // Unlike `join_all`, it polls only the watch that has something to read.
        () = FuturesUnordered::from_iter(watches).collect::<()>() => {}
        () = watch(Kind::PeerNode).run_on_demand() => {}
        () = want_all_nodes => {}
        () = class_names::keep_current(&servers) => {}
        () = updates.closed() => {}
    }
    Ok(())
}
