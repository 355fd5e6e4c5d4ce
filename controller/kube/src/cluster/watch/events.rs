//! Reads the events of one watch request.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use tokio::time::Instant;

use super::{Watch, nameless, yield_to_other_watches};
use crate::cluster::failure::{Failure, Status};
use crate::cluster::frames::WatchEvent;
use crate::cluster::history::LastChange;
use crate::cluster::item::Item;
use crate::cluster::jitter::JitteredBackoff;

/// A server may accept requests and then drop them. So only a watch that lasts this long, or as long as was
/// requested, resets the backoff.
const HEALTHY_WATCH: Duration = Duration::from_secs(10);

impl Watch<'_> {
    pub(super) async fn watch(&mut self, version: &str) -> Result<(), Failure> {
        let (started, length) = (Instant::now(), self.api.watch_length());
        let mut answer = self.api.watch(version, length).await?;
        let accepted = Instant::now();
        self.api.servers.contact.watching(self.api.kind);
        self.shared.report(&self.connection_key(), None).await;
        let mut has_events = false;
        let outcome = async {
            while let Some(frame) = after_yielding_once(answer.next_frame()).await? {
                self.handle(frame.event().map_err(Failure::Garbled)?).await?;
                has_events = true;
                self.confirm();
            }
            Ok(())
        };
        let outcome = outcome.await;
        let is_complete = outcome.is_ok() && started.elapsed() >= length;
        self.may_have_missed_restore = !(is_complete && has_events) || self.expected_deletion.is_some();
        if is_complete || accepted.elapsed() >= HEALTHY_WATCH {
            self.backoff = JitteredBackoff::default();
        }
        if is_complete {
            self.confirm();
        } else if outcome.is_ok() {
            // A server that shuts down ends the watches of all nodes at once.
            self.back_off(None).await;
        }
        outcome
    }

    async fn handle(&mut self, WatchEvent { r#type, object }: WatchEvent<'_>) -> Result<(), Failure> {
        if r#type == "ERROR" {
            let Status { code, message } = Status::read(&object).unwrap_or_default();
            return Err(Failure::Status { code, message, retry_after: None });
        }
        let is_named = |item: &Item| !item.metadata.name.is_empty() || r#type == "BOOKMARK";
        let item = Item::new(&object, self.api.kind).filter(is_named).ok_or_else(nameless)?;
        let metadata = &item.metadata;
        match (&*r#type, self.key(metadata)) {
            ("ADDED" | "MODIFIED", Some(key)) => {
                LastChange::update(&mut self.last_change, &key, &metadata.resource_version, false);
                let event = self.read(&key, &item).await;
                self.shared.publish(self.api.kind, event.into_iter().collect()).await;
            }
            ("DELETED", Some(key)) => {
                LastChange::update(&mut self.last_change, &key, &metadata.resource_version, true);
                self.expected_deletion.take_if(|deletion| deletion.key == key);
                let event = self.remove(&key).await;
                self.shared.publish(self.api.kind, vec![event]).await;
                self.objects.remove(&key);
            }
            _ => {}
        }
        if self
            .expected_deletion
            .as_ref()
            .is_some_and(|deletion| deletion.is_overdue_at(&metadata.resource_version))
        {
            self.forget_history();
            return Err(Failure::Status { code: 410, message: String::new(), retry_after: None });
        }
        self.record_progress().await;
        if !metadata.resource_version.is_empty() {
            self.version = Some(item.metadata.resource_version);
        }
        Ok(())
    }
}

/// Waiting lets the other watches run, so only a future that is ready at once needs a yield.
async fn after_yielding_once<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let Poll::Ready(output) = futures::poll!(&mut future) else { return future.await };
    yield_to_other_watches().await;
    output
}
