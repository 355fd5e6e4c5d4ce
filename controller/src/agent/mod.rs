//! The agent: follows the sources, and keeps hooks and maps in step with them.

pub mod apply;
mod attach;
pub mod control;
mod duty;
mod enforcement;
mod errands;
pub mod flows;
mod follow;
pub mod gate;
mod lock;
mod map_options;
pub mod names;
mod next_hops;
mod node_ports;
pub(crate) mod older_flows;
mod options;
pub(crate) mod path;
pub mod policies;
mod policy_options;
pub mod probe;
mod queue;
mod quota_options;
mod repair;
mod router;
mod settings;
mod shaping;
pub(crate) mod sharing;
mod snapshot;
mod standby;
mod sweep;
mod sync;
mod taint;
mod tenants;
pub(crate) mod veths;
pub mod view;
pub mod what_if;
pub(crate) mod xdp;

use std::sync::Arc;

use anyhow::{Context, Result};
pub use duty::Duty;
pub use follow::{News, Poll};
pub use lock::WriterLock;
pub use options::{DEFAULT_PIN_DIR, DEFAULT_STATE_DIR, Folders, Options, XdpMode};
use queue::QueueMetrics;
pub use settings::{parse_duration, parse_switch};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::http::{self, Health, Metrics, Server, Wildcard};
use tidegate_core::Problems;
use tidegate_datapath::bpf::{Counters, FlowTable};
use tidegate_datapath::host;
use tidegate_kube::{Update, cluster, manifests};

/// How many updates may be on their way to the queue.
const BACKLOG: usize = 256;

/// What the sync loop tells the rest of the agent.
#[derive(Clone)]
struct Shared {
    metrics: Arc<Metrics>,
    health: Arc<Health>,
    problems: Problems,
    queue_metrics: QueueMetrics,
    /// `None` with manifests.
    api: Option<cluster::Servers>,
}

/// Runs until a signal or a fatal error. Either way maps and hooks stay.
pub async fn run(options: Options) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let pin_dir = &options.folders.pin_dir;
    let health = Arc::new(Health::new(options.proxy.sync_period));
    options.probe_socket.iter().try_for_each(|path| probe::serve(path, health.clone()))?;
    // A Node object is optional among manifests.
    health.set_node_eligible(options.manifests.is_some());
    let (problems, api, mut tasks) = (Problems::default(), options.api_servers().await?, JoinSet::new());
    // The sources list while the kernel verifies the programs.
    let mut updates = start_source(&options, api.as_ref(), (&health, &problems), &mut tasks);
    let mut programs = options.prepare_programs()?;

    let metrics = Arc::new(Metrics::new(Counters::open(pin_dir)?, problems.clone())?);
    let queue_metrics = QueueMetrics::new()?;
    queue_metrics.collectors().into_iter().try_for_each(|collector| metrics.register(collector))?;
    api.iter().try_for_each(|api| metrics.register(Box::new(api.contact.clone())))?;
    let shared = Shared { metrics, health, problems, queue_metrics, api };
    let _servers = start_servers(&options, &shared);
    let network = host::follow()?;

    let write = async {
        let (_lock, backlog) = standby::wait_for_lock(pin_dir, &mut updates, &shared.health).await?;
        programs.install()?;
        shared.problems.set("conntrack limits", options.set_conntrack_limits());
        shared.metrics.fill.installed(pin_dir)?;
        let mut chores = JoinSet::new();
        if options.debug_events {
            chores.spawn_blocking(programs.relay_debug_events()?);
        }
        let control = control::Listener::bind(&options.folders.state_dir)?;
        let (flows, state_dir) = (FlowTable::open(pin_dir)?, options.folders.state_dir.clone());
        chores.spawn(sweep::keep_sweeping(flows, state_dir, options.check_period, shared.metrics.clone()));
        chores.spawn(older_flows::keep_sweeping(pin_dir.clone(), options.check_period));
        chores.spawn(next_hops::keep_probing(programs.next_hops()?, options.check_period));
        let syncer = sync::Syncer::adopt(&options, programs, network, shared)?;
        tokio::select! {
            Some(ended) = chores.join_next() => ended.context("a task of the agent panicked")?,
            failed = syncer.run(backlog, updates, control) => failed,
        }
    };
    tokio::select! {
        biased;
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        Some(ended) = tasks.join_next() => return ended.context("a task of the agent panicked")?,
        failed = write => return failed,
    }
    tracing::info!("stopping; the kernel carries on until `tidegate cleanup`");
    Ok(())
}

fn start_servers(Options { proxy, .. }: &Options, shared: &Shared) -> [Option<Server>; 2] {
    let metrics = http::metrics_routes(shared.metrics.clone(), proxy.mode.name(), &proxy.configz());
    let health = http::health_routes(shared.health.clone(), &shared.metrics);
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
    let (sender, receiver) = mpsc::channel(BACKLOG);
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
