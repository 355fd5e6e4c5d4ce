//! The thread that writes the snapshot. It keeps each object as its line of the file.

use std::collections::BTreeMap;
use std::mem;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use tidegate_core::Problems;
use tidegate_core::model::{Event, Object};
use tidegate_datapath::host;

use super::{Changes, now};
use crate::snapshot::file::{self, Header, Record};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// A larger file gets a longer pause, so that churn does not wear the disk.
const BYTES_A_SECOND: u64 = 100_000;
/// The file of a quiet cluster must not grow stale.
const REFRESH: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(5);
/// A stuck disk must not keep the next agent from the lock.
const LAST_WRITE: Duration = Duration::from_secs(3);

pub(super) struct Writer {
    channel: Arc<Channel>,
    ended: mpsc::Receiver<()>,
}

#[derive(Default)]
struct Channel {
    pending: Mutex<Pending>,
    wakeup: Condvar,
}

#[derive(Default)]
struct Pending {
    changes: Option<Changes>,
    is_last: bool,
}

impl Channel {
    fn lock(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for `pause`, and then for up to `timeout` if there are no changes. The end cuts both short.
    fn receive(&self, pause: Duration, timeout: Duration) -> Pending {
        let wait = |pending, time, goes_on: fn(&mut Pending) -> bool| {
            self.wakeup.wait_timeout_while(pending, time, goes_on).unwrap_or_else(PoisonError::into_inner).0
        };
        let pending = wait(self.lock(), pause, |pending| !pending.is_last);
        mem::take(&mut wait(pending, timeout, |pending| !pending.is_last && pending.changes.is_none()))
    }
}

impl Writer {
    pub fn start(state_dir: PathBuf, header: Header, problems: Problems) -> Result<Self> {
        let (channel, (alive, ended)) = (Arc::new(Channel::default()), mpsc::channel());
        let (contents, its_channel) =
            (Contents { state_dir, header, lines: BTreeMap::new() }, channel.clone());
        let thread = std::thread::Builder::new().name("snapshot".into()).spawn(move || {
            contents.keep(&its_channel, &problems);
            drop(alive);
        });
        thread.context("cannot start a thread for the snapshot")?;
        Ok(Self { channel, ended })
    }

    pub fn send(&self, changes: Changes) {
        match &mut self.channel.lock().changes {
            Some(waiting) => {
                waiting.objects.append(changes.objects);
                waiting.has_synced = changes.has_synced;
                waiting.local_pods = changes.local_pods.or(waiting.local_pods.take());
            }
            none => {
                *none = Some(changes);
                self.channel.wakeup.notify_one();
            }
        }
    }

    /// Writes what is still waiting, and ends the thread.
    pub fn finish(&self, timeout: Duration) {
        self.channel.lock().is_last = true;
        self.channel.wakeup.notify_one();
        let _ = self.ended.recv_timeout(timeout);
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
    lines: BTreeMap<(bool, Object), Box<str>>,
}

impl Contents {
    fn keep(mut self, channel: &Channel, problems: &Problems) {
        let (mut pause, mut has_synced, mut is_due) = (Duration::ZERO, false, false);
        loop {
            let timeout = if is_due { Duration::ZERO } else { REFRESH };
            let Pending { changes, is_last } = channel.receive(mem::take(&mut pause), timeout);
            if let Some(changes) = changes {
                has_synced = changes.has_synced;
                is_due |= self.take(changes);
            }
            is_due = has_synced && (self.refresh_header() || is_due);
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
        for event in objects.into_events() {
            // The file has the Node, then Services, then slices.
            let key = (matches!(event, Event::EndpointSlice(..)), event.object());
            differs |= match Record::of(event, &self.header.node) {
                Some(record) => replace(self.lines.entry(key).or_default(), record.line()),
                None => self.lines.remove(&key).is_some(),
            };
        }
        differs
    }

    /// Returns whether the file is due, though no object may have changed.
    fn refresh_header(&mut self) -> bool {
        // The CNI may switch forwarding on at any time.
        replace(&mut self.header.sysctls, host::switches_that_are_on())
            || now().abs_diff(self.header.written_at) >= REFRESH.as_secs()
    }

    fn write(&mut self) -> Result<u64> {
        self.header.written_at = now();
        file::write(&self.state_dir, &self.header, self.lines.values().map(AsRef::as_ref)).with_context(
            || {
                let path = file::path(&self.state_dir);
                format!("cannot write {}, which restores Services after a reboot; retrying", path.display())
            },
        )
    }
}

/// Returns whether the value is new.
fn replace<T: PartialEq>(place: &mut T, value: T) -> bool {
    mem::replace(place, value) != *place
}
