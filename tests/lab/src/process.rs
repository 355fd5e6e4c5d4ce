//! Child processes.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Long enough for a machine that is busy with other work.
pub(crate) const DEADLINE: Duration = Duration::from_secs(60);

/// Repeats `attempt` until it succeeds. After a generous deadline, returns its last error.
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed() > DEADLINE => return Err(error.context("gave up waiting")),
            Err(_) => thread::sleep(Duration::from_millis(20)),
        }
    }
}

/// A program from [`crate::Netns::command`] that runs until it is dropped or this process dies.
pub struct Daemon {
    child: Child,
    log: PathBuf,
    /// Keeps alive the thread whose end kills the child.
    _parent: mpsc::Sender<()>,
}

impl Daemon {
    /// Its output is added to the file `log`.
    pub fn start(mut command: Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        // In a group of its own it does not get the terminal's Ctrl-C, and its owner can end it in order.
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).process_group(0);
        let (started, child) = mpsc::channel();
        let (parent, dropped) = mpsc::channel::<()>();
        thread::spawn(move || {
            let _ = started.send(command.spawn().with_context(|| format!("cannot run {command:?}")));
            let _ = dropped.recv();
        });
        Ok(Self { child: child.recv()??, log: log.into(), _parent: parent })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits until `ready` succeeds. Fails at once, with the end of the log, if the program ends.
    pub fn wait_until(&mut self, mut ready: impl FnMut() -> Result<()>) -> Result<()> {
        let ended = eventually(|| match self.child.try_wait()? {
            Some(status) => Ok(Some(status)),
            None => ready().map(|()| None),
        });
        match ended {
            Ok(None) => Ok(()),
            Ok(Some(status)) => bail!("it ended with {status}:\n{}", log_tail(&self.log)),
            Err(error) => bail!("{error:#}:\n{}", log_tail(&self.log)),
        }
    }

    pub(crate) fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.child.id().try_into()?), signal)?)
    }

    /// Waits for the program to end by itself.
    pub fn wait(mut self) -> Result<ExitStatus> {
        eventually(|| self.child.try_wait()?.context("it is still running"))
    }

    /// Sends SIGTERM and waits.
    pub fn stop(mut self) -> Result<ExitStatus> {
        if self.child.try_wait()?.is_none() {
            self.signal(Signal::SIGTERM)?;
        }
        self.wait()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn log_tail(log: &Path) -> String {
    let text = fs::read_to_string(log).unwrap_or_default();
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(30)..].join("\n")
}

/// Runs a command to its end and returns what it printed. A failure carries its error output.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    // CNI plugins complain on their standard output.
    let errors =
        String::from_utf8_lossy(if output.stderr.is_empty() { &output.stdout } else { &output.stderr });
    ensure!(output.status.success(), "{command:?} ended with {}: {}", output.status, errors.trim());
    Ok(String::from_utf8(output.stdout)?)
}

/// Like [`output_of`], with `input` as the command's standard input.
pub fn output_for(command: &mut Command, input: &str) -> Result<String> {
    let mut file = tempfile::tempfile()?;
    file.write_all(input.as_bytes())?;
    file.rewind()?;
    output_of(command.stdin(file))
}

/// A path by which other processes can reach what this one holds open.
pub(crate) fn shared_path(fd: BorrowedFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), fd.as_raw_fd()).into()
}

/// Namespaces belong to a thread, so whatever changes them gets one of its own.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
