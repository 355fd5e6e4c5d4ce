//! The agent: follows the sources, and keeps hooks and maps in step with them.
//!
//! A change comes through the [`inbox`] to the [`event_loop`], which hands it to [`sync`]. That enters it in the
//! [`index`], hooks any new [`devices`], and has the [`writer`] plan and apply it.

mod devices;
mod direct_return;
mod enforcement;
mod engine_reader;
mod event_loop;
mod historian;
mod inbox;
pub(crate) mod index;
pub(crate) mod once;
mod resolvers;
mod serve;
mod shared;
mod standby;
mod sync;
mod tasks;
mod writer;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use tidegate_api::command::Call;
use tidegate_api::server::Listener;
use tidegate_core::Problems;
use tidegate_datapath::bpf::{Dns, FlowTable};
use tidegate_datapath::host;
use tidegate_kube::{Update, cluster, manifests};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use self::historian::Historian;
use self::shared::Shared;
use self::sync::Syncer;
use self::tasks::{balancing, flow_sweep, next_hops, taint};
use crate::health::{self, Health};
use crate::http::{Server, Wildcard};
use crate::metrics;
pub use crate::released::agent::*;

/// How many updates may be on their way to the queue.
const UPDATES_IN_FLIGHT: usize = 256;

/// Runs until a signal or a fatal error. Either way maps and hooks stay.
pub async fn run(options: Options) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let pin_dir = &options.folders.pin_dir;
    let health = Arc::new(Health::new(options.proxy.sync_period));
    options.probe_socket.iter().try_for_each(|path| health::probe::serve(path, health.clone()))?;
    // A Node object is optional among manifests.
    health.set_node_eligible(options.manifests.is_some());
    let (problems, api, mut sources) = (Problems::default(), options.api_servers().await?, JoinSet::new());
    // The sources list while the kernel verifies the programs.
    let updates = start_source(&options, api.as_ref(), (&health, &problems), &mut sources);
    let mut programs = options.prepare_programs()?;

    let shared = Shared::new(pin_dir, health, problems, api)?;
    let _servers = start_servers(&options, &shared);
    let network = host::follow_with_pods(options.may_have_host_routing())?;

    let write = async {
        let (_lock, inbox) = standby::wait_for_lock(pin_dir, updates, &shared).await?;
        programs.install()?;
        shared.problems.set("conntrack limits", options.set_conntrack_limits());
        shared.metrics.fill.installed(pin_dir)?;
        let mut tasks = JoinSet::new();
        if options.debug_events {
            tasks.spawn_blocking(programs.relay_debug_events()?);
        }
        let control = Listener::bind(&options.folders.state_dir, Call::decode)?;
        let (reads, period) = (engine_reader::Reads::default(), options.check_period);
        // An agent that enforces no policy knows no pods.
        let keeps_history = options.only != Some(Duty::Services);
        let history =
            keeps_history.then(|| Historian::start(&options, reads.reader(), shared.clone())).transpose()?;
        let (flows, historian) = (FlowTable::open(pin_dir)?, history.as_ref().map(|it| it.0.clone()));
        tasks.spawn(flow_sweep::keep_sweeping(
            (flows, Dns::open(pin_dir)?),
            reads.reader(),
            historian.clone(),
            period,
            shared.metrics.clone(),
        ));
        tasks.spawn(balancing::keep_checking(pin_dir.clone(), period, shared.problems.clone()));
        tasks.spawn(devices::keep_sweeping_older_flows(pin_dir.clone(), period));
        tasks.spawn(next_hops::keep_probing(programs.next_hops()?, period));
        let mut syncer = Syncer::adopt(&options, programs, network, shared)?;
        once::take_charge(&mut syncer)?;
        syncer.index.followers.historian = historian;
        tokio::select! {
            Some(ended) = tasks.join_next() => ended.context("a task of the agent panicked")?,
            failed = event_loop::run(syncer, inbox, control, reads) => failed,
        }
    };
    tokio::select! {
        biased;
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        Some(ended) = sources.join_next() => return ended.context("a task of the agent panicked")?,
        failed = write => return failed,
    }
    tracing::info!("stopping; the kernel carries on until `tidegate cleanup`");
    Ok(())
}

fn start_servers(Options { proxy, .. }: &Options, shared: &Shared) -> [Option<Server>; 2] {
    let metrics = metrics::routes(shared.metrics.clone(), proxy.mode.name(), &proxy.configz());
    let health = health::routes(shared.health.clone(), &shared.metrics);
    [("metrics", proxy.metrics_address, metrics), ("health", proxy.health_address, health)].map(
        |(purpose, address, routes)| {
            let problems = shared.problems.clone();
            Some(Server::start(purpose.into(), address?, Wildcard::BothFamilies, routes, problems))
        },
    )
}

fn start_source(
    options: &Options,
    api: Option<&cluster::Servers>,
    (health, problems): (&Arc<Health>, &Problems),
    tasks: &mut JoinSet<Result<()>>,
) -> mpsc::Receiver<Update> {
    let (sender, receiver) = mpsc::channel(UPDATES_IN_FLIGHT);
    let (node_name, state_dir) = (options.proxy.node_name.clone(), Some(options.folders.state_dir.clone()));
    if let Some(path) = &options.manifests {
        tasks.spawn(manifests::follow_noting(path.clone(), node_name, state_dir, problems.clone(), sender));
    } else if let Some(api) = api {
        if let Some(key) = options.startup_taint.clone() {
            let (health, problems) = (health.clone(), problems.clone());
            tokio::spawn(taint::remove_when_ready(api.clone(), node_name.clone(), key, health, problems));
        }
        tasks.spawn(cluster::follow_noting(
            api.clone(),
            node_name,
            options.followed_kinds(),
            state_dir,
            problems.clone(),
            sender,
        ));
    }
    receiver
}

/// Removes what agents have noted among the pins.
pub(crate) fn remove_notes(pin_dir: &Path) -> Result<()> {
    once::remove_note(pin_dir)?;
    index::remove_sandbox_notes(pin_dir).context("cannot remove the notes about sandboxes")?;
    devices::remove_notes(pin_dir)
}
