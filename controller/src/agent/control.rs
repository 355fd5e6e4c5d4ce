//! The control socket, over which commands ask a running agent: one line in, one JSON value out.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

pub const SOCKET: &str = "control.sock";
/// `plan` sends the manifests of a change.
pub const MAX_REQUEST_BYTES: u64 = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum Request {
    Admit(super::gate::Sandbox),
    Status,
    Services,
    Policies,
    Names { of: Vec<super::names::Thing> },
    Verdicts(super::Poll),
    WhatIf(super::what_if::Request),
}

pub struct Call {
    pub request: Request,
    reply: oneshot::Sender<serde_json::Result<Vec<u8>>>,
}

impl Call {
    pub fn answer(self, value: &impl Serialize) {
        // The caller may have given up.
        let _ = self.reply.send(serde_json::to_vec(value));
    }
}

pub struct Listener {
    socket: UnixListener,
    sender: mpsc::Sender<Call>,
    calls: mpsc::Receiver<Call>,
}

impl Listener {
    /// Replaces the socket of an earlier agent, so the caller must hold the writer's lock.
    pub fn bind(state_dir: &Path) -> Result<Self> {
        let bind = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
            let folder = File::open(state_dir)?;
            let path = short_path(&folder);
            // If it stays, as on a read-only disk, a bind would only say that the address is in use.
            tidegate_datapath::bpf::remove_if_present(&path)?;
            let socket = UnixListener::bind(&path)?;
            fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
            io::Result::Ok(socket)
        };
        let socket = bind().with_context(|| {
            format!("cannot use {}: give --state-dir a writable folder", state_dir.display())
        })?;
        let (sender, calls) = mpsc::channel(1);
        Ok(Self { socket, sender, calls })
    }

    pub async fn next(&mut self) -> Call {
        loop {
            tokio::select! {
                Some(call) = self.calls.recv() => return call,
                accepted = self.socket.accept() => match accepted {
                    Ok((stream, _)) => drop(tokio::spawn(timeout(TIMEOUT, converse(stream, self.sender.clone())))),
                    // Out of descriptors, most likely. Trying again at once would spin.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
            }
        }
    }
}

async fn converse(mut stream: UnixStream, calls: mpsc::Sender<Call>) -> Result<()> {
    // The socket's mode says the same, but only from a moment after it is made.
    let user = stream.peer_cred()?.uid();
    ensure!(user == 0 || user == geteuid().as_raw(), "user {user} may not ask");
    let mut line = String::new();
    BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_line(&mut line).await?;
    let (reply, answer) = oneshot::channel();
    calls.send(Call { request: serde_json::from_str(&line)?, reply }).await?;
    Ok(stream.write_all(&answer.await??).await?)
}

pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: Request) -> Result<T> {
    let connected =
        File::open(state_dir).and_then(|folder| std::os::unix::net::UnixStream::connect(short_path(&folder)));
    let mut stream = connected.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => anyhow!("only root may ask the agent: run this with sudo"),
        _ => anyhow!(
            "no agent answers in {} ({error}): start `tidegate agent`, or pass its --state-dir",
            state_dir.display()
        ),
    })?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    writeln!(stream, "{}", serde_json::to_string(&request)?)?;
    serde_json::from_reader(io::BufReader::new(stream))
        .context("the agent gave no answer that this version understands")
}

/// A socket's address holds only 108 bytes, and a folder's path may be longer.
fn short_path(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into()
}
