//! `--keep` and `--clean`. The lab ends with the process that made it, so one process stays behind.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, Sender};
use std::{env, mem, thread};

use anyhow::{Context, Result, bail};
use nix::unistd::{dup2_stderr, dup2_stdout, setsid};

use super::show::Demo;

/// A connection to this socket ends the demo, and is closed once that is done.
const SOCKET: &str = "stop";

fn folder() -> PathBuf {
    env::temp_dir().join("tidegate-demo")
}

/// Starts the process that stays, and returns when it has nothing more to say.
pub fn start(binary: &Path) -> Result<()> {
    let folder = folder();
    // Ctrl-C reaches the other process too. This one waits for it, and then removes the folder.
    ctrlc::set_handler(|| ())?;
    match DirBuilder::new().mode(0o700).create(&folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("a demo is already kept in {}: remove it with `cargo xtask demo --clean`", folder.display())
        }
        created => created.with_context(|| format!("cannot create {}", folder.display()))?,
    }
    let mut holder = Command::new(env::current_exe()?);
    holder.args(["demo", "--hold"]).arg(&folder).env("TMPDIR", &folder).env("TIDEGATE_BIN", binary);
    let mut holder = holder.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    io::copy(&mut holder.stdout.take().context("no pipe")?, &mut io::stdout())?;
    if !folder.join(SOCKET).exists() {
        holder.wait()?;
        fs::remove_dir_all(&folder)?;
        bail!("the demo did not finish, so nothing is kept");
    }
    Ok(())
}

/// Leaves the terminal, and waits for `--clean` or a signal.
pub fn hold(folder: &Path, demo: &Demo, stop: Sender<()>, stopped: &Receiver<()>) -> Result<()> {
    demo.suggest_commands();
    setsid()?;
    let listener = UnixListener::bind(folder.join(SOCKET))?;
    thread::spawn(move || {
        // Only the end of the process closes the connection.
        mem::forget(listener.accept());
        stop.send(())
    });
    let nowhere = File::options().write(true).open("/dev/null")?;
    dup2_stderr(&nowhere)?;
    dup2_stdout(&nowhere)?;
    Ok(stopped.recv()?)
}

pub fn clean() -> Result<()> {
    let folder = folder();
    if !folder.exists() {
        println!("No demo is kept.");
        return Ok(());
    }
    // If nobody listens, the process has died and taken all but its files along.
    if let Ok(mut holder) = UnixStream::connect(folder.join(SOCKET)) {
        io::copy(&mut holder, &mut io::sink())?;
    }
    fs::remove_dir_all(&folder).with_context(|| format!("cannot remove {}", folder.display()))?;
    println!("The demo is gone.");
    Ok(())
}
