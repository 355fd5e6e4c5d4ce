//! The HTTP server of the metrics and the health checks. It keeps trying a busy port, which kube-proxy or the
//! previous agent may hold.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt};
use tidegate_core::Problems;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::{AbortHandle, JoinSet};

const QUICK_RETRY: Duration = Duration::from_millis(50);
const BIND_RETRY: Duration = Duration::from_secs(1);
/// For a connection on which no request comes. It is longer than a scrape interval.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// One more closes the oldest, so that idle clients cannot lock out a probe.
const MAX_CONNECTIONS: usize = 128;
/// For a request's line and headers. No route reads a body.
const MAX_HEAD_BYTES: usize = 16 << 10;

/// What a wildcard address covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wildcard {
    BothFamilies,
    OwnFamily,
}

/// Dropping it closes the port and its connections.
pub struct Server(AbortHandle);

impl Server {
    pub fn start(
        purpose: String,
        address: SocketAddr,
        wildcard: Wildcard,
        routes: Router,
        problems: Problems,
    ) -> Self {
        let problem = PortProblem { purpose, address, problems };
        let task = tokio::spawn(async move {
            if let Some(listener) = keep_binding(wildcard, problem).await {
                accept(listener, routes).await;
            }
        });
        Self(task.abort_handle())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A problem that `status` lists until this is dropped.
struct PortProblem {
    purpose: String,
    address: SocketAddr,
    problems: Problems,
}

impl PortProblem {
    fn set(&self, error: Option<io::Error>) {
        let Self { purpose, address, problems } = self;
        let message = error.map(|error| format!("cannot serve {purpose} on {address}, retrying: {error}"));
        problems.set(&format!("listen/{purpose}/{address}"), message);
    }
}

impl Drop for PortProblem {
    fn drop(&mut self) {
        self.set(None);
    }
}

/// `None` for the IPv6 half of a wildcard, on a kernel without IPv6.
async fn keep_binding(wildcard: Wildcard, problem: PortProblem) -> Option<TcpListener> {
    if let Ok(listener) = bind(problem.address, wildcard) {
        return Some(listener);
    }
    // A port that passes from one Service to another is free in a moment, and no cause for a warning.
    tokio::time::sleep(QUICK_RETRY).await;
    loop {
        match bind(problem.address, wildcard) {
            Ok(listener) => return Some(listener),
            Err(error) if wildcard == Wildcard::OwnFamily && lacks_family(&error) => return None,
            Err(error) => problem.set(Some(error)),
        }
        tokio::time::sleep(BIND_RETRY).await;
    }
}

fn lacks_family(error: &io::Error) -> bool {
    error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32)
}

fn bind(address: SocketAddr, wildcard: Wildcard) -> io::Result<TcpListener> {
    if wildcard == Wildcard::BothFamilies && address.ip().is_unspecified() {
        match listen((Ipv6Addr::UNSPECIFIED, address.port()).into(), wildcard) {
            Err(error) if lacks_family(&error) => {}
            outcome => return outcome,
        }
    }
    listen(address, wildcard)
}

fn listen(address: SocketAddr, wildcard: Wildcard) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if address.is_ipv6() {
        setsockopt(&socket, sockopt::Ipv6V6Only, &(wildcard == Wildcard::OwnFamily))?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(1024)
}

async fn accept(listener: TcpListener, routes: Router) -> Infallible {
    let mut http = http1::Builder::new();
    // Go capitalises header names, and a load balancer may match them byte for byte.
    http.title_case_headers(true).half_close(true).timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    http.max_buf_size(MAX_HEAD_BYTES);
    let (mut connections, mut by_age) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    let service = TowerToHyperService::new(routes.clone());
                    by_age.retain(|connection| !connection.is_finished());
                    if by_age.len() == MAX_CONNECTIONS {
                        by_age.pop_front().inspect(AbortHandle::abort);
                    }
                    by_age.push_back(connections.spawn(http.serve_connection(TokioIo::new(stream), service)));
                }
                // Out of descriptors, most likely. Trying again at once would spin.
                Err(_) => tokio::time::sleep(QUICK_RETRY).await,
            },
        }
    }
}

pub async fn not_found() -> impl IntoResponse {
    (StatusCode::NOT_FOUND, text_response("404 page not found\n"))
}

pub fn json_response(body: String) -> Response {
    response("application/json", body)
}

pub fn text_response(body: &str) -> Response {
    response("text/plain; charset=utf-8", body.into())
}

fn response(content_type: &'static str, body: String) -> Response {
    ([(header::CONTENT_TYPE, content_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")], body)
        .into_response()
}
