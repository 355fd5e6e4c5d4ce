//! Answers `plan` from an excerpt of the engine, one question at a time, and changes nothing.

use anyhow::{Context, Result};
use serde::Serialize;
use tidegate_api::command::Attempt;
use tidegate_api::history::History;
use tidegate_api::plan::{Change, Forecast};
use tidegate_api::server::Reply;
use tidegate_datapath::bpf::{FlowTable, return_freed_memory};
use tidegate_explain::{Places, Proposal};
use tidegate_kube::cluster;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::places::places;
use crate::agent::engine_reader::EngineReader;
use crate::agent::index::narrow;
use crate::agent::sync::Syncer;
use crate::config::Options;

/// One question at a time, which bounds the memory that they take.
static TURN: Semaphore = Semaphore::const_new(1);

/// Without a `period` in seconds, it judges only open connections.
pub fn plan(
    syncer: &mut Syncer,
    reader: EngineReader,
    (change, namespace, period): (Change, Option<String>, Option<u64>),
    reply: Reply<Attempt<Forecast>>,
) {
    attempt(syncer, reply, |syncer, places| {
        let (options, historian) = (syncer.options.clone(), syncer.index.followers.historian.clone());
        let history =
            move || historian.zip(period).map(|(historian, period)| historian.read(period)).transpose();
        move || forecast(&reader, places, (&change, &namespace.unwrap_or_default()), history, &options)
    });
}

pub fn history(syncer: &mut Syncer, seconds: u64, reply: Reply<Attempt<History>>) {
    attempt(syncer, reply, |syncer, _| {
        let historian = syncer.index.followers.historian.clone();
        move || historian.context("an agent with --only services keeps no history")?.read(seconds)
    });
}

/// `begin` runs on the sync loop, and the work that it returns on another thread.
pub(super) fn attempt<T: Serialize + 'static, Work: FnOnce() -> Result<T> + Send + 'static>(
    syncer: &mut Syncer,
    reply: Reply<Attempt<T>>,
    begin: impl FnOnce(&mut Syncer, Places) -> Work,
) {
    if !syncer.index.has_listed() {
        let reason = "the agent has not yet listed every resource; see `tidegate status`";
        return reply.send(&Attempt::Failed(reason.into()));
    }
    // Between two parts of a sync, the engine knows Services that the maps do not have yet.
    let (false, Ok(turn)) = (syncer.writer.is_running(), TURN.try_acquire()) else {
        return reply.send(&Attempt::Busy);
    };
    let places = places(syncer);
    let work = begin(syncer, places);
    tokio::task::spawn_blocking(move || {
        reply.send(&work().into());
        return_freed_memory();
        drop(turn);
    });
}

fn forecast(
    reader: &EngineReader,
    places: Places,
    change: (&Change, &str),
    history: impl FnOnce() -> Result<Option<History>>,
    options: &Options,
) -> Result<Forecast> {
    let proposal = Proposal::new(change, &options.proxy.node_name, history, || {
        let mut flows = Vec::new();
        FlowTable::open(&options.folders.pin_dir)?.visit(|flow| flows.extend(flow.pod.map(|_| flow)))?;
        Ok(flows)
    })?;
    let pod_ranges = options.proxy.cluster_cidrs.clone();
    let mut plan = reader.read(move |engine| proposal.excerpt(engine, places, &pod_ranges))??;
    plan.events().iter_mut().for_each(|event| narrow(options, event));
    // The agent watches other nodes only while a policy names some.
    let mut nodes = Vec::new();
    if plan.events().iter().any(cluster::has_node_peer)
        && let Some(servers) = Handle::current().block_on(options.api_servers())?
    {
        nodes = Handle::current()
            .block_on(cluster::list_peer_nodes(servers))
            .context("the change has a node peer")?;
    }
    plan.finish(nodes, options.policy.keep_connections)
}
