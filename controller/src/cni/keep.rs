//! Keeps the gate in the node's chain, which its owner may write anew at any time.

use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::Api;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use serde_json::Value;
use tidegate_core::text::printable;
use tidegate_datapath::WriterLock;
use tidegate_kube::cluster::Servers;
use tokio::time::{sleep, timeout};

use super::install::Folders;

/// For what inotify does not report, such as the target of a link, and for a write that failed.
const PERIOD_MILLISECONDS: u16 = 2000;
const LOCK_RETRY: Duration = Duration::from_millis(100);

/// The chart names the file in the environment, which an older image passes over.
pub(crate) const REPORT_VARIABLE: &str = "TIDEGATE_GATE_REPORT";
const HOLDING: &str = "the gate is in ";

/// Says in the log, and in a file for `tidegate probe`, whether new pods are held.
struct Report<'a> {
    file: Option<&'a Path>,
    said: String,
}

impl Report<'_> {
    fn update(&mut self, gated: &Result<PathBuf>) -> Result<()> {
        let state = printable(&match gated {
            Ok(file) => format!("{HOLDING}{}", file.display()),
            Err(error) => format!("new pods are not held: {error:#}"),
        });
        if state != self.said {
            eprintln!("{state}");
            let write = |file| fs::write(file, &state).with_context(|| format!("cannot write {file:?}"));
            self.file.into_iter().try_for_each(write)?;
            self.said = state;
        }
        Ok(())
    }
}

pub(crate) fn check_report(file: &Path) -> Result<()> {
    let state =
        fs::read_to_string(file).context("new pods may not be held: the gate's keeper has not started")?;
    ensure!(state.starts_with(HOLDING), state);
    Ok(())
}

/// Ends only if it cannot begin.
pub async fn keep(folders: &Folders, gate: &Value) -> Result<()> {
    keep_and_report(folders, gate, None).await
}

pub(crate) async fn keep_and_report(folders: &Folders, gate: &Value, file: Option<&Path>) -> Result<()> {
    let mut report = Report { file, said: String::new() };
    // In a rollout, two keepers with different settings would undo each other's work.
    let _lock = loop {
        match WriterLock::try_take(&folders.conf_dir)? {
            Some(lock) => break lock,
            // The other ends only once this pod is ready.
            None => report.update(&folders.find_gate())?,
        }
        sleep(LOCK_RETRY).await;
    };
    let inotify = Arc::new(Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?);
    let changes = AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_MOVE | AddWatchFlags::IN_DELETE;
    inotify.add_watch(&folders.conf_dir, changes)?;
    folders.copy_plugin()?;
    loop {
        let plugin = if folders.plugin().exists() { Ok(()) } else { folders.copy_plugin() };
        let outcome = plugin.and_then(|()| folders.add_gate(gate));
        report.update(&outcome)?;
        if outcome.is_err() {
            // A draft that fails is news too, and must not make this spin.
            sleep(LOCK_RETRY).await;
        }
        let inotify = inotify.clone();
        let wait = move || {
            let _ = poll(&mut [PollFd::new(inotify.as_fd(), PollFlags::POLLIN)], PERIOD_MILLISECONDS);
            while inotify.read_events().is_ok() {}
        };
        tokio::task::spawn_blocking(wait).await?;
    }
}

/// Whether the DaemonSet still has a container that keeps the gate. Each address gets one try.
pub async fn is_still_wanted(servers: &Servers, namespace: &str, name: &str) -> Result<bool> {
    let keeps_gate = |set: DaemonSet| {
        let containers =
            set.spec.and_then(|spec| spec.template.spec).into_iter().flat_map(|pod| pod.containers);
        let mut arguments = containers.flat_map(|container| container.args).flatten();
        set.metadata.deletion_timestamp.is_none() && arguments.any(|argument| argument == "install-cni")
    };
    let ask = async |client| match Api::namespaced(client, namespace).get(name).await {
        Ok(set) => Ok(keeps_gate(set)),
        // An uninstall takes the account and its rights along with the DaemonSet.
        Err(kube::Error::Api(status)) if matches!(status.code, 401 | 403 | 404) => Ok(false),
        Err(error) => Err(error),
    };
    let questions = futures::future::select_ok(servers.every_client().map(|client| Box::pin(ask(client))));
    match timeout(servers.longest_silence, questions).await {
        Ok(answer) => Ok(answer?.0),
        Err(_) => bail!("the API server does not answer"),
    }
}
