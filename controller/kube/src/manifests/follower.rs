//! Waits for a save to finish, and turns it into one change.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tidegate_core::Problems;
use tokio::sync::mpsc::Sender;

use super::catalog::Catalog;
use super::file::Contents;
use super::listing::{self, Listing, State};
use super::memory::Memory;
use super::watcher::Watcher;
use crate::{Problem, Scope, Update};

/// How long a file must stay the same before it is read.
const SETTLE: Duration = Duration::from_millis(30);
/// The same for a file that is gone, empty or unreadable. Many programs leave it so in the middle of a save.
const SETTLE_AFTER_LOSS: Duration = Duration::from_millis(500);
/// After this long, files that have settled stop waiting for those that have not.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);
/// Polling finds what inotify misses: network file systems, and a swap of some folder above ours.
const POLL: Duration = Duration::from_secs(2);

/// Files that differ from what was last read. `None` is a file that is gone.
type Differences = BTreeMap<PathBuf, Option<State>>;

pub(super) struct Follower {
    root: PathBuf,
    node_name: String,
    updates: Sender<Update>,
    watcher: Watcher,
    known: Listing,
    catalog: Catalog,
    memory: Memory,
    has_listed: bool,
    problems: Problems,
    /// The keys of those that this follower has raised.
    raised: BTreeSet<String>,
}

impl Follower {
    pub(super) fn new(
        root: PathBuf,
        node_name: String,
        state_dir: Option<&Path>,
        problems: Problems,
        updates: Sender<Update>,
    ) -> anyhow::Result<Self> {
        let (mut memory, mut catalog) = (Memory::new(&root, state_dir), Catalog::default());
        // No readable file has this state, so each of these is read again or found deleted.
        let known = memory.recall(&mut catalog).into_iter().map(|path| (path, State::BeingWritten)).collect();
        Ok(Self {
            root,
            node_name,
            updates,
            watcher: Watcher::new()?,
            known,
            catalog,
            memory,
            has_listed: false,
            problems,
            raised: BTreeSet::new(),
        })
    }

    pub(super) fn run(mut self, cancelled: impl Fn() -> bool) {
        // A file that was left out of the first list would count as deleted.
        while !self.read_settled_files().complete && !cancelled() {}
        self.publish(true);
        loop {
            self.watcher.wait(POLL);
            if cancelled() {
                return;
            }
            let saved = self.read_settled_files().saved;
            self.publish(saved);
        }
    }

    fn publish(&mut self, saved: bool) {
        let events = self.catalog.commit();
        let is_whole = self.memory.is_accounted_for(&self.catalog);
        let is_listed_now = is_whole && !self.has_listed;
        self.report();
        if saved || !events.is_empty() {
            self.send(Update::Changes(events));
        }
        // After sending, so that no change waits for the disk.
        if is_whole && (saved || is_listed_now) {
            self.memory.keep(&self.catalog);
        }
        if is_listed_now {
            self.has_listed = true;
            self.send(Update::Listed);
        }
    }

    fn report(&mut self) {
        let found = Vec::from_iter(self.catalog.problems().into_iter().chain(self.memory.problem()));
        let keys = found.iter().map(|problem| problem.key.clone()).collect();
        let earlier = std::mem::replace(&mut self.raised, keys);
        let cleared = earlier.difference(&self.raised).filter_map(|key| Problem::clear(key, &self.problems));
        let raised = found.into_iter().filter_map(|problem| problem.raise(&self.problems));
        cleared.chain(raised).for_each(|update| self.send(update));
    }

    fn send(&self, update: Update) {
        // It fails only once the receiver is gone, and this thread is then cancelled.
        let _ = self.updates.blocking_send(update);
    }

    fn read_settled_files(&mut self) -> Round {
        let started = Instant::now();
        let mut differences = self.differences();
        let mut since: BTreeMap<_, _> =
            differences.keys().map(|path| (path.clone(), Instant::now())).collect();
        loop {
            // Sleeping even when nothing differs limits the cost of other busy files in a watched folder.
            std::thread::sleep(SETTLE);
            if differences.is_empty() {
                return Round { saved: false, complete: true };
            }
            let is_in_time = started.elapsed() < SETTLE_TIMEOUT;
            let mut settled = differences.clone();
            settled.retain(|path, state| since[path].elapsed() >= self.time_to_settle(path, state.as_ref()));
            if is_in_time && settled.len() < differences.len() {
                settled.clear();
            }
            let mut read: Vec<_> =
                settled.iter().map(|(path, state)| (path, state, self.read(path, state))).collect();

            // A file that has changed meanwhile may have been read in the middle of a write.
            let latest = self.differences();
            read.retain(|(path, state, _)| latest.get(*path) == Some(state));
            let complete = read.len() == latest.len();
            if complete || (!is_in_time && !read.is_empty()) || started.elapsed() > 2 * SETTLE_TIMEOUT {
                let saved = read.iter().any(|(path, state, _)| self.is_save(path, state.as_ref()));
                for (path, state, contents) in read {
                    self.catalog.replace(path, contents);
                    match state {
                        Some(state) => self.known.insert(path.clone(), state.clone()),
                        None => self.known.remove(path),
                    };
                }
                return Round { saved, complete };
            }
            for (path, state) in &latest {
                if differences.get(path) != Some(state) {
                    since.insert(path.clone(), Instant::now());
                }
            }
            differences = latest;
        }
    }

    fn differences(&mut self) -> Differences {
        let mut listing = self.watcher.list(&self.root);
        let gone = self.known.keys().filter(|path| listing::is_gone(&mut listing, &self.root, path));
        let gone = Vec::from_iter(gone);
        let mut differences: Differences = gone
            .into_iter()
            .filter(|path| !listing.contains_key(*path))
            .map(|path| (path.clone(), None))
            .collect();
        let changed = listing.into_iter().filter(|(path, state)| self.known.get(path) != Some(state));
        differences.extend(changed.map(|(path, state)| (path, Some(state))));
        differences
    }

    fn time_to_settle(&self, path: &Path, state: Option<&State>) -> Duration {
        match state {
            Some(State::Ready(stamp)) if stamp.size > 0 || !self.known.contains_key(path) => SETTLE,
            Some(State::BeingWritten) => SETTLE_TIMEOUT,
            _ => SETTLE_AFTER_LOSS,
        }
    }

    fn is_save(&self, path: &Path, state: Option<&State>) -> bool {
        matches!(state.or(self.known.get(path)), Some(State::Ready(_)))
    }

    fn read(&self, path: &Path, state: &Option<State>) -> Contents {
        state.as_ref().map_or_else(Contents::default, |state| {
            Contents::read(path, state, Scope::agent(&self.node_name))
        })
    }
}

struct Round {
    /// Some file was read or removed, whether or not any object changed.
    saved: bool,
    /// No file is still waiting to settle.
    complete: bool,
}
