//! A socket for kubelet's probes. Two agents on a node share its ports, but each pod has its own files.

use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidegate_datapath::bpf::remove_if_present;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;

use super::Health;

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Probe {
    /// The sync loop is not stuck
    Live,
    /// The node is programmed, or the agent is a standby that could take over
    Ready,
}

/// Tells each caller the names of the probes that pass.
pub fn serve(path: &Path, health: Arc<Health>) -> Result<()> {
    // A container that restarts finds the last one's socket.
    let is_old = path.metadata().is_ok_and(|found| found.file_type().is_socket());
    let listener = (if is_old { remove_if_present(path) } else { Ok(()) })
        .and_then(|()| UnixListener::bind(path))
        .with_context(|| format!("--probe-socket: cannot listen on {}", path.display()))?;
    tokio::spawn(async move {
        loop {
            let Ok((mut caller, _)) = listener.accept().await else {
                // Out of descriptors, most likely. Trying again at once would spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let live = if health.loop_turns() { "live" } else { "stuck" };
            let ready = if health.is_ready() || health.can_take_over() { "ready" } else { "starting" };
            let _ = caller.write_all(format!("{live} {ready}\n").as_bytes()).await;
        }
    });
    Ok(())
}

pub fn ask(path: &Path, probe: Probe) -> Result<()> {
    let read = || {
        let (mut stream, mut answer) = (std::os::unix::net::UnixStream::connect(path)?, String::new());
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.read_to_string(&mut answer).map(|_| answer)
    };
    let answer = read().with_context(|| format!("no agent answers on {}", path.display()))?;
    let (wanted, otherwise) = match probe {
        Probe::Live => ("live", "the sync loop is stuck"),
        Probe::Ready => ("ready", "the agent has not finished its first list and sync: see its log"),
    };
    ensure!(answer.split_whitespace().any(|word| word == wanted), otherwise);
    Ok(())
}
