//! The routes of the metrics port, which are kube-proxy's.

use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::any;
use serde_json::Value;

use super::Metrics;
use crate::http::{json_response, not_found, text_response};

pub fn routes(metrics: Arc<Metrics>, mode: &'static str, settings: &Value) -> Router {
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
