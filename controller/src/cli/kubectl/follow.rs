//! `kubectl tidegate flows --follow`: one stream from each node, for as long as the command runs.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use serde_json::{Value, json};
use tidegate_core::text::printable;
use tidegate_kube::cluster::user::{Line, Pod, Process};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, timeout, timeout_at};

use super::agent::{Agent, TooOld, complaint, remark};
use super::fleet::Fleet;
use super::flows::{Args, NodeRow};
use super::report::{Coverage, Format, escape_json, warn, yaml};
use crate::cli::flows::{Attributed, lines};
use crate::cli::output::print_to_reader;
use crate::cli::until_stopped;

/// What `tidegate flows --follow` says once no verdict can escape it.
const FOLLOWING: &str = "following verdicts";
/// Between two searches for pods to connect to. It doubles from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
const QUEUED_EVENTS: usize = 1024;

enum Event {
    Connected,
    Verdict(Box<Attributed>),
    Remark(String),
    Lost(Error),
}

/// What each node's task needs.
struct Listener {
    command: Vec<String>,
    /// It bounds how many connect at once. All stay connected.
    turns: Semaphore,
    timeout: Duration,
    events: mpsc::Sender<(String, Event)>,
}

struct Follower {
    fleet: Fleet,
    format: Format,
    rows_left: usize,
    /// The nodes whose first attempt has not ended.
    awaited: BTreeSet<String>,
    /// Those that have a task.
    listening: BTreeSet<String>,
    /// Those that were last said to be missing.
    missing: BTreeSet<String>,
    coverage: Coverage,
}

pub(super) async fn run(fleet: Fleet, args: &Args) -> Result<ExitCode> {
    let (sender, events) = mpsc::channel(QUEUED_EVENTS);
    let command = ["flows", "--follow", "--output=json"].map(String::from);
    let listener = Arc::new(Listener {
        command: [command.into(), args.filters.flags(&fleet)].concat(),
        turns: Semaphore::new(fleet.settings.concurrency.get().min(Semaphore::MAX_PERMITS)),
        timeout: fleet.settings.request_timeout,
        events: sender,
    });
    let mut follower = Follower {
        coverage: fleet.coverage(),
        awaited: fleet.agents().keys().cloned().collect(),
        fleet,
        format: args.output.format,
        rows_left: args.limit.map_or(usize::MAX, NonZeroUsize::get),
        listening: BTreeSet::new(),
        missing: BTreeSet::new(),
    };
    until_stopped(follower.follow(&listener, events)).await?;
    follower.awaited.iter().for_each(|node| follower.coverage.miss(node, "it had not answered yet".into()));
    follower.coverage.conclude(Ok(()))
}

impl Follower {
    async fn follow(
        &mut self,
        listener: &Arc<Listener>,
        mut events: mpsc::Receiver<(String, Event)>,
    ) -> Result<()> {
        let mut pause = PAUSES[0];
        loop {
            for (node, agent) in self.fleet.agents() {
                if self.listening.insert(node.clone()) {
                    tokio::spawn(listener.clone().listen(node.clone(), agent.clone()));
                }
            }
            let mut next_search = Instant::now() + pause;
            while Instant::now() < next_search
                && let Ok(Some((node, event))) = timeout_at(next_search, events.recv()).await
            {
                if matches!(event, Event::Lost(_)) && !self.missing.contains(&node) {
                    pause = PAUSES[0];
                    next_search = next_search.min(Instant::now() + pause);
                }
                if !self.show(node, event)? {
                    return Ok(());
                }
            }
            pause = PAUSES[1].min(2 * pause);
            if let Err(error) = self.fleet.refresh().await {
                warn(format_args!("{error:#}"));
            }
        }
    }

    /// Returns whether to go on.
    fn show(&mut self, node: String, event: Event) -> Result<bool> {
        match event {
            Event::Verdict(row) => {
                self.rows_left -= 1;
                let is_read = match self.format {
                    Format::Table => {
                        print_to_reader(format_args!("{} {}\n", printable(&node), lines::line(&row)))
                    }
                    _ => self.print(json!(NodeRow { node: &node, row: *row })),
                };
                return Ok(is_read? && self.rows_left > 0);
            }
            Event::Remark(text) => warn(format_args!("{node}: {text}")),
            Event::Connected => {
                if self.missing.remove(&node) {
                    warn(format_args!("{node}: following it again"));
                }
                self.note_first_outcome(&node);
            }
            Event::Lost(error) => {
                self.listening.remove(&node);
                let is_news = self.missing.insert(node.clone());
                self.note_first_outcome(&node);
                if is_news {
                    let reason = format!("{error:#}");
                    warn(format_args!("{node}: its verdicts are missing until it answers again: {reason}"));
                    self.coverage.miss(&node, reason.clone());
                    if self.format != Format::Table {
                        return self.print(json!({"unanswered": {node: reason}}));
                    }
                }
            }
        }
        Ok(true)
    }

    /// Says so once every node has connected or failed.
    fn note_first_outcome(&mut self, node: &str) {
        if self.awaited.remove(node) && self.awaited.is_empty() {
            let all = self.fleet.agents().len();
            warn(format_args!("{FOLLOWING} on {} of {all} nodes", all.saturating_sub(self.missing.len())));
        }
    }

    fn print(&self, data: Value) -> Result<bool> {
        print_to_reader(match self.format {
            Format::Yaml => format!("---\n{}", yaml(data)?),
            _ => escape_json(&data.to_string()) + "\n",
        })
    }
}

impl Listener {
    async fn listen(self: Arc<Self>, node: String, agent: Agent) {
        let Err(error) = self.relay(&node, &agent).await;
        // The command may have ended.
        let _ = self.events.send((node, Event::Lost(error))).await;
    }

    async fn relay(&self, node: &str, agent: &Agent) -> Result<Infallible> {
        let send =
            async |event| self.events.send((node.into(), event)).await.ok().context("the command ended");
        let turn = self.turns.acquire().await?;
        let connected = timeout(self.timeout, self.connect(agent)).await;
        let (mut process, early) = connected.map_err(|_| anyhow!("no answer in {:?}", self.timeout))??;
        drop(turn);
        send(Event::Connected).await?;
        if let Some(line) = early {
            send(verdict(&line)?).await?;
        }
        loop {
            match process.next_line().await?.context("the stream has ended")? {
                Line::Stdout(line) => send(verdict(&line)?).await?,
                Line::Stderr(line) if remark(&line) == FOLLOWING => {}
                Line::Stderr(line) => send(Event::Remark(remark(&line).into())).await?,
            }
        }
    }

    async fn connect(&self, agent: &Agent) -> Result<(Process, Option<String>)> {
        let mut failures = Vec::new();
        for pod in agent.running()? {
            let started = match self.start(agent, pod, &["attached"]).await {
                Err(error) if error.is::<TooOld>() => self.start(agent, pod, &[]).await,
                started => started,
            };
            match started {
                Ok(started) => return Ok(started),
                Err(error) => failures.push(error),
            }
        }
        Err(failures.swap_remove(0))
    }

    /// Waits for the program's first word. A verdict may overtake it, and is then returned.
    async fn start(&self, agent: &Agent, pod: &Pod, prefix: &[&str]) -> Result<(Process, Option<String>)> {
        let command = Vec::from_iter(prefix.iter().copied().chain(self.command.iter().map(String::as_str)));
        let mut process = agent.start(pod, &command).await?;
        match process.next_line().await? {
            Some(Line::Stdout(line)) => Ok((process, Some(line))),
            Some(Line::Stderr(line)) if remark(&line) == FOLLOWING => Ok((process, None)),
            Some(Line::Stderr(line)) => Err(complaint(&line)),
            None => bail!("{}", process.output(&[]).await?.failure.unwrap_or("it printed nothing".into())),
        }
    }
}

fn verdict(line: &str) -> Result<Event> {
    serde_json::from_str(line)
        .map(Event::Verdict)
        .context("the agent sent a row that this version cannot read")
}
