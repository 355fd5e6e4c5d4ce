//! Answers `explain` and `plan` from an excerpt of the agent's state, and changes nothing.

mod test_run;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tidegate_core::model::Event;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::Options;
use super::control::{self, Call};
use super::errands::Courier;
use super::sync::Syncer;
use crate::refusals::refusals;
use crate::what_if::{
    Change, Destination, Forecast, Inquiry, Places, Question, Simulation, StandIns, affected, destination,
    service_at,
};
use tidegate_datapath::bpf::{Connection, FlowTable, return_freed_memory};
use tidegate_kube::{Key, Placement, cluster, printable};

/// One question at a time, which bounds the memory that they take.
static TURN: Semaphore = Semaphore::const_new(1);
const LONGEST_QUEUE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    Explain(Question),
    Plan(Change),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply<T> {
    Done(T),
    Failed(String),
    Busy,
}

impl<T> From<Result<T>> for Reply<T> {
    fn from(result: Result<T>) -> Self {
        result.map_or_else(|error| Self::Failed(format!("{error:#}")), Self::Done)
    }
}

pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: Request) -> Result<T> {
    let started = Instant::now();
    while started.elapsed() < LONGEST_QUEUE {
        match control::ask(state_dir, control::Request::WhatIf(request.clone()))? {
            Reply::Done(answer) => return Ok(answer),
            Reply::Failed(reason) => bail!("{}", printable(&reason)),
            Reply::Busy => std::thread::sleep(Duration::from_millis(50)),
        }
    }
    bail!("the agent is busy with a large change or with other questions; try again")
}

/// The sync loop pays for the local rulings and the test runs, which must be of one moment, and for the excerpt.
/// The rest goes on beside it.
pub(super) fn answer(syncer: &mut Syncer, request: Request, call: Call) {
    if !syncer.has_listed {
        let reason = "the agent has not yet listed every resource; see `tidegate status`";
        return call.answer(&Reply::<()>::Failed(reason.into()));
    }
    // Between two parts of a sync, the engine knows Services that the maps do not have yet.
    let (false, Ok(turn)) = (syncer.is_under_way(), TURN.try_acquire()) else {
        return call.answer(&Reply::<()>::Busy);
    };
    let places = places(syncer);
    let work: Box<dyn FnOnce() + Send> = match request {
        Request::Explain(question) => {
            let kernel = test_run::check(syncer, &places, &question);
            let inquiry = Inquiry::begin(&syncer.engine, places, question);
            Box::new(move || {
                let explain = || {
                    let kernel = Some(kernel?);
                    Ok(crate::what_if::Answer { kernel, ..inquiry?.finish()? })
                };
                call.answer(&Reply::from(explain()));
            })
        }
        Request::Plan(change) => {
            let (options, courier) = (syncer.options.clone(), syncer.errands.courier());
            Box::new(move || call.answer(&Reply::from(plan(&courier, places, &change, &options))))
        }
    };
    tokio::task::spawn_blocking(move || {
        work();
        return_freed_memory();
        drop(turn);
    });
}

fn places(syncer: &Syncer) -> Places {
    let here = Placement {
        node_addresses: syncer.topology.node_addresses.iter().copied().collect(),
        ..Placement::default()
    };
    let pods = syncer.engine.local_pods().map(|(_, name, _)| (name.clone(), here.clone()));
    Places { pods: pods.collect(), is_live: true, ..Places::default() }
}

fn plan(courier: &Courier, places: Places, change: &Change, options: &Options) -> Result<Forecast> {
    let (mut loaded, deletions) = change.read(&options.proxy.node_name)?;
    let mut notes = Vec::new();
    let count = loaded.events.len();
    loaded.events.retain(|event| !matches!(event, Event::Pod(name, _) if name.name.contains('/')));
    if loaded.events.len() < count {
        notes.push("Workloads are left out: a running agent knows only their pods.".into());
    }
    let mut flows = Vec::new();
    FlowTable::open(&options.folders.pin_dir)?.visit(|flow| flows.extend(flow.pod.map(|_| flow)))?;
    let peers = BTreeSet::from_iter(flows.iter().map(Connection::peer));
    let destinations = BTreeSet::from_iter(flows.iter().filter_map(destination));
    let removals = Vec::from_iter(deletions.iter().map(Key::removal));
    let mut stand_ins = StandIns::new(&options.proxy.cluster_cidrs);
    let (excerpt, services, mut loaded) = courier.fetch(move |engine| {
        stand_ins.give_addresses(&mut loaded, Some(engine))?;
        let events = [&loaded.skipped[..], &loaded.events, &removals].concat();
        let excerpt =
            engine.excerpt_for_change(&events, peers.iter().filter_map(|peer| engine.pod_at(*peer)));
        let named = |asked: Destination| Some((asked, service_at(engine, asked)?));
        anyhow::Ok((excerpt, BTreeMap::from_iter(destinations.into_iter().filter_map(named)), loaded))
    })??;
    let mut before = Simulation::of(excerpt, places);
    loaded.events.iter_mut().for_each(|event| options.narrow(event));
    // Until a policy names some, the agent does not watch them.
    if loaded.events.iter().any(cluster::has_node_peer)
        && let Some(servers) = Handle::current().block_on(options.api_servers())?
    {
        let nodes = cluster::list_peer_nodes(servers);
        before.observe(Handle::current().block_on(nodes).context("the change has a node peer")?);
    }
    // Writes that the agent or the excerpt still owes are not the change's.
    before.sync()?;

    let mut after = before.clone();
    after.observe(loaded.skipped.into_iter().chain(loaded.events));
    for key in deletions {
        let counts = after.engine.counts();
        after.observe([key.removal()]);
        ensure!(after.engine.counts() != counts, "--delete: the agent uses no {key}");
    }
    let report = after.sync()?;
    let mut problems: Vec<_> = loaded.problems.into_iter().map(|problem| problem.message).collect();
    let known: Vec<_> = refusals(&before.engine).collect();
    problems.extend(refusals(&after.engine).filter(|new| !known.contains(new)));

    let keeps_connections = options.policy.keep_connections;
    let connections = affected([&mut before, &mut after], flows, &services, keeps_connections, &mut notes)?;
    Ok(Forecast { notes, problems, ..Forecast::new(&report, Some(connections)) })
}
