//! Health checks: `/readyz`, `/healthz` and `/livez` here, and those of Services and of kubelet in their own modules.

pub mod probe;
mod services;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::any;
use jiff::Timestamp;
use prometheus::IntCounterVec;
use serde::Serialize;

pub use self::services::ServiceHealth;
use crate::http::{json_response, not_found};
use crate::metrics::Metrics;

/// How Go writes a time that was never set.
const NEVER: &str = "0001-01-01T00:00:00Z";

pub struct Health {
    /// How long a change may wait before the agent counts as stuck.
    timeout: Duration,
    facts: Mutex<Facts>,
}

#[derive(Default)]
struct Facts {
    is_ready: bool,
    /// A standby that has listed.
    can_take_over: bool,
    node_is_eligible: bool,
    last_sync: Option<Timestamp>,
    waiting_since: Option<Instant>,
    /// A standby has no loop yet.
    last_turn: Option<Instant>,
}

/// The fields are in kube-proxy's order.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    last_updated: String,
    current_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_eligible: Option<bool>,
    healthy: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    status: BTreeMap<&'static str, FamilyReport>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FamilyReport {
    last_updated: String,
    healthy: bool,
}

impl Health {
    pub fn new(sync_period: Duration) -> Self {
        Self { timeout: 2 * sync_period, facts: Mutex::default() }
    }

    fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The sync loop calls it at least once in each sync period.
    pub fn loop_turned(&self) {
        self.facts().last_turn = Some(Instant::now());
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

    pub fn set_can_take_over(&self, can: bool) {
        self.facts().can_take_over = can;
    }

    pub fn can_take_over(&self) -> bool {
        self.facts().can_take_over
    }

    /// Unlike `/livez`, this stays true while a write keeps failing, since a restart would not help.
    pub fn loop_turns(&self) -> bool {
        self.facts().last_turn.is_none_or(|turn| turn.elapsed() < self.timeout)
    }

    pub fn set_node_eligible(&self, is_eligible: bool) {
        self.facts().node_is_eligible = is_eligible;
    }

    fn is_alive(&self) -> bool {
        let facts = self.facts();
        [facts.waiting_since, facts.last_turn].iter().flatten().all(|since| since.elapsed() < self.timeout)
    }

    fn readyz(&self) -> (StatusCode, &'static str) {
        match self.is_ready() {
            true => (StatusCode::OK, "ok\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "the first sync is not done: see `tidegate status`\n"),
        }
    }

    fn healthz(&self) -> (StatusCode, Report) {
        let node_is_eligible = self.facts().node_is_eligible;
        self.report(Some(node_is_eligible))
    }

    fn livez(&self) -> (StatusCode, Report) {
        self.report(None)
    }

    fn report(&self, node_eligible: Option<bool>) -> (StatusCode, Report) {
        let healthy = self.is_alive();
        let passes = healthy && node_eligible != Some(false);
        let last_sync = self.facts().last_sync.map(|time| time.to_string());
        let current_time = Timestamp::now().to_string();
        let by_family = ["IPv4", "IPv6"]
            .into_iter()
            .filter_map(|family| Some((family, FamilyReport { last_updated: last_sync.clone()?, healthy })))
            .collect();
        // As in kube-proxy, a passing answer claims to be up to date as of now.
        let last_updated = if passes { current_time.clone() } else { last_sync.unwrap_or(NEVER.into()) };
        (status(passes), Report { last_updated, current_time, node_eligible, healthy, status: by_family })
    }
}

pub fn routes(health: Arc<Health>, metrics: &Metrics) -> Router {
    let counted = |check: fn(&Health) -> (StatusCode, Report), answers: &IntCounterVec| {
        let (health, answers) = (health.clone(), answers.clone());
        any(async move || {
            let (status, report) = check(&health);
            answers.with_label_values(&[status.as_str()]).inc();
            (status, json_response(serde_json::to_string(&report).unwrap_or_default()))
        })
    };
    Router::new()
        .route("/healthz", counted(Health::healthz, &metrics.kube_proxy.healthz))
        .route("/livez", counted(Health::livez, &metrics.kube_proxy.livez))
        .route("/readyz", any(async move || health.readyz()))
        .fallback(not_found)
}

fn status(passes: bool) -> StatusCode {
    if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn codes(health: &Health) -> [u16; 2] {
        [health.healthz().0.as_u16(), health.livez().0.as_u16()]
    }

    #[test]
    fn a_change_that_waits_too_long_fails_both_checks_until_a_sync_succeeds() {
        let health = Health::new(Duration::ZERO);
        health.set_node_eligible(true);
        health.sync_succeeded();
        health.sync_started();
        assert_eq!(codes(&health), [503, 503]);
        let (_, report) = health.livez();
        assert!(!report.status["IPv6"].healthy);
        assert_eq!(report.last_updated, report.status["IPv4"].last_updated);
        health.sync_succeeded();
        assert_eq!(codes(&health), [200, 200]);
    }

    #[test]
    fn only_a_loop_that_stands_still_calls_for_a_restart() {
        let health = Health::new(Duration::ZERO);
        health.sync_started();
        assert!(health.loop_turns() && !health.is_alive());
        health.loop_turned();
        assert!(!health.loop_turns());
    }

    #[test]
    fn a_node_that_is_not_eligible_is_alive_but_not_healthy() {
        let health = Health::new(Duration::from_secs(3600));
        health.sync_started();
        assert_eq!(codes(&health), [503, 200]);
        assert_eq!(health.healthz().1.last_updated, NEVER);
    }
}
