//! The thread that writes the snapshot. It keeps each object as its line of the file.

use std::collections::BTreeMap;
use std::mem;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Changes, Key, now};
use tidegate_core::Problems;
use tidegate_datapath::host;
use tidegate_kube::snapshot::{self, Header, Record};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// A larger file gets a longer pause, so that churn does not wear the disk.
const BYTES_A_SECOND: u64 = 100_000;
/// The file of a quiet cluster must not grow stale.
const REFRESH: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(5);
/// A stuck disk must not keep the next agent from the lock.
const LAST_WRITE: Duration = Duration::from_secs(3);

pub(super) struct Writer {
    inbox: Arc<Inbox>,
    ended: mpsc::Receiver<()>,
}

#[derive(Default)]
struct Inbox {
    mail: Mutex<Mail>,
    bell: Condvar,
}

#[derive(Default)]
struct Mail {
    changes: Option<Changes>,
    is_last: bool,
}

impl Inbox {
    fn open(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for `pause`, and then for up to `patience` if there are no changes. The end cuts both short.
    fn collect(&self, pause: Duration, patience: Duration) -> Mail {
        let wait = |mail, time, goes_on: fn(&mut Mail) -> bool| {
            self.bell.wait_timeout_while(mail, time, goes_on).unwrap_or_else(PoisonError::into_inner).0
        };
        let mail = wait(self.open(), pause, |mail| !mail.is_last);
        mem::take(&mut wait(mail, patience, |mail| !mail.is_last && mail.changes.is_none()))
    }
}

impl Writer {
    pub fn start(state_dir: PathBuf, header: Header, problems: Problems) -> Result<Self> {
        let (inbox, (alive, ended)) = (Arc::new(Inbox::default()), mpsc::channel());
        let (contents, its_inbox) = (Contents { state_dir, header, lines: BTreeMap::new() }, inbox.clone());
        let thread = std::thread::Builder::new().name("snapshot".into()).spawn(move || {
            contents.keep(&its_inbox, &problems);
            drop(alive);
        });
        thread.context("cannot start a thread for the snapshot")?;
        Ok(Self { inbox, ended })
    }

    pub fn send(&self, changes: Changes) {
        match &mut self.inbox.open().changes {
            Some(waiting) => {
                waiting.objects.extend(changes.objects);
                waiting.has_synced = changes.has_synced;
                waiting.local_pods = changes.local_pods.or(waiting.local_pods.take());
            }
            none => {
                *none = Some(changes);
                self.inbox.bell.notify_one();
            }
        }
    }

    /// Writes what is still waiting, and ends the thread.
    pub fn finish(&self, patience: Duration) {
        self.inbox.open().is_last = true;
        self.inbox.bell.notify_one();
        let _ = self.ended.recv_timeout(patience);
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.finish(LAST_WRITE);
    }
}

struct Contents {
    state_dir: PathBuf,
    header: Header,
    lines: BTreeMap<Key, Box<str>>,
}

impl Contents {
    fn keep(mut self, inbox: &Inbox, problems: &Problems) {
        let (mut pause, mut has_synced, mut is_due) = (Duration::ZERO, false, false);
        loop {
            let patience = if is_due { Duration::ZERO } else { REFRESH };
            let Mail { changes, is_last } = inbox.collect(mem::take(&mut pause), patience);
            if let Some(changes) = changes {
                has_synced = changes.has_synced;
                is_due |= self.take(changes);
            }
            is_due = has_synced && (self.look_around() || is_due);
            if is_due {
                let written = self.write();
                is_due = written.is_err();
                pause = written.as_ref().map_or(RETRY, |size| Duration::from_secs(size / BYTES_A_SECOND));
                pause = pause.max(SHORTEST_PAUSE);
                problems.set("snapshot", written.err().map(|error| format!("{error:#}")));
            }
            if is_last {
                return;
            }
        }
    }

    /// Returns whether the file would change.
    fn take(&mut self, Changes { objects, local_pods, .. }: Changes) -> bool {
        let mut differs = local_pods.is_some_and(|pods| replace(&mut self.header.local_pods, pods));
        for (key, event) in objects {
            differs |= match Record::of(*event, &self.header.node) {
                Some(record) => replace(self.lines.entry(key).or_default(), record.line()),
                None => self.lines.remove(&key).is_some(),
            };
        }
        differs
    }

    /// Returns whether the file is due, though no object may have changed.
    fn look_around(&mut self) -> bool {
        // The CNI may switch forwarding on at any time.
        replace(&mut self.header.sysctls, host::switches_that_are_on())
            || now().abs_diff(self.header.written_at) >= REFRESH.as_secs()
    }

    fn write(&mut self) -> Result<u64> {
        self.header.written_at = now();
        snapshot::write(&self.state_dir, &self.header, self.lines.values().map(AsRef::as_ref)).with_context(
            || {
                let file = snapshot::path(&self.state_dir);
                format!("cannot write {}, which restores Services after a reboot; retrying", file.display())
            },
        )
    }
}

/// Returns whether the value is new.
fn replace<T: PartialEq>(place: &mut T, value: T) -> bool {
    mem::replace(place, value) != *place
}
