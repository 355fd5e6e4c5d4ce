//! The API server as a user sees it, with the user's own kubeconfig and rights. `kubectl tidegate` works through this.

mod exec;
mod kubeconfig;
mod objects;
mod policies;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
pub use exec::{Line, Output, Process};
use kube::Client;
use kube::api::ListParams;
use kube::core::Request;
pub use objects::{Node, Pod};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Kind;

const PAGE: u32 = 500;

#[derive(Clone)]
pub struct User {
    client: Client,
    timeout: Duration,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: kube::core::ListMeta,
    items: Vec<T>,
}

impl User {
    /// `None` means what it does to kubectl. `timeout` is that of each read.
    pub fn new(kubeconfig: Option<&Path>, context: Option<&str>, timeout: Duration) -> Result<Self> {
        let config = kubeconfig::read(kubeconfig, context).context("cannot use the kubeconfig")?;
        Ok(Self { client: super::client::new(config).context("cannot use the kubeconfig")?, timeout })
    }

    /// That of the context.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    async fn list<T: DeserializeOwned>(
        &self,
        kind: Kind,
        namespace: Option<&str>,
        params: ListParams,
    ) -> Result<Vec<T>> {
        let (mut all, mut params) = (Vec::new(), params.limit(PAGE));
        loop {
            let page = self.read(collection(kind, namespace).list(&params)?).await;
            let page: Page<T> = page.with_context(|| format!("cannot list {}", kind.resource()))?;
            all.extend(page.items);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    async fn read<T: DeserializeOwned>(&self, request: hyper::Request<Vec<u8>>) -> Result<T> {
        let answer = tokio::time::timeout(self.timeout, self.client.request(request)).await;
        answer.map_err(|_| anyhow!("the API server gave no answer in {:?}", self.timeout))?.map_err(plain)
    }
}

fn collection(kind: Kind, namespace: Option<&str>) -> Request {
    let root = if kind.api_version().contains('/') { "apis" } else { "api" };
    let scope = namespace.filter(|_| kind.is_namespaced()).map(|it| format!("namespaces/{it}/"));
    Request::new(format!("/{root}/{}/{}{}", kind.api_version(), scope.unwrap_or_default(), kind.resource()))
}

/// The API server answered with an error.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Refusal {
    code: u16,
    message: String,
}

/// kube's own messages repeat their causes, and dump whole structs.
fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => Refusal { code: status.code, message: status.message }.into(),
        other => anyhow!("{}", anyhow::Error::new(other).root_cause()),
    }
}

/// Whether the user lacks the right to do what failed.
pub fn is_forbidden(error: &anyhow::Error) -> bool {
    has_code(error, 403)
}

fn has_code(error: &anyhow::Error, code: u16) -> bool {
    error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.code == code)
}
