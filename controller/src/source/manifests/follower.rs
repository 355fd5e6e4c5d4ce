//! Waits for a save to finish, and turns it into one change.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::Sender;

use super::catalog::Catalog;
use super::file::Contents;
use super::listing::{Listing, State};
use super::watcher::Watcher;
use crate::source::problem::Standing;
use crate::source::{Scope, Update};

/// How long a file must stay the same before it is read.
const SETTLE: Duration = Duration::from_millis(30);
/// The same for one that is gone, empty or unreadable: many programs pass through that on the way to a save.
const SETTLE_AFTER_LOSS: Duration = Duration::from_millis(500);
/// After this long, files that have settled stop waiting for those that have not.
const PATIENCE: Duration = Duration::from_secs(2);
/// For what inotify misses: network file systems, and a swap of some folder above ours.
const POLL: Duration = Duration::from_secs(2);

/// Files that differ from what was last read. `None` is a file that is gone.
type Differences = BTreeMap<PathBuf, Option<State>>;

pub struct Follower {
    root: PathBuf,
    node_name: String,
    updates: Sender<Update>,
    watcher: Watcher,
    known: Listing,
    catalog: Catalog,
    problems: Standing,
}

impl Follower {
    pub fn new(root: PathBuf, node_name: String, updates: Sender<Update>) -> anyhow::Result<Self> {
        Ok(Self {
            root,
            node_name,
            updates,
            watcher: Watcher::new()?,
            known: Listing::new(),
            catalog: Catalog::default(),
            problems: Standing::default(),
        })
    }

    pub fn run(mut self, cancelled: impl Fn() -> bool) {
        // A file that was left out of the first list would count as deleted.
        while !self.read_settled_files().complete && !cancelled() {}
        self.publish(true);
        self.send(Update::Listed);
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
        for update in self.problems.replace(self.catalog.problems()) {
            self.send(update);
        }
        if saved || !events.is_empty() {
            self.send(Update::Changes(events));
        }
    }

    fn send(&self, update: Update) {
        // It fails only once the receiver is gone, and `follow` then cancels this thread.
        let _ = self.updates.blocking_send(update);
    }

    fn read_settled_files(&mut self) -> Round {
        let started = Instant::now();
        let mut differences = self.differences();
        let mut since: BTreeMap<_, _> =
            differences.keys().map(|path| (path.clone(), Instant::now())).collect();
        loop {
            // Also when nothing differs: it bounds the cost of a busy neighbour in a watched folder.
            std::thread::sleep(SETTLE);
            if differences.is_empty() {
                return Round { saved: false, complete: true };
            }
            let patient = started.elapsed() < PATIENCE;
            let mut settled = differences.clone();
            settled.retain(|path, state| since[path].elapsed() >= self.time_to_settle(path, state.as_ref()));
            if patient && settled.len() < differences.len() {
                settled.clear();
            }
            let mut read: Vec<_> =
                settled.iter().map(|(path, state)| (path, state, self.read(path, state))).collect();

            // A file that has changed meanwhile may have been read in the middle of a write.
            let latest = self.differences();
            read.retain(|(path, state, _)| latest.get(*path) == Some(state));
            let complete = read.len() == latest.len();
            if complete || (!patient && !read.is_empty()) || started.elapsed() > 2 * PATIENCE {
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
        let listing = self.watcher.look(&self.root);
        // Files in a folder that cannot be read are not known to be gone.
        let gone = self.known.keys().filter(|path| {
            !listing.contains_key(*path)
                && !path.ancestors().any(|folder| matches!(listing.get(folder), Some(State::Unreadable(_))))
        });
        let mut differences: Differences = gone.map(|path| (path.clone(), None)).collect();
        let changed = listing.into_iter().filter(|(path, state)| self.known.get(path) != Some(state));
        differences.extend(changed.map(|(path, state)| (path, Some(state))));
        differences
    }

    fn time_to_settle(&self, path: &Path, state: Option<&State>) -> Duration {
        match state {
            Some(State::Ready(stamp)) if stamp.size > 0 || !self.known.contains_key(path) => SETTLE,
            Some(State::BeingWritten) => PATIENCE,
            _ => SETTLE_AFTER_LOSS,
        }
    }

    fn is_save(&self, path: &Path, state: Option<&State>) -> bool {
        matches!(state.or(self.known.get(path)), Some(State::Ready(_)))
    }

    fn read(&self, path: &Path, state: &Option<State>) -> Contents {
        state
            .as_ref()
            .map_or_else(Contents::default, |state| super::read(path, state, Scope::agent(&self.node_name)))
    }
}

struct Round {
    /// Some file was read or removed, whether or not any object changed.
    saved: bool,
    /// No file is still waiting to settle.
    complete: bool,
}
