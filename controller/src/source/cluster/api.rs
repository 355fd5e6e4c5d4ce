//! List and watch requests for one kind. Objects stay raw text here, so that a bad one spoils only itself.

use std::time::Duration;

use futures::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use kube::Client;
use kube::api::{ListParams, WatchParams};
use kube::core::Request;

use crate::source::object::{HEADLESS_LABEL, Kind, PROXY_NAME_LABEL};

const PAGE_SIZE: u32 = 250;
/// The server ends each watch within this range, so a longer silence means a dead connection.
const WATCH_SECONDS: std::ops::Range<u32> = 30..45;
const LONGEST_SILENCE: Duration = Duration::from_secs(50);

#[derive(Debug)]
pub enum Failure {
    /// The server said no.
    Status {
        code: u16,
        message: String,
    },
    Connection(String),
    Garbled(serde_json::Error),
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Status { code: status.code, message: status.message },
            other => Self::Connection(anyhow::Error::new(other).root_cause().to_string()),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Connection(anyhow::Error::new(error).root_cause().to_string())
    }
}

impl Failure {
    pub fn advice(&self, resource: &str) -> String {
        match self {
            Self::Status { code: 401, .. } => {
                format!(
                    "cannot watch {resource}: the API server refused the credentials; renew the token or certificate"
                )
            }
            Self::Status { code: 403, message } => format!(
                "cannot watch {resource}: {message}; grant list and watch on {resource} in the agent's ClusterRole"
            ),
            Self::Status { code, message } => {
                format!("cannot watch {resource}: the API server answered {code}: {message}; retrying")
            }
            Self::Connection(cause) => format!(
                "cannot watch {resource}: the API server is unreachable: {cause}; retrying. If it is known only by \
                 its ClusterIP, give its real address with --kubeconfig or KUBERNETES_SERVICE_HOST"
            ),
            Self::Garbled(error) => format!(
                "cannot watch {resource}: the answer is not what an API server sends ({error}); check the server's address"
            ),
        }
    }
}

pub struct Api {
    client: Client,
    pub kind: Kind,
    labels: Option<String>,
    /// It only saves traffic: what it would leave out is skipped on arrival too.
    pub fields: Option<String>,
}

impl Api {
    pub fn new(client: Client, kind: Kind, node_name: &str) -> Self {
        let (labels, fields) = match kind {
            Kind::Node => (None, Some(format!("metadata.name={node_name}"))),
            Kind::Pod => (None, Some("status.phase!=Succeeded,status.phase!=Failed".into())),
            Kind::EndpointSlice => (Some(format!("!{PROXY_NAME_LABEL},!{HEADLESS_LABEL}")), None),
            Kind::Service => (Some(format!("!{PROXY_NAME_LABEL}")), Some("spec.clusterIP!=None".into())),
            _ => (None, None),
        };
        Self { client, kind, labels, fields }
    }

    /// Whether discovery, which every client may read, says that the server has no such resource.
    pub async fn is_undiscovered(&self) -> bool {
        match in_time(self.client.list_api_group_resources(self.kind.api_version())).await {
            Ok(list) => list.resources.iter().all(|resource| resource.name != self.kind.resource()),
            Err(failure) => matches!(failure, Failure::Status { code: 404, .. }),
        }
    }

    fn request(&self) -> Request {
        let version = self.kind.api_version();
        let root = if version.contains('/') { "apis" } else { "api" };
        Request::new(format!("/{root}/{version}/{}", self.kind.resource()))
    }

    pub async fn page(&self, continue_token: Option<String>) -> Result<Vec<u8>, Failure> {
        let parameters = ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            limit: Some(PAGE_SIZE),
            continue_token,
            ..ListParams::default()
        };
        let request = self.request().list(&parameters).map_err(kube::Error::BuildRequest)?;
        let mut body = Box::pin(in_time(self.client.request_stream(request)).await?);
        let mut page = Vec::new();
        // Piece by piece, so that a slow link is not taken for a dead one.
        while in_time((&mut body).take(1 << 16).read_to_end(&mut page)).await? > 0 {}
        Ok(page)
    }

    pub async fn watch(&self, version: &str) -> Result<Lines<impl AsyncBufRead + Unpin + use<>>, Failure> {
        let parameters = WatchParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            timeout: Some(fastrand::u32(WATCH_SECONDS)),
            ..WatchParams::default()
        };
        let request = self.request().watch(&parameters, version).map_err(kube::Error::BuildRequest)?;
        Ok(Lines(Box::pin(in_time(self.client.request_stream(request)).await?)))
    }
}

pub struct Lines<R>(R);

impl<R: AsyncBufRead + Unpin> Lines<R> {
    /// A line that the end of the stream cuts short is dropped: the next watch sends it again.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        let mut line = Vec::new();
        in_time(self.0.read_until(b'\n', &mut line)).await?;
        Ok(line.ends_with(b"\n").then_some(line))
    }
}

async fn in_time<T, E: Into<Failure>>(step: impl Future<Output = Result<T, E>>) -> Result<T, Failure> {
    match tokio::time::timeout(LONGEST_SILENCE, step).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => {
            Err(Failure::Connection(format!("silent or overloaded for {} s", LONGEST_SILENCE.as_secs())))
        }
    }
}
