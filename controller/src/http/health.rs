//! `/readyz`, `/healthz` and `/livez`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

/// How long a change may wait before the agent counts as stuck: twice kube-proxy's sync period.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Health(Mutex<Facts>);

#[derive(Default)]
struct Facts {
    is_ready: bool,
    node_is_leaving: bool,
    last_sync: Option<Timestamp>,
    waiting_since: Option<Instant>,
}

impl Health {
    fn facts(&self) -> MutexGuard<'_, Facts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn sync_started(&self) {
        self.facts().waiting_since.get_or_insert_with(Instant::now);
    }

    /// Everything that was waiting is in the maps.
    pub fn sync_succeeded(&self) {
        let mut facts = self.facts();
        (facts.last_sync, facts.waiting_since) = (Some(Timestamp::now()), None);
    }

    pub fn set_ready(&self) {
        self.facts().is_ready = true;
    }

    pub fn is_ready(&self) -> bool {
        self.facts().is_ready
    }

    pub fn set_node_leaving(&self, is_leaving: bool) {
        self.facts().node_is_leaving = is_leaving;
    }

    fn answer(&self, with_node: bool) -> Response {
        let facts = self.facts();
        let healthy = facts.waiting_since.is_none_or(|since| since.elapsed() < PATIENCE);
        let last_updated = facts.last_sync.map_or("0001-01-01T00:00:00Z".into(), |time| time.to_string());
        let mut body = json!({ "lastUpdated": last_updated, "currentTime": Timestamp::now().to_string(), "healthy": healthy });
        if with_node {
            body["nodeEligible"] = json!(!facts.node_is_leaving);
        }
        let passes = healthy && !(with_node && facts.node_is_leaving);
        let headers =
            [(header::CONTENT_TYPE, "application/json"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
        (if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, headers, body.to_string())
            .into_response()
    }
}

pub async fn readyz(State(health): State<Arc<Health>>) -> (StatusCode, &'static str) {
    if health.is_ready() {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "the first sync is not done: see `tidegate status`\n")
    }
}

pub async fn healthz(State(health): State<Arc<Health>>) -> Response {
    health.answer(true)
}

pub async fn livez(State(health): State<Arc<Health>>) -> Response {
    health.answer(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_that_waits_too_long_fails_both_checks_until_a_sync_succeeds() {
        let health = Health::default();
        health.facts().waiting_since = Some(Instant::now() - PATIENCE);
        health.sync_started();
        assert_eq!([true, false].map(|with_node| health.answer(with_node).status().as_u16()), [503, 503]);
        health.sync_succeeded();
        assert_eq!([true, false].map(|with_node| health.answer(with_node).status().as_u16()), [200, 200]);
    }

    #[test]
    fn a_leaving_node_is_alive_but_not_healthy() {
        let health = Health::default();
        health.set_node_leaving(true);
        assert_eq!([true, false].map(|with_node| health.answer(with_node).status().as_u16()), [503, 200]);
    }
}
