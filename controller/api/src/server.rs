//! The agent's end of the control socket.

use std::fs::{self, File};
use std::io;
use std::marker::PhantomData;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::socket::{MAX_REQUEST_BYTES, TIMEOUT, short_path};

/// Where the answer to one request goes. Dropping it closes the connection.
pub struct Reply<T = ()>(oneshot::Sender<serde_json::Result<Vec<u8>>>, PhantomData<fn(T)>);

impl Reply {
    pub fn typed<T>(self) -> Reply<T> {
        Reply(self.0, PhantomData)
    }
}

impl<T: Serialize> Reply<T> {
    pub fn send(self, answer: &T) {
        // The client may have given up.
        let _ = self.0.send(serde_json::to_vec(answer));
    }
}

/// Makes a call of a request's line. It runs in the connection's task, since a line can be large.
type Decode<C> = fn(&str, Reply) -> Option<C>;

pub struct Listener<C> {
    socket: UnixListener,
    decode: Decode<C>,
    sender: mpsc::Sender<C>,
    calls: mpsc::Receiver<C>,
}

impl<C: Send + 'static> Listener<C> {
    /// Replaces the socket of an earlier agent, so the caller must hold the writer's lock.
    pub fn bind(state_dir: &Path, decode: Decode<C>) -> Result<Self> {
        let bind = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
            let folder = File::open(state_dir)?;
            let path = short_path(&folder);
            // If it stays, as on a read-only disk, a bind would only say that the address is in use.
            if path.symlink_metadata().is_ok() {
                fs::remove_file(&path)?;
            }
            let socket = UnixListener::bind(&path)?;
            fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
            io::Result::Ok(socket)
        };
        let socket = bind().with_context(|| {
            format!("cannot use {}: give --state-dir a writable folder", state_dir.display())
        })?;
        let (sender, calls) = mpsc::channel(1);
        Ok(Self { socket, decode, sender, calls })
    }

    /// It is cancel safe.
    pub async fn next(&mut self) -> C {
        loop {
            tokio::select! {
                Some(call) = self.calls.recv() => return call,
                accepted = self.socket.accept() => match accepted {
                    Ok((stream, _)) => {
                        tokio::spawn(timeout(TIMEOUT, serve(stream, self.decode, self.sender.clone())));
                    }
                    // Out of descriptors, most likely. Trying again at once would spin.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
            }
        }
    }
}

async fn serve<C>(mut stream: UnixStream, decode: Decode<C>, calls: mpsc::Sender<C>) -> Result<()> {
    // The socket's mode says the same, but only from a moment after it is made.
    let user = stream.peer_cred()?.uid();
    ensure!(user == 0 || user == geteuid().as_raw(), "user {user} may not ask");
    let mut line = String::new();
    BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_line(&mut line).await?;
    let (reply, answer) = oneshot::channel();
    if let Some(call) = decode(&line, Reply(reply, PhantomData)) {
        ensure!(calls.send(call).await.is_ok(), "the agent is stopping");
    }
    Ok(stream.write_all(&answer.await??).await?)
}
