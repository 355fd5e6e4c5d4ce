//! A second agent lists and waits, so that it can take over at once.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tidegate_core::queue::Queue;
use tidegate_datapath::WriterLock;
use tidegate_kube::Update;
use tokio::sync::mpsc;

use super::inbox::Inbox;
use super::shared::Shared;

const LOCK_RETRY: Duration = Duration::from_millis(100);

/// The inbox holds the updates that came in the meantime.
pub async fn wait_for_lock(
    pin_dir: &Path,
    updates: mpsc::Receiver<Update>,
    Shared { health, metrics, .. }: &Shared,
) -> Result<(WriterLock, Arc<Inbox>)> {
    if let Some(lock) = WriterLock::try_take(pin_dir)? {
        return Ok((lock, Inbox::start(Queue::default(), updates, metrics.queue.clone())));
    }
    tracing::info!("another agent writes to {}: waiting as a standby", pin_dir.display());
    let inbox = Inbox::start(Queue::for_standby(), updates, metrics.queue.clone());
    loop {
        tokio::time::sleep(LOCK_RETRY).await;
        let lock = WriterLock::try_take(pin_dir)?;
        health.set_can_take_over(lock.is_none() && inbox.has_listed());
        if let Some(lock) = lock {
            return Ok((lock, inbox));
        }
    }
}
