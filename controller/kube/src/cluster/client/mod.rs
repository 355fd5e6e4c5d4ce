//! A client for one address of the API server. It accepts the same certificates, tokens and proxies as
//! client-go. kube's own client accepts fewer.

mod credentials;
pub(super) mod kubeconfig;
mod plugin;
mod proxy;
mod tls;

use std::sync::Arc;

use anyhow::{Context, Result};
use credentials::Credentials;
use hyper::{Request, Response, StatusCode};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use plugin::Issued;
use proxy::Proxy;
use tokio::sync::Mutex;
use tower::{BoxError, ServiceBuilder};

/// `config.proxy_url` is the kubeconfig's own. Without one, the environment decides.
pub(super) fn new(config: Config) -> Result<Client> {
    let (proxy, mut issued) = (Proxy::of(&config)?, None);
    let credentials = Credentials::read(&config, &mut issued)?;
    let client = connect(&config, proxy.clone(), &credentials)?;
    let namespace = config.default_namespace.clone();
    let session = Mutex::new(Session { credentials, issued, client, is_refused: false });
    let rotating = Arc::new(Rotating { config, proxy, session });
    Ok(Client::new(tower::service_fn(move |request| rotating.clone().send(request)), namespace))
}

struct Rotating {
    config: Config,
    proxy: Option<Proxy>,
    session: Mutex<Session>,
}

/// An open connection keeps the certificate of its handshake, so new credentials get new connections.
struct Session {
    credentials: Credentials,
    issued: Option<Issued>,
    client: Client,
    /// The server has answered 401, and the credentials have not been read since.
    is_refused: bool,
}

impl Rotating {
    async fn send(self: Arc<Self>, request: Request<Body>) -> kube::Result<Response<Body>> {
        let this = self.clone();
        // A credential plugin may take long.
        let client = tokio::task::spawn_blocking(move || this.current()).await;
        let response = client.map_err(|error| kube::Error::Service(error.into()))?.send(request).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            self.session.lock().await.is_refused = true;
        }
        Ok(response)
    }

    /// Files that are missing or half written leave the last credentials in use.
    fn current(&self) -> Client {
        let session = &mut *self.session.blocking_lock();
        session.issued.take_if(|_| session.is_refused);
        let renewed = Credentials::read(&self.config, &mut session.issued).and_then(|credentials| {
            if credentials != session.credentials {
                session.client = connect(&self.config, self.proxy.clone(), &credentials)?;
                session.credentials = credentials;
            }
            session.is_refused = false;
            Ok(())
        });
        match renewed {
            Err(error) if session.is_refused => tracing::warn!("cannot renew the credentials: {error:#}"),
            Err(error) => tracing::debug!("keeping the last credentials: {error:#}"),
            Ok(()) => {}
        }
        session.client.clone()
    }
}

fn connect(config: &Config, proxy: Option<Proxy>, credentials: &Credentials) -> Result<Client> {
    let mut config = config.clone();
    config.auth_info.token = credentials.token.as_deref().map(Into::into);
    (config.auth_info.token_file, config.auth_info.exec) = (None, None);
    let tls = tls::settings(&config, credentials)?;

    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http();
    if let Some(name) = &config.tls_server_name {
        let name = name.clone().try_into().with_context(|| format!("{name:?} is not a server's name"))?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let dial = tower::service_fn(move |server| Box::pin(proxy::dial(proxy.clone(), tls.clone(), server)));
    let mut connector = TimeoutConnector::new(https.enable_http1().wrap_connector(dial));
    connector.set_connect_timeout(config.connect_timeout);
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build::<_, Body>(connector);
    // No retry layer: kube's retries 15 times with no jitter, no report and no failover.
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}
