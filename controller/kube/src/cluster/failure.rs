//! Why a request failed, and what to do about it.

use std::time::Duration;

use serde::Deserialize;

use super::item::Encoded;
use crate::protobuf::{Reader, schema};

/// The body of a refusal, or the object of an `ERROR` event.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Status {
    pub code: u16,
    pub message: String,
}

impl Status {
    pub(super) fn read(object: &Encoded) -> serde_json::Result<Self> {
        match object {
            Encoded::Json(text) => serde_json::from_str(text),
            Encoded::Protobuf(message) => Self::deserialize(Reader::new(message, schema::STATUS)),
        }
    }
}

#[derive(Debug)]
pub(super) enum Failure {
    /// The server answered with an error.
    Status {
        code: u16,
        message: String,
        retry_after: Option<Duration>,
    },
    Connection(String),
    Garbled(serde_json::Error),
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                Self::Status { code: status.code, message: status.message, retry_after: None }
            }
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
    pub(super) const REASONS: [&str; 5] = ["unreachable", "throttled", "expired", "refused", "error"];

    /// One of [`Self::REASONS`].
    pub(super) fn reason(&self) -> &'static str {
        match self {
            Self::Connection(_) => "unreachable",
            Self::Status { code: 429, .. } => "throttled",
            Self::Status { code: 410, .. } => "expired",
            Self::Status { code: 401 | 403, .. } => "refused",
            Self::Status { .. } | Self::Garbled(_) => "error",
        }
    }

    pub(super) fn retry_after(&self) -> Option<Duration> {
        if let Self::Status { retry_after, .. } = self { *retry_after } else { None }
    }

    /// Whether another address may work. After a 429, failing over would only move the load.
    pub(super) fn calls_for_failover(&self) -> bool {
        !matches!(self, Self::Status { code: code @ ..500, .. } if *code != 404)
    }

    /// Whether the same version or page can be requested again.
    pub(super) fn allows_resuming(&self) -> bool {
        matches!(self, Self::Connection(_) | Self::Status { code: 401 | 403 | 429 | 502 | 503, .. })
    }

    pub(super) fn advice(&self, resource: &str, address: &str) -> String {
        let cause = match self {
            Self::Status { code: 401, .. } => {
                "the API server refused the credentials; renew the token or certificate".into()
            }
            Self::Status { code: 403, message, .. } => {
                format!("{message}; grant list and watch on {resource} in the agent's ClusterRole")
            }
            Self::Status { code: 429, .. } => {
                "the API server is throttling the agent (429); retrying. If it \
                 lasts, give the agent's priority level more shares"
                    .into()
            }
            Self::Status { code, message, .. } => {
                format!("the API server answered {code}: {message}; retrying")
            }
            Self::Connection(cause) if cause.contains("not valid for name") => {
                format!("{address}: {cause}; give a name that the certificate has with --api-tls-name")
            }
            Self::Connection(cause) => format!(
                "the API server at {address} is unreachable: {cause}; retrying. If that is its ClusterIP, which \
                 nothing serves before the agent has read the cluster, give its real addresses with --master"
            ),
            Self::Garbled(error) => {
                format!(
                    "the answer of {address} is not what an API server sends ({error}); check the address"
                )
            }
        };
        format!("cannot watch {resource}: {cause}")
    }
}

pub(super) async fn with_timeout<T, E: Into<Failure>>(
    timeout: Duration,
    step: impl Future<Output = Result<T, E>>,
) -> Result<T, Failure> {
    match tokio::time::timeout(timeout, step).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(Failure::Connection(format!("silent or overloaded for {} s", timeout.as_secs()))),
    }
}
