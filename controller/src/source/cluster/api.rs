//! List and watch requests for one kind. Objects stay raw text here, so that a bad one spoils only itself.

use std::time::Duration;

use async_compression::futures::bufread::GzipDecoder;
use futures::future::Either;
use futures::io::BufReader;
use futures::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING, HeaderValue, RETRY_AFTER};
use kube::api::{ListParams, WatchParams};
use kube::core::{Request, Status};

use super::failure::Failure;
use super::page::Page;
use super::servers::{Servers, Turn};
use crate::source::object::{HEADLESS_LABEL, Kind, PROXY_NAME_LABEL};

const PAGE_SIZE: u32 = 250;
/// How much of a refusal is read.
const LONGEST_REFUSAL: u64 = 1 << 16;

pub struct Api {
    pub servers: Servers,
    /// Where the last request went.
    turn: Turn,
    pub kind: Kind,
    labels: Option<String>,
    /// It only saves traffic: what it would leave out is skipped on arrival too.
    pub fields: Option<String>,
}

impl Api {
    pub fn new(servers: Servers, kind: Kind, node_name: &str) -> Self {
        let (labels, fields) = match kind {
            Kind::Node => (None, Some(format!("metadata.name={node_name}"))),
            Kind::Pod => (None, Some("status.phase!=Succeeded,status.phase!=Failed".into())),
            Kind::EndpointSlice => (Some(format!("!{PROXY_NAME_LABEL},!{HEADLESS_LABEL}")), None),
            Kind::Service => (Some(format!("!{PROXY_NAME_LABEL}")), Some("spec.clusterIP!=None".into())),
            _ => (None, None),
        };
        Self { turn: servers.turn(), servers, kind, labels, fields }
    }

    /// Whether discovery, which every client may read, says that the server has no such resource.
    pub async fn is_undiscovered(&self) -> bool {
        let client = self.servers.client();
        match in_time(self.servers.longest_silence, client.list_api_group_resources(self.kind.api_version()))
            .await
        {
            Ok(list) => list.resources.iter().all(|resource| resource.name != self.kind.resource()),
            Err(failure) => matches!(failure, Failure::Status { code: 404, .. }) && self.is_reached().await,
        }
    }

    /// A proxy that has lost its route answers 404 to everything. An API server always has `/version`.
    pub async fn is_reached(&self) -> bool {
        let client = self.servers.client();
        let request = hyper::Request::get("/version").body(Vec::new()).expect("the path is valid");
        let answer = in_time(self.servers.longest_silence, client.request_text(request)).await;
        matches!(answer, Ok(_) | Err(Failure::Status { code: 401 | 403, .. }))
    }

    /// Counts the failure of the last request, and leaves its address if another may do better.
    pub fn failed(&self, failure: &Failure) {
        self.servers.contact.failed(self.kind, failure);
        if failure.is_the_servers_fault() {
            self.servers.leave(self.turn);
        }
    }

    pub fn advice(&self, failure: &Failure) -> String {
        failure.advice(self.kind.resource(), self.servers.address_at(self.turn))
    }

    /// The server is asked to end each watch before the longest silence, which so means a dead connection.
    /// Watches that began together drift apart.
    pub fn watch_length(&self) -> Duration {
        let seconds = self.servers.longest_silence.as_secs();
        Duration::from_secs(fastrand::u64(seconds * 6 / 10..=seconds * 9 / 10))
    }

    fn request(&self) -> Request {
        let version = self.kind.api_version();
        let root = if version.contains('/') { "apis" } else { "api" };
        Request::new(format!("/{root}/{version}/{}", self.kind.resource()))
    }

    /// A list that `may_lag` comes from the server's cache, in one page, and costs it far less.
    pub async fn page(
        &mut self,
        continue_token: Option<String>,
        may_lag: bool,
    ) -> Result<Page<impl AsyncBufRead + Unpin + use<>>, Failure> {
        let parameters = ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            continue_token,
            ..if may_lag { ListParams::default().match_any() } else { ListParams::default().limit(PAGE_SIZE) }
        };
        let mut request = self.request().list(&parameters).map_err(kube::Error::BuildRequest)?;
        // It spares the server more in writes and encryption than it costs.
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        Page::new(self.send(request).await?, self.servers.longest_silence).await
    }

    pub async fn watch(
        &mut self,
        version: &str,
        length: Duration,
    ) -> Result<Lines<impl AsyncBufRead + Unpin + use<>>, Failure> {
        let parameters = WatchParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            timeout: Some(length.as_secs() as u32),
            ..WatchParams::default()
        };
        let request = self.request().watch(&parameters, version).map_err(kube::Error::BuildRequest)?;
        Ok(Lines { body: self.send(request).await?, longest_silence: self.servers.longest_silence })
    }

    /// kube's own calls keep the answer's headers to themselves.
    async fn send(
        &mut self,
        request: hyper::Request<Vec<u8>>,
    ) -> Result<impl AsyncBufRead + Unpin + use<>, Failure> {
        self.turn = self.servers.turn();
        let (client, limit) = (self.servers.client_at(self.turn), self.servers.longest_silence);
        let (head, body) = in_time(limit, client.send(request.map(Into::into))).await?.into_parts();
        self.servers.contact.classes.note(self.kind, &head.headers);
        let body = Box::pin(body.into_data_stream().map_err(std::io::Error::other)).into_async_read();
        let body = if head.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip") {
            let mut decoder = GzipDecoder::new(body);
            // So that it reads to the end, which frees the connection for the next request.
            decoder.multiple_members(true);
            Either::Left(BufReader::new(decoder))
        } else {
            Either::Right(body)
        };
        if head.status.is_success() {
            return Ok(body);
        }
        let mut text = Vec::new();
        in_time(limit, body.take(LONGEST_REFUSAL).read_to_end(&mut text)).await?;
        let message = serde_json::from_slice(&text)
            .map_or_else(|_| String::from_utf8_lossy(&text).trim().into(), |status: Status| status.message);
        let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Err(Failure::Status {
            code: head.status.as_u16(),
            message,
            retry_after: seconds.map(Duration::from_secs),
        })
    }
}

pub struct Lines<R> {
    body: R,
    longest_silence: Duration,
}

impl<R: AsyncBufRead + Unpin> Lines<R> {
    /// A line that the end of the stream cuts short is dropped: the next watch sends it again.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        let mut line = Vec::new();
        in_time(self.longest_silence, self.body.read_until(b'\n', &mut line)).await?;
        Ok(line.ends_with(b"\n").then_some(line))
    }
}

pub async fn in_time<T, E: Into<Failure>>(
    limit: Duration,
    step: impl Future<Output = Result<T, E>>,
) -> Result<T, Failure> {
    match tokio::time::timeout(limit, step).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(Failure::Connection(format!("silent or overloaded for {} s", limit.as_secs()))),
    }
}
