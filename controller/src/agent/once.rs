//! One sync, from manifests or the snapshot, with no API server.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidegate_core::Problems;
use tidegate_core::model::Event;
use tidegate_core::{MapId, Refused, SyncReport, Tables};
use tidegate_datapath::WriterLock;
use tidegate_datapath::bpf::{self, Hooks, KernelStore, RawMap};
use tidegate_datapath::host::{self, Network};
use tidegate_kube::{Scope, manifests};
use tokio::sync::watch;

use super::devices;
use super::shared::Shared;
use super::sync::Syncer;
use crate::config::Options;
use crate::health::Health;
use crate::snapshot;

/// An empty folder among the pins. While it is there, the maps hold nothing but part of a snapshot.
const UNFINISHED: &str = "restoring";

pub enum Applied {
    Synced {
        report: Box<SyncReport>,
        bad_objects: usize,
    },
    /// Why nothing was written.
    Nothing(&'static str),
}

pub async fn run(options: Options, max_age: Duration) -> Result<Applied> {
    let pin_dir = &options.folders.pin_dir;
    bpf::check_privileges()?;
    bpf::prepare_pin_dir(pin_dir)?;
    let lock = WriterLock::try_take(pin_dir)?;
    match &options.manifests {
        Some(path) => {
            ensure!(lock.is_some(), "an agent is running on {}: stop it first", pin_dir.display());
            from_manifests(&options, path)
        }
        None if lock.is_none() => Ok(Applied::Nothing("an agent is running")),
        None if is_programmed(pin_dir)? => Ok(Applied::Nothing("the node is programmed already")),
        None => from_snapshot(options, max_age),
    }
}

fn from_manifests(options: &Options, path: &Path) -> Result<Applied> {
    let loaded =
        manifests::load_noting(path, Scope::agent(&options.proxy.node_name), &options.folders.state_dir)?;
    loaded.problems.iter().for_each(|problem| tracing::warn!("{problem}"));
    let mut syncer = adopt(options, host::follow_with_pods(options.may_have_host_routing())?)?;
    take_charge(&mut syncer)?;
    let report = sync(&mut syncer, loaded.events)?;
    let bad_objects = loaded.problems.len() + syncer.index.engine().refusals(Refused::Service).count();
    Ok(Applied::Synced { report, bad_objects })
}

fn from_snapshot(mut options: Options, max_age: Duration) -> Result<Applied> {
    let Some(mut snapshot) = snapshot::read(&mut options, max_age) else {
        return Ok(Applied::Nothing("there is no snapshot to use"));
    };
    // A snapshot does not say whether the operator has turned them off.
    options.proxy.localhost_node_ports = false;
    let (pin_dir, network) = (&options.folders.pin_dir, host::follow()?);
    let dropped = snapshot::drop_doubtful_endpoints(&mut snapshot, &network.borrow(), &options.uplinks);
    if dropped > 0 {
        tracing::info!("{dropped} endpoints in this node's pods wait for the agent");
    }
    let mut syncer = adopt(&options, network)?;
    fs::create_dir_all(pin_dir.join(UNFINISHED)).context("cannot leave a note among the pins")?;
    for failure in host::switch_on_again(&snapshot.header.sysctls, pin_dir) {
        tracing::warn!("{failure:#}");
    }
    let report = sync(&mut syncer, snapshot.events)?;
    // An interface that comes up late needs another run.
    if syncer.devices.topology().problems.is_empty() {
        remove_note(pin_dir)?;
    }
    Ok(Applied::Synced { report, bad_objects: 0 })
}

/// Whatever is in the kernel is newer than a snapshot, and may include policy.
fn is_programmed(pin_dir: &Path) -> Result<bool> {
    if pin_dir.join(UNFINISHED).exists() {
        return Ok(false);
    }
    let has_entries = |store| Tables::read(&store).ok().is_none_or(|tables| tables != Tables::default());
    // One missing pin keeps the store from opening, and says nothing of the others.
    let has_policy = |_| {
        let pin = pin_dir.join(MapId::PolicyPods.name());
        pin.exists() && !RawMap::open(&pin).is_ok_and(|pods| pods.count().is_ok_and(|count| count == 0))
    };
    Ok(!Hooks::new(pin_dir).list()?.is_empty()
        || KernelStore::open(pin_dir).map_or_else(has_policy, has_entries))
}

pub fn remove_note(pin_dir: &Path) -> Result<()> {
    devices::remove_note(pin_dir, UNFINISHED)
        .context("cannot remove the note of an unfinished `tidegate apply`")
}

fn adopt(options: &Options, network: watch::Receiver<Network>) -> Result<Syncer<'_>> {
    let (pin_dir, problems) = (&options.folders.pin_dir, Problems::default());
    let mut programs = options.prepare_programs()?;
    programs.install()?;
    let health = Arc::new(Health::new(options.proxy.sync_period));
    Syncer::adopt(options, programs, network, Shared::new(pin_dir, health, problems, None)?)
}

/// From here on the snapshot follows the maps, and is no longer their source.
pub(super) fn take_charge(syncer: &mut Syncer) -> Result<()> {
    remove_note(&syncer.options.folders.pin_dir)?;
    syncer.index.followers.start_snapshot(syncer.options)
}

fn sync(syncer: &mut Syncer, events: Vec<Event>) -> Result<Box<SyncReport>> {
    syncer.index.observe_all(events);
    syncer.reconcile()?;
    while syncer.writer.is_running() {
        syncer.reconcile()?;
    }
    ensure!(syncer.is_complete(), "the node is only partly programmed, for the reasons above");
    Ok(Box::new(syncer.writer.last_report().clone()))
}
