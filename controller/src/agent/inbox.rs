//! Fills the queue from the sources on another thread, so that changes coalesce and overtake each other while a sync runs.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tidegate_core::queue::{Queue, Turn};
use tidegate_kube::Update;
use tokio::sync::{Notify, mpsc};

use crate::metrics::QueueMetrics;

pub struct Inbox {
    queue: Mutex<Queue>,
    has_work: Notify,
    has_room: Notify,
    metrics: QueueMetrics,
}

impl Inbox {
    pub fn start(queue: Queue, mut updates: mpsc::Receiver<Update>, metrics: QueueMetrics) -> Arc<Self> {
        let (has_work, has_room) = (Notify::new(), Notify::new());
        let inbox = Arc::new(Self { queue: Mutex::new(queue), has_work, has_room, metrics });
        let filled = inbox.clone();
        tokio::spawn(async move {
            while let Some(update) = updates.recv().await {
                filled.push(update);
                while filled.queue().is_full() {
                    filled.has_room.notified().await;
                }
            }
        });
        inbox
    }

    fn push(&self, update: Update) {
        let mut queue = self.queue();
        match update {
            Update::Changes(events) => queue.push(events, Instant::now()),
            Update::Listed => queue.push_end_of_lists(),
            // The source has entered it in the agent's registry.
            Update::Problem { .. } => return,
        }
        self.metrics.show(&queue);
        self.has_work.notify_one();
    }

    /// Waits for [`Queue::take`]. It is cancel safe.
    pub async fn next(&self, is_running: bool) -> Turn {
        loop {
            if let Some(turn) = self.take(is_running) {
                self.metrics.started(&turn);
                self.has_room.notify_one();
                return turn;
            }
            self.has_work.notified().await;
        }
    }

    fn take(&self, is_running: bool) -> Option<Turn> {
        let mut queue = self.queue();
        let turn = queue.take(is_running);
        self.metrics.show(&queue);
        turn
    }

    pub fn has_listed(&self) -> bool {
        self.queue().has_listed()
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use prometheus::{Registry, TextEncoder};
    use tidegate_core::model::{Event, Name, Pod};

    use super::*;

    #[tokio::test]
    async fn a_full_queue_pauses_its_source_until_a_sync_makes_room() {
        const CAPACITY: usize = 65_536;
        let pod = |number: usize| Event::Pod(Name::new("a", &number.to_string()), Some(Pod::default()));
        let ((source, updates), registry) = (mpsc::channel(1), Registry::new());
        let inbox = Inbox::start(Queue::default(), updates, QueueMetrics::new(&registry).unwrap());
        let shows =
            |line: &str| TextEncoder::new().encode_to_string(&registry.gather()).unwrap().contains(line);
        for change in [(1..CAPACITY).map(pod).collect(), vec![pod(0)], vec![pod(CAPACITY)]] {
            source.send(Update::Changes(change)).await.unwrap();
        }
        // The runtime has one thread, so the queue takes all that it will.
        tokio::task::yield_now().await;
        assert!(source.capacity() == 0 && shows("tidegate_queue_waiting{level=\"policy\"} 65536\n"));
        assert_eq!(inbox.next(false).await.policy.len(), CAPACITY);
        assert!(shows("tidegate_queue_wait_seconds_count{level=\"policy\"} 65536\n"));
        assert_eq!(inbox.next(false).await.policy, [pod(CAPACITY)]);
    }
}
