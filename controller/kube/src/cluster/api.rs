//! List and watch requests for one kind. Objects stay encoded here, so that a bad one spoils only itself.

use std::time::Duration;

use async_compression::futures::bufread::GzipDecoder;
use futures::future::Either;
use futures::io::BufReader;
use futures::{AsyncBufRead, AsyncReadExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use kube::api::{ListParams, WatchParams};
use kube::core::Request;
use serde::de::DeserializeOwned;

use super::answer::{Answer, Encoding};
use super::failure::{Failure, Status, with_timeout};
use super::item::Encoded;
use super::page::Page;
use super::servers::{Servers, Turn};
use crate::object::{HEADLESS_LABEL, Key, Kind, PROXY_NAME_LABEL};
use crate::protobuf;

const PAGE_SIZE: u32 = 250;
/// How much of an error response is read.
const LONGEST_REFUSAL: u64 = 1 << 16;
/// How much of a response that is not streamed is read. No object is larger.
const LONGEST_ANSWER: u64 = 4 << 20;

/// A server that has no protobuf answers in JSON.
const PROTOBUF_OR_JSON: &str = "application/vnd.kubernetes.protobuf, application/json";

/// How much of a list to ask for.
pub(super) enum Part {
    First,
    /// With the last page's token.
    Next(String),
    Whole,
    /// From the server's watch cache, which may lag but costs it far less.
    WholeFromCache,
}

pub(super) struct Api {
    pub servers: Servers,
    /// The address that the last request went to.
    turn: Turn,
    pub kind: Kind,
    /// The `apiVersion` that is followed.
    pub version: String,
    labels: Option<String>,
    /// The field selector. It only saves traffic: the objects that it excludes are also skipped on arrival.
    pub fields: Option<String>,
}

impl Api {
    pub(super) fn new(servers: Servers, kind: Kind, node_name: &str) -> Self {
        let (labels, fields) = match kind {
            Kind::Node => (None, Some(format!("metadata.name={node_name}"))),
            Kind::Pod => (None, Some("status.phase!=Succeeded,status.phase!=Failed".into())),
            Kind::EndpointSlice => (Some(format!("!{PROXY_NAME_LABEL},!{HEADLESS_LABEL}")), None),
            Kind::Service => (Some(format!("!{PROXY_NAME_LABEL}")), Some("spec.clusterIP!=None".into())),
            _ => (None, None),
        };
        Self { turn: servers.turn(), servers, kind, version: kind.api_version().into(), labels, fields }
    }

    pub(super) fn is_version_known(&self) -> bool {
        self.version == self.kind.api_version()
    }

    /// Counts the failure of the last request, and fails over if another address may work.
    pub(super) fn failed(&self, failure: &Failure) {
        self.servers.contact.failed(self.kind, failure);
        if failure.calls_for_failover() {
            self.servers.fail_over(self.turn);
        }
    }

    pub(super) fn advice(&self, failure: &Failure) -> String {
        failure.advice(self.kind.resource(), self.servers.address_at(self.turn))
    }

    /// The server is asked to end each watch before the timeout, so a timeout means a dead connection. The
    /// length is random, so that watches do not restart together.
    pub(super) fn watch_length(&self) -> Duration {
        let seconds = self.servers.longest_silence.as_secs();
        Duration::from_secs(fastrand::u64(seconds * 6 / 10..=seconds * 9 / 10))
    }

    /// An empty `namespace` is all of them.
    fn request(&self, namespace: &str) -> Request {
        let root = if self.version.contains('/') { "apis" } else { "api" };
        let scope = if namespace.is_empty() { String::new() } else { format!("namespaces/{namespace}/") };
        Request::new(format!("/{root}/{}/{scope}{}", self.version, self.kind.resource()))
    }

    pub(super) async fn get<T: DeserializeOwned>(&mut self, path: &str) -> Result<T, Failure> {
        let request = hyper::Request::get(path).body(Vec::new());
        let request = request.map_err(|error| Failure::Garbled(serde::de::Error::custom(error)))?;
        let (body, mut text) = (self.send(request).await?.body, Vec::new());
        with_timeout(self.servers.longest_silence, body.take(LONGEST_ANSWER).read_to_end(&mut text)).await?;
        serde_json::from_slice(&text).map_err(Failure::Garbled)
    }

    /// An up-to-date list of at most one object: the one with this key, or else any.
    pub(super) async fn sample(
        &mut self,
        key: Option<&Key>,
    ) -> Result<Page<impl AsyncBufRead + Unpin + use<>>, Failure> {
        let named =
            key.filter(|_| self.kind != Kind::Node).map(|key| format!("metadata.name={}", key.name.name));
        let parameters = ListParams {
            label_selector: self.labels.clone(),
            field_selector: self
                .fields
                .clone()
                .into_iter()
                .chain(named)
                .reduce(|all, next| all + "," + &next),
            ..ListParams::default().limit(1)
        };
        let request = self.request(key.map_or("", |key| &key.name.namespace));
        let request = request.list(&parameters).map_err(kube::Error::BuildRequest)?;
        Page::new(self.ask_for_objects(request).await?).await
    }

    pub(super) async fn page(
        &mut self,
        part: Part,
    ) -> Result<Page<impl AsyncBufRead + Unpin + use<>>, Failure> {
        let parameters = ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            ..match part {
                Part::First => ListParams::default().limit(PAGE_SIZE),
                Part::Next(token) => ListParams::default().limit(PAGE_SIZE).continue_token(&token),
                Part::Whole => ListParams::default(),
                Part::WholeFromCache => ListParams::default().match_any(),
            }
        };
        let mut request = self.request("").list(&parameters).map_err(kube::Error::BuildRequest)?;
        // Compressing costs the server less than writing and encrypting the full text.
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        Page::new(self.ask_for_objects(request).await?).await
    }

    pub(super) async fn watch(
        &mut self,
        version: &str,
        length: Duration,
    ) -> Result<Answer<impl AsyncBufRead + Unpin + use<>>, Failure> {
        let parameters = WatchParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            timeout: Some(length.as_secs() as u32),
            ..WatchParams::default()
        };
        let request = self.request("").watch(&parameters, version).map_err(kube::Error::BuildRequest)?;
        self.ask_for_objects(request).await
    }

    async fn ask_for_objects(
        &mut self,
        mut request: hyper::Request<Vec<u8>>,
    ) -> Result<Answer<impl AsyncBufRead + Unpin + use<>>, Failure> {
        if self.kind.schema().is_some() {
            request.headers_mut().insert(ACCEPT, HeaderValue::from_static(PROTOBUF_OR_JSON));
        }
        self.send(request).await
    }

    /// kube's own calls do not return the response's headers.
    async fn send(
        &mut self,
        request: hyper::Request<Vec<u8>>,
    ) -> Result<Answer<impl AsyncBufRead + Unpin + use<>>, Failure> {
        self.turn = self.servers.turn();
        let is_for_resource = request.uri().path().ends_with(self.kind.resource());
        let (client, timeout) = (self.servers.client_at(self.turn), self.servers.longest_silence);
        let (head, body) = with_timeout(timeout, client.send(request.map(Into::into))).await?.into_parts();
        // Discovery may fall under another flow schema than the resource does.
        if is_for_resource {
            self.servers.contact.classes.record(self.kind, &head.headers);
        }
        let body = Box::pin(body.into_data_stream().map_err(std::io::Error::other)).into_async_read();
        let body = if head.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip") {
            let mut decoder = GzipDecoder::new(body);
            // This makes it read to the end, which frees the connection for the next request.
            decoder.multiple_members(true);
            Either::Left(BufReader::new(decoder))
        } else {
            Either::Right(body)
        };
        let media_type = head.headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
        let is_protobuf = media_type.starts_with(protobuf::MEDIA_TYPE.as_bytes());
        if head.status.is_success() {
            let encoding = if is_protobuf { Encoding::Protobuf } else { Encoding::Json };
            return Ok(Answer { body, encoding, timeout });
        }
        let mut text = Vec::new();
        with_timeout(timeout, body.take(LONGEST_REFUSAL).read_to_end(&mut text)).await?;
        let status = match protobuf::open_envelope(&text) {
            Ok(message) if is_protobuf => Encoded::Protobuf(message),
            _ => Encoded::Json(String::from_utf8_lossy(&text)),
        };
        let message = Status::read(&status)
            .map_or_else(|_| String::from_utf8_lossy(&text).trim().into(), |status| status.message);
        let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Err(Failure::Status {
            code: head.status.as_u16(),
            message,
            retry_after: seconds.map(Duration::from_secs),
        })
    }
}
