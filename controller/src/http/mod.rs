//! The read-only HTTP ports: metrics and health.

mod health;
mod metrics;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
pub use health::Health;
pub use metrics::Metrics;
use tokio::net::TcpListener;

use crate::problems::Problems;

const BIND_RETRY: Duration = Duration::from_secs(1);

pub fn metrics_routes(metrics: Arc<Metrics>) -> Router {
    let render = async move || match metrics.render() {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")).into_response(),
    };
    Router::new().route("/metrics", get(render)).route("/healthz", get(async || "ok"))
}

pub fn health_routes(health: Arc<Health>) -> Router {
    Router::new()
        .route("/readyz", get(health::readyz))
        .route("/healthz", get(health::healthz))
        .route("/livez", get(health::livez))
        .with_state(health)
}

/// Keeps trying a busy port: kube-proxy or the previous agent may still hold it.
pub async fn serve(
    purpose: &'static str,
    address: SocketAddr,
    routes: Router,
    problems: Problems,
) -> anyhow::Result<()> {
    let key = format!("listen/{purpose}");
    loop {
        match bind(address).await {
            Ok(listener) => {
                problems.set(&key, None);
                return Ok(axum::serve(listener, routes).await?);
            }
            Err(error) => {
                problems.set(&key, Some(format!("cannot serve {purpose} on {address}, retrying: {error}")))
            }
        }
        tokio::time::sleep(BIND_RETRY).await;
    }
}

/// As in kube-proxy, `0.0.0.0` means every address of both families.
async fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    if address.ip().is_unspecified()
        && let Ok(listener) = bind_both_families(address.port())
    {
        return Ok(listener);
    }
    TcpListener::bind(address).await
}

fn bind_both_families(port: u16) -> std::io::Result<TcpListener> {
    let socket = tokio::net::TcpSocket::new_v6()?;
    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::Ipv6V6Only, &false)?;
    socket.set_reuseaddr(true)?;
    socket.bind(SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), port))?;
    socket.listen(1024)
}
