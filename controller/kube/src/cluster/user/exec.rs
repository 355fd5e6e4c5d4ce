//! Runs a program in a container, as `kubectl exec` does.

use std::future::pending;

use anyhow::{Context, Result, ensure};
use kube::api::{Api, AttachParams, AttachedProcess};
use tokio::io::{
    AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader, Lines, ReadHalf, SimplexStream,
    WriteHalf,
};

use super::{Pod, User, plain};

const BUFFER: usize = 64 << 10;
/// Of each stream of [`Process::output`].
const MOST_BYTES: u64 = 256 << 20;

/// Dropping it closes the connection, and so the program's standard input.
pub struct Process {
    attached: AttachedProcess,
    /// It stays open: on version 4 of the protocol, closing it closes the other streams too.
    stdin: WriteHalf<SimplexStream>,
    stdout: Lines<BufReader<ReadHalf<SimplexStream>>>,
    stderr: Lines<BufReader<ReadHalf<SimplexStream>>>,
}

pub struct Output {
    pub stdout: Vec<u8>,
    pub stderr: String,
    /// What the runtime said, if the program failed or did not start.
    pub failure: Option<String>,
}

pub enum Line {
    Stdout(String),
    Stderr(String),
}

impl User {
    pub async fn exec(&self, pod: &Pod, container: &str, command: Vec<String>) -> Result<Process> {
        let params = AttachParams::default().container(container).stdin(true);
        let params = params.max_stdin_buf_size(BUFFER).max_stdout_buf_size(BUFFER);
        let pods = Api::<k8s_openapi::api::core::v1::Pod>::namespaced(self.client.clone(), &pod.namespace);
        let mut attached = pods.exec(&pod.name, command, &params).await.map_err(plain)?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (attached.stdin(), attached.stdout(), attached.stderr())
        else {
            unreachable!("all three streams were asked for");
        };
        let [stdout, stderr] = [stdout, stderr].map(|stream| BufReader::new(stream).lines());
        Ok(Process { attached, stdin, stdout, stderr })
    }
}

impl Process {
    /// Sends `input`, and waits for the program's end. A connection that breaks first is an error.
    pub async fn output(mut self, input: &[u8]) -> Result<Output> {
        // The program may end without reading it, so the answer must not wait for this.
        let write = async {
            self.stdin.write_all(input).await?;
            pending().await
        };
        let read =
            async { tokio::try_join!(read_all(self.stdout.get_mut()), read_all(self.stderr.get_mut())) };
        let (stdout, stderr) = tokio::select! {
            outcome = write => outcome,
            outcome = read => outcome,
        }?;
        let status = self.attached.take_status().context("the status was taken")?.await;
        let status = status.context("the connection closed before the program ended")?;
        let has_failed = status.status.as_deref() != Some("Success");
        Ok(Output {
            stdout,
            stderr: String::from_utf8_lossy(&stderr).into(),
            failure: has_failed.then(|| status.message.unwrap_or_default()),
        })
    }

    /// `None` once both streams have ended.
    pub async fn next_line(&mut self) -> Result<Option<Line>> {
        let line = tokio::select! {
            Some(line) = async { self.stdout.next_line().await.transpose() } => Some(line.map(Line::Stdout)),
            Some(line) = async { self.stderr.next_line().await.transpose() } => Some(line.map(Line::Stderr)),
            else => None,
        };
        Ok(line.transpose()?)
    }
}

async fn read_all(stream: impl AsyncRead + Unpin) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = stream.take(MOST_BYTES).read_to_end(&mut bytes).await?;
    ensure!((length as u64) < MOST_BYTES, "the answer is larger than {} MiB", MOST_BYTES >> 20);
    Ok(bytes)
}
