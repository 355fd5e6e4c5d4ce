//! A second agent lists and waits, so that it can take over at once.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tidegate_core::model::{Event, Object};
use tokio::sync::mpsc;

use super::WriterLock;
use crate::http::Health;
use tidegate_kube::Update;

const LOCK_RETRY: Duration = Duration::from_millis(100);

/// Also returns the sum of the updates that came in the meantime.
pub async fn wait_for_lock(
    pin_dir: &Path,
    updates: &mut mpsc::Receiver<Update>,
    health: &Health,
) -> Result<(WriterLock, Vec<Update>)> {
    if let Some(lock) = WriterLock::try_take(pin_dir)? {
        return Ok((lock, Vec::new()));
    }
    tracing::info!("another agent writes to {}: waiting as a standby", pin_dir.display());
    let (mut events, mut problems, mut listed) = (BTreeMap::new(), BTreeMap::new(), None);
    let mut retry = tokio::time::interval(LOCK_RETRY);
    let lock = loop {
        tokio::select! {
            _ = retry.tick() => if let Some(lock) = WriterLock::try_take(pin_dir)? {
                break lock;
            },
            Some(update) = updates.recv() => match update {
                Update::Changes(changes) => changes.into_iter().for_each(|event| keep_latest(&mut events, event)),
                Update::Problem { key, message } => drop(problems.insert(key, message)),
                Update::Listed => {
                    listed = Some(Update::Listed);
                    health.set_can_take_over(true);
                }
            },
        }
    };
    health.set_can_take_over(false);
    let mut backlog = vec![Update::Changes(events.into_values().collect())];
    backlog.extend(problems.into_iter().map(|(key, message)| Update::Problem { key, message }).chain(listed));
    Ok((lock, backlog))
}

fn keep_latest(events: &mut BTreeMap<Object, Event>, event: Event) {
    if event == event.removal() {
        events.remove(&event.object());
    } else {
        events.insert(event.object(), event);
    }
}
