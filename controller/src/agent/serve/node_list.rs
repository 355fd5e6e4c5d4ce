//! Lists the cluster's Nodes for a question that needs them, away from the sync loop.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use tidegate_core::model::{Event, Text};
use tidegate_kube::cluster;
use tokio::runtime::Handle;

use crate::config::Options;

/// Long enough for the client to ask again, and short enough to be current.
const KEPT_FOR: Duration = Duration::from_secs(5);

type Addresses = Arc<[(Text, Vec<IpAddr>)]>;

enum State {
    Idle,
    Listing,
    Listed(Result<Addresses, String>),
}

static STATE: Mutex<State> = Mutex::new(State::Idle);

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `None` while the list is under way. The first call starts it.
pub fn poll(options: &Options) -> Option<Result<Addresses, String>> {
    let mut current = state();
    match &*current {
        State::Listed(outcome) => return Some(outcome.clone()),
        State::Listing => return None,
        State::Idle => *current = State::Listing,
    }
    let options = options.clone();
    tokio::spawn(async move {
        let listed = tokio::task::spawn_blocking(move || Handle::current().block_on(list(&options))).await;
        let outcome = listed.unwrap_or_else(|error| Err(error.into()));
        *state() =
            State::Listed(outcome.map_err(|error| format!("the answer depends on the Nodes: {error:#}")));
        tokio::time::sleep(KEPT_FOR).await;
        *state() = State::Idle;
    });
    None
}

async fn list(options: &Options) -> Result<Addresses> {
    let Some(servers) = options.api_servers().await? else { return Ok(Addresses::default()) };
    let addresses = |event| match event {
        Event::PeerNode(name, Some(node)) => Some((name, node.addresses)),
        _ => None,
    };
    Ok(cluster::list_peer_nodes(servers).await?.into_iter().filter_map(addresses).collect())
}
