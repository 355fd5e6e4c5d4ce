//! The read-only HTTP ports: metrics, health, and the Services' health checks.

mod fill_metrics;
mod health;
mod kube_proxy_metrics;
mod metrics;
mod process;
mod repair_metrics;
mod rule_metrics;
mod server;
mod service_health;
mod service_metrics;
mod tenant_metrics;

use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
pub use health::Health;
pub use metrics::Metrics;
use prometheus::IntCounterVec;
use serde_json::Value;
pub use server::{Server, Wildcard};
pub use service_health::ServiceHealth;

pub fn metrics_routes(metrics: Arc<Metrics>, mode: &'static str, settings: &Value) -> Router {
    let render = async move || match metrics.render() {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")).into_response(),
    };
    let settings = settings.to_string();
    Router::new()
        .route("/metrics", any(render))
        .route("/healthz", any(async || text_response("ok")))
        .route("/proxyMode", any(async move || text_response(mode)))
        .route("/configz", any(async move || json_response(settings)))
        .fallback(not_found)
}

pub fn health_routes(health: Arc<Health>, metrics: &Metrics) -> Router {
    let counted = |check: fn(&Health) -> (StatusCode, health::Report), answers: &IntCounterVec| {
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

async fn not_found() -> impl IntoResponse {
    (StatusCode::NOT_FOUND, text_response("404 page not found\n"))
}

fn status(passes: bool) -> StatusCode {
    if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

fn json_response(body: String) -> Response {
    response("application/json", body)
}

fn text_response(body: &str) -> Response {
    response("text/plain; charset=utf-8", body.into())
}

fn response(content_type: &'static str, body: String) -> Response {
    ([(header::CONTENT_TYPE, content_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")], body)
        .into_response()
}
