//! The thread that keeps the history. Each second it takes what the programs have counted, and has the sync loop name it.

use std::collections::VecDeque;
use std::mem;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use tidegate_api::history::{Entry, History};
use tidegate_datapath::bpf::{Counters, Dns, Paths, Sighting, uptime};

use super::engine_reader::EngineReader;
use super::shared::Shared;
use crate::config::Options;
use crate::history::file::{self, Checkpoint};
use crate::history::{Departures, Namer, Store};

const PERIOD: Duration = Duration::from_secs(1);
/// While more than an eighth of the kernel's table would fill in a period.
const BUSY_PERIOD: Duration = Duration::from_millis(100);
/// How many paths the sync loop names at a time, so that it is soon free again.
const BATCH: usize = 512;
/// The most batches in one period. The rest waits in the kernel.
const BATCHES: usize = 64;
/// How long an address may wait for the API server to name its pod, and how many may wait.
const NAMING_TIMEOUT: SignedDuration = SignedDuration::from_secs(10);
const MOST_WAITING: usize = 4096;
/// A longer absence is a gap: a pod can come and go in that time, and its paths then have no name.
const SHORT_ABSENCE: SignedDuration = SignedDuration::from_secs(10);
/// The file is written this soon after a new path, and else this often.
const SAVE_NEW: Duration = Duration::from_secs(10);
const SAVE_COUNTS: Duration = Duration::from_secs(600);
/// A larger file gets a longer pause, so that it does not wear the disk.
const BYTES_A_SECOND: usize = 50_000;
/// A stuck disk must not keep the next agent from the lock.
const LAST_WRITE: Duration = Duration::from_secs(3);

const OVERFLOW: &str = "the kernel's table of paths was full";

enum Message {
    /// The engine knows the cluster's pods.
    Begin,
    Open(Vec<Sighting>),
    Read(SignedDuration, mpsc::Sender<Result<History>>),
    Stop(mpsc::Sender<()>),
}

/// The other threads' end.
#[derive(Clone)]
pub struct Historian {
    messages: mpsc::Sender<Message>,
    departures: Arc<Mutex<Departures>>,
}

/// Saves the history and ends the thread, when it is dropped.
pub struct Running(pub Historian);

impl Historian {
    /// Only for the holder of the writer's lock.
    pub fn start(options: &Options, reader: EngineReader, shared: Shared) -> Result<Running> {
        let ((messages, inbox), pin_dir) = (mpsc::channel(), &options.folders.pin_dir);
        let (historian, now) = (Self { messages, departures: Arc::default() }, now());
        let keeper = Keeper {
            store: Store::new(&options.proxy.node_name, now),
            waiting: VecDeque::new(),
            paths: Arc::new(Paths::open(pin_dir)?),
            dns: Arc::new(Dns::open(pin_dir)?),
            counters: Counters::open(pin_dir)?,
            last: Checkpoint { saved: now, is_last: false, lost: 0 },
            state_dir: options.folders.state_dir.clone(),
            node: options.proxy.node_name.clone(),
            departures: historian.departures.clone(),
            boot: boot()?,
            has_new_path: false,
            taken: 0,
            reader,
            shared,
        };
        let thread = std::thread::Builder::new().name("history".into()).spawn(move || keeper.run(&inbox));
        thread.context("cannot start a thread for the history")?;
        Ok(Running(historian))
    }

    /// Call it after the first sync.
    pub fn begin(&self) {
        self.send(Message::Begin);
    }

    pub fn departures(&self) -> MutexGuard<'_, Departures> {
        self.departures.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The programs count a connection once, so this keeps the paths of those that last.
    pub fn note_open(&self, connections: Vec<Sighting>) {
        self.send(Message::Open(connections));
    }

    /// Blocks, and needs the sync loop to run.
    pub fn read(&self, seconds: u64) -> Result<History> {
        let (reply, answer) = mpsc::channel();
        self.send(Message::Read(SignedDuration::from_secs(seconds.try_into().unwrap_or(i64::MAX)), reply));
        answer.recv().context("the agent has not finished its first sync; see `tidegate status`")?
    }

    fn send(&self, message: Message) {
        // The thread ends only when the agent stops.
        let _ = self.messages.send(message);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let (waiter, stopped) = mpsc::channel();
        self.0.send(Message::Stop(waiter));
        let _ = stopped.recv_timeout(LAST_WRITE);
    }
}

struct Keeper {
    store: Store,
    /// Entries with an end that is no known pod, and since when.
    waiting: VecDeque<(Timestamp, Entry)>,
    paths: Arc<Paths>,
    dns: Arc<Dns>,
    counters: Counters,
    /// As of the last look at the kernel.
    last: Checkpoint,
    /// It moves when the clock is set, or the node sleeps.
    boot: Timestamp,
    has_new_path: bool,
    /// How many paths have been taken from the kernel since the last period began.
    taken: usize,
    state_dir: PathBuf,
    node: String,
    departures: Arc<Mutex<Departures>>,
    reader: EngineReader,
    shared: Shared,
}

impl Keeper {
    fn run(mut self, inbox: &mpsc::Receiver<Message>) {
        if !inbox
            .iter()
            .take_while(|it| !matches!(it, Message::Stop(_)))
            .any(|it| matches!(it, Message::Begin))
        {
            return;
        }
        self.restore();
        // From here on, the file must not say that its agent stopped cleanly.
        self.save(false);
        let (mut saved, mut due, mut period) = (Instant::now(), Instant::now(), PERIOD);
        loop {
            match inbox.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(Message::Begin) => {}
                Ok(Message::Open(connections)) => self.warn(|keeper| keeper.note_open(connections)),
                Ok(Message::Read(period, reply)) => drop(reply.send(self.read(period))),
                Ok(Message::Stop(_waiter)) => return self.save(true),
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {}
            }
            if Instant::now() >= due {
                self.warn(Self::collect);
                let in_a_period = mem::take(&mut self.taken) as f64 * PERIOD.div_duration_f64(period);
                period = if in_a_period > self.paths.slots() as f64 / 8.0 { BUSY_PERIOD } else { PERIOD };
                due = Instant::now() + period;
                let pause = Duration::from_secs((self.store.bytes() / BYTES_A_SECOND) as u64);
                if saved.elapsed() >= pause.max(if self.has_new_path { SAVE_NEW } else { SAVE_COUNTS }) {
                    self.save(false);
                    saved = Instant::now();
                }
            }
        }
    }

    fn warn(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = work(self)
            && !self.reader.is_closed()
        {
            tracing::warn!("cannot add to the history: {error:#}");
        }
    }

    fn restore(&mut self) {
        match file::read(&self.state_dir, &self.node) {
            Ok(Some((store, last))) => {
                (self.store, self.last) = (store, last);
                if !last.is_last {
                    self.store.add_gap(last.saved, now(), "the agent ended without saving it", None);
                } else if now().duration_since(last.saved) > SHORT_ABSENCE {
                    self.store.add_gap(last.saved, now(), "no agent was running", None);
                }
                return;
            }
            Ok(None) => {}
            Err(error) => tracing::warn!("{}", tidegate_core::text::printable(&format!("{error:#}"))),
        }
        self.last.lost = self.counters.lost_paths().unwrap_or(0);
    }

    fn save(&mut self, is_last: bool) {
        self.store.expire(now());
        self.shared.metrics.workloads.expire(now());
        if is_last {
            mem::take(&mut self.waiting).into_iter().for_each(|(_, entry)| self.keep(entry));
        }
        let saved = self.waiting.front().map_or(now(), |(since, _)| *since);
        let written = file::write(&self.state_dir, &self.store, Checkpoint { saved, is_last, ..self.last });
        self.has_new_path = written.is_err();
        self.shared.problems.set("history", written.err().map(|error| format!("{error:#}")));
    }

    /// Runs `work` on the sync loop.
    fn name<T: Send + 'static>(&self, work: impl FnOnce(&mut Namer) -> T + Send + 'static) -> Result<T> {
        let (departures, dns) = (self.departures.clone(), self.dns.clone());
        self.reader.read(move |engine| {
            let mut departures = departures.lock().unwrap_or_else(PoisonError::into_inner);
            departures.expire(now());
            let mut namer = Namer::new(engine, &departures);
            namer.dns = Some(&dns);
            work(&mut namer)
        })
    }

    fn collect(&mut self) -> Result<()> {
        let (now, lost, boot) = (now(), self.counters.lost_paths()?, boot()?);
        if lost != self.last.lost {
            self.store.add_gap(self.last.saved, now, OVERFLOW, None);
        }
        if mem::replace(&mut self.boot, boot).duration_since(boot).abs() > SHORT_ABSENCE {
            self.store.add_gap(self.last.saved.min(now), self.last.saved.max(now), "the clock jumped", None);
        }
        self.last = Checkpoint { saved: now, is_last: false, lost };
        for _ in 0..BATCHES {
            if self.paths.is_empty() {
                break;
            }
            // Taken and named in one step, so that an agent which stops in between loses nothing.
            let paths = self.paths.clone();
            let entries = self.name(move |namer| {
                Vec::from_iter(paths.take().take(BATCH).map(|it| namer.name(&it, boot)))
            })?;
            self.taken += entries.len();
            let is_last = entries.len() < BATCH;
            self.add(entries.into_iter().flatten())?;
            if is_last {
                break;
            }
        }
        self.add([])
    }

    fn note_open(&mut self, connections: Vec<Sighting>) -> Result<()> {
        let boot = boot()?;
        for batch in connections.chunks(BATCH).map(Vec::from) {
            let entries = self.name(move |namer| namer.name_open(&batch, boot))?;
            self.add(entries)?;
        }
        Ok(())
    }

    /// Also ends the wait of the entries whose time is up.
    fn add(&mut self, entries: impl IntoIterator<Item = Entry>) -> Result<()> {
        let now = now();
        for entry in entries {
            self.shared.metrics.workloads.count(&entry, now);
            if entry.path.client.workload().is_some() && entry.path.server.workload().is_some() {
                self.keep(entry);
            } else {
                self.waiting.push_back((now, entry));
            }
        }
        let late =
            self.waiting.iter().take_while(|(since, _)| now.duration_since(*since) >= NAMING_TIMEOUT).count();
        let due = late.max(self.waiting.len().saturating_sub(MOST_WAITING));
        let named = self.name_waiting(due)?;
        self.waiting.drain(..due);
        named.into_iter().for_each(|entry| self.keep(entry));
        Ok(())
    }

    /// Copies of the oldest that wait, with the names that are known now.
    fn name_waiting(&self, count: usize) -> Result<Vec<Entry>> {
        let mut entries = Vec::from_iter(self.waiting.iter().take(count).map(|(_, entry)| entry.clone()));
        if entries.is_empty() {
            return Ok(entries);
        }
        self.name(move |namer| {
            entries.iter_mut().for_each(|entry| namer.name_again(entry));
            entries
        })
    }

    fn keep(&mut self, entry: Entry) {
        self.has_new_path |= self.store.add(entry);
    }

    fn read(&mut self, period: SignedDuration) -> Result<History> {
        self.collect()?;
        let kept = self.store.history(period, now());
        let mut paths = self.name_waiting(usize::MAX)?;
        paths.retain(|entry| entry.usage.last >= kept.since);
        let waiting = History { since: kept.since, until: kept.until, paths, gaps: Vec::new() };
        Ok(History::merge([kept, waiting]))
    }
}

/// The history's times are whole seconds.
fn now() -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default()
}

/// When the programs' clock began.
fn boot() -> Result<Timestamp> {
    Ok(Timestamp::now().checked_sub(uptime()?)?)
}
