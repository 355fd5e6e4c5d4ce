//! The kinds whose CRDs are missing are all in one API group, so they share each look at it.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::cluster::api::Api;
use crate::cluster::discovery::Group;
use crate::cluster::failure::Failure;
use crate::cluster::jitter::JitteredBackoff;

/// The longest delay between two checks for a kind that is not served.
pub(super) const DISCOVERY_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Looks(Mutex<(Option<Look>, JitteredBackoff)>);

#[derive(Clone)]
pub(super) struct Look {
    pub group: Group,
    /// When the next look is due.
    pub until: Instant,
}

impl Looks {
    pub(super) async fn current(&self, api: &mut Api) -> Result<Look, Failure> {
        let (last, backoff) = &mut *self.0.lock().await;
        if let Some(look) = last.as_ref().filter(|look| Instant::now() < look.until) {
            return Ok(look.clone());
        }
        let group = api.policy_group().await?;
        backoff.shorten(DISCOVERY_INTERVAL);
        Ok(last.insert(Look { group, until: Instant::now() + backoff.next(None, 0) }).clone())
    }
}
