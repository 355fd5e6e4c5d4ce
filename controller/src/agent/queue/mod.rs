//! The work that waits between the sources and the sync loop.

mod backlog;
mod metrics;
mod policy;
#[cfg(test)]
mod tests;
mod unit;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use backlog::Backlog;
pub use metrics::QueueMetrics;
use tokio::sync::{Notify, mpsc};
pub use unit::Level;

use tidegate_kube::Update;

pub struct Queue {
    backlog: Mutex<Backlog>,
    has_work: Notify,
    has_room: Notify,
}

impl Queue {
    /// It fills on another thread, so that changes coalesce and overtake each other while a sync runs.
    /// `has_listed` says that [`Update::Listed`] has been read from `updates` already.
    pub fn start(mut updates: mpsc::Receiver<Update>, has_listed: bool, metrics: QueueMetrics) -> Arc<Self> {
        let backlog = Mutex::new(Backlog::new(has_listed, metrics));
        let queue = Arc::new(Self { backlog, has_work: Notify::new(), has_room: Notify::new() });
        let filled = queue.clone();
        tokio::spawn(async move {
            while let Some(update) = updates.recv().await {
                filled.backlog().push(update);
                filled.has_work.notify_one();
                while filled.backlog().is_full() {
                    filled.has_room.notified().await;
                }
            }
        });
        queue
    }

    /// The work of one sync, or while one `is_under_way`, the policy that joins it. It counts as executing
    /// until the sync is over. A cancelled call loses nothing.
    pub async fn next(&self, is_under_way: bool) -> Vec<Update> {
        loop {
            let turn = self.backlog().take(is_under_way);
            if !turn.is_empty() {
                self.has_room.notify_one();
                return turn;
            }
            self.has_work.notified().await;
        }
    }

    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
