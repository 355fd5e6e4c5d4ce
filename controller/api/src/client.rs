//! The asking end of the control socket.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_core::text::printable;

use crate::VERSION;
use crate::command::{Attempt, Command, GET_VERSION};
use crate::socket::{MAX_REQUEST_BYTES, TIMEOUT, short_path};

const BUSY_TIMEOUT: Duration = Duration::from_secs(60);
const BUSY_RETRY: Duration = Duration::from_millis(50);
const NOT_UNDERSTOOD: &str = "the agent gave no answer that this version understands";

/// It connects anew for each request.
#[derive(Clone)]
pub struct Client {
    state_dir: PathBuf,
}

#[derive(Serialize)]
struct Envelope<'a, T> {
    command: &'a str,
    #[serde(flatten)]
    fields: T,
}

impl Client {
    pub fn new(state_dir: &Path) -> Self {
        Self { state_dir: state_dir.into() }
    }

    pub fn ask<C: Command>(&self, request: &C) -> Result<C::Answer> {
        if C::SINCE > 1 {
            let version = self.version()?;
            ensure!(
                version >= C::SINCE,
                "this needs version {} of the control API, and the agent has {version}: upgrade the agent",
                C::SINCE
            );
        }
        self.exchange(&Envelope { command: C::NAME, fields: request })
    }

    /// As [`Self::ask`], and asks again while the agent is busy.
    pub fn ask_in_turn<T>(&self, request: &impl Command<Answer = Attempt<T>>) -> Result<T> {
        retry_while_busy(|| self.ask(request))
    }

    /// The agent's [`crate::VERSION`].
    pub fn version(&self) -> Result<u32> {
        let stream = self.send(&Envelope { command: GET_VERSION, fields: () })?;
        match serde_json::from_reader(stream) {
            // An agent closes the connection at a command that it does not know.
            Err(error) if error.is_eof() => Ok(1),
            answer => answer.context(NOT_UNDERSTOOD),
        }
    }

    /// Sends any JSON, with no check of the types or the version.
    pub fn exchange<T: DeserializeOwned>(&self, request: &impl Serialize) -> Result<T> {
        serde_json::from_reader(self.send(request)?).context(NOT_UNDERSTOOD)
    }

    /// Passes on a request that [`encode`] made, and copies the answer to `out`.
    pub fn pass_on(&self, line: &str, out: &mut impl Write) -> Result<()> {
        if io::copy(&mut self.send_line(line.trim_end())?, out).context("cannot pass the answer on")? == 0 {
            let version = self.version()?;
            ensure!(
                version >= VERSION,
                "the agent is too old for this, with version {version} of the control API: upgrade it"
            );
            bail!(NOT_UNDERSTOOD);
        }
        Ok(out.flush()?)
    }

    fn send(&self, request: &impl Serialize) -> Result<BufReader<UnixStream>> {
        self.send_line(&serde_json::to_string(request)?)
    }

    fn send_line(&self, line: &str) -> Result<BufReader<UnixStream>> {
        let connected = File::open(&self.state_dir).and_then(|it| UnixStream::connect(short_path(&it)));
        let mut stream = connected.map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => anyhow!("only root may ask the agent: run this with sudo"),
            _ => anyhow!(
                "no agent answers in {} ({error}): start `tidegate agent`, or pass its --state-dir",
                self.state_dir.display()
            ),
        })?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        writeln!(stream, "{line}")?;
        Ok(BufReader::new(stream))
    }
}

/// The line that asks for this, with its newline, for a caller that is not on the agent's node.
pub fn encode<C: Command>(request: &C) -> Result<String> {
    let line = serde_json::to_string(&Envelope { command: C::NAME, fields: request })? + "\n";
    ensure!(
        line.len() as u64 <= MAX_REQUEST_BYTES,
        "the request is larger than {} MiB",
        MAX_REQUEST_BYTES >> 20
    );
    Ok(line)
}

pub fn retry_while_busy<T>(mut ask: impl FnMut() -> Result<Attempt<T>>) -> Result<T> {
    let started = Instant::now();
    while started.elapsed() < BUSY_TIMEOUT {
        match ask()? {
            Attempt::Done(answer) => return Ok(answer),
            Attempt::Failed(reason) => bail!("{}", printable(&reason)),
            Attempt::Busy => std::thread::sleep(BUSY_RETRY),
        }
    }
    bail!("the agent is busy with a large change or with other questions; try again")
}
