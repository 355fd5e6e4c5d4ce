//! The API server's addresses, and which of them is in use.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hyper::Uri;
use kube::{Client, Config};

use super::client::{self, kubeconfig};
use super::contact::Contact;

/// For TCP and TLS together. After it, the next address is tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, clap::Args)]
pub struct ApiOptions {
    /// How long the API server may be silent before the connection counts as dead
    #[arg(long, value_name = "SECONDS", default_value_t = 50)]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=300))]
    pub api_timeout: u32,

    /// The name to expect in the API server's certificate [default: the kubeconfig's, or each address's host]
    #[arg(long, value_name = "NAME")]
    pub api_tls_name: Option<String>,
}

/// Clones share the choice of address.
#[derive(Clone)]
pub struct Servers {
    all: Arc<[(String, Client)]>,
    /// Goes up with each failover.
    turn: Arc<AtomicUsize>,
    /// The timeout of each read from the server.
    pub longest_silence: Duration,
    pub contact: Contact,
    /// The first lists may come from the server's cache. Set it only on a node with no maps: on any other, a
    /// lagging list would undo what is in force.
    pub first_lists_may_lag: bool,
    pub(super) all_nodes: Arc<tokio::sync::Notify>,
}

/// The address that a request went to.
#[derive(Clone, Copy, Default)]
pub(super) struct Turn(usize);

impl Servers {
    /// From now on every Node is watched, and not only while a policy needs that.
    pub fn follow_all_nodes(&self) {
        self.all_nodes.notify_one();
    }

    /// Uses the pod's service account if there is no `kubeconfig`. `masters`, with commas between them,
    /// replace the server's address in either. Sends no request yet.
    pub async fn new(kubeconfig: Option<&Path>, masters: Option<&str>, options: &ApiOptions) -> Result<Self> {
        let mut urls = masters.map(server_urls).transpose()?.unwrap_or_default();
        let mut config = match kubeconfig {
            Some(path) => kubeconfig::read(path, urls.first()).with_context(|| {
                format!("cannot use the kubeconfig {}; check that kubectl works with it", path.display())
            })?,
            None => in_cluster(urls.first()).context(
                "found no in-cluster configuration; outside a pod, pass --kubeconfig FILE, \
                 or --manifests PATH to run without a cluster",
            )?,
        };
        if urls.is_empty() {
            urls.push(config.cluster_url.clone());
        }
        // Each agent has its own order, so that a server's agents spread over all the others when it fails.
        fastrand::shuffle(&mut urls);

        let longest_silence = Duration::from_secs(options.api_timeout.into());
        config.connect_timeout = Some(CONNECT_TIMEOUT.min(longest_silence));
        config.tls_server_name = options.api_tls_name.clone().or(config.tls_server_name);
        let with_client = |url: Uri| {
            let name = url.to_string().trim_end_matches('/').to_owned();
            config.cluster_url = url;
            let client = client::new(config.clone()).with_context(|| {
                format!("cannot set up a client for {name}; check its certificates and credentials")
            })?;
            Ok((name, client))
        };
        let all = urls.into_iter().map(with_client).collect::<Result<_>>()?;
        Ok(Self {
            all,
            turn: Arc::default(),
            longest_silence,
            contact: Contact::new()?,
            first_lists_may_lag: false,
            all_nodes: Arc::default(),
        })
    }

    /// The client of the address in use now. It does not retry.
    pub fn client(&self) -> Client {
        self.client_at(self.turn()).clone()
    }

    pub fn every_client(&self) -> impl Iterator<Item = Client> {
        self.all.iter().map(|(_, client)| client.clone())
    }

    pub fn address(&self) -> &str {
        self.address_at(self.turn())
    }

    /// One for each address, without failover.
    pub fn each(&self) -> impl Iterator<Item = Self> {
        self.all.iter().map(|one| Self { all: [one.clone()].into(), ..self.clone() })
    }

    pub(super) fn count(&self) -> usize {
        self.all.len()
    }

    pub(super) fn turn(&self) -> Turn {
        Turn(self.turn.load(Ordering::Relaxed))
    }

    pub(super) fn client_at(&self, Turn(turn): Turn) -> &Client {
        &self.all[turn % self.count()].1
    }

    pub(super) fn address_at(&self, Turn(turn): Turn) -> &str {
        &self.all[turn % self.count()].0
    }

    /// Moves on to the next address: once, however many requests fail together.
    pub(super) fn fail_over(&self, failed: Turn) {
        let advance =
            || self.turn.compare_exchange(failed.0, failed.0 + 1, Ordering::Relaxed, Ordering::Relaxed);
        if self.count() > 1 && advance().is_ok() {
            self.contact.count_failover();
            tracing::info!("the API server at {} failed: trying {}", self.address_at(failed), self.address());
        }
    }
}

fn server_urls(masters: &str) -> Result<Vec<Uri>> {
    let urls = masters.split(',').map(str::trim).map(kubeconfig::server_url).collect::<Result<Vec<_>>>();
    let urls = urls.map_err(|error| anyhow!("--master {error}"))?;
    // All addresses get the same credentials.
    ensure!(
        urls.iter().all(|url| url.scheme() == urls[0].scheme()),
        "--master {masters:?} mixes http and https"
    );
    Ok(urls)
}

/// A named server needs no service account, and is not sent its token in the clear.
fn in_cluster(master: Option<&Uri>) -> Result<Config> {
    match master {
        None => Ok(Config::incluster()?),
        Some(url) if url.scheme_str() == Some("http") => Ok(Config::new(url.clone())),
        Some(url) => Ok(Config::incluster_dns().unwrap_or_else(|_| Config::new(url.clone()))),
    }
}

#[test]
fn a_bad_address_is_named() {
    let error = |masters| server_urls(masters).unwrap_err().to_string();
    assert_eq!(server_urls("a:6443, https://[fd00::1]").unwrap(), ["https://a:6443", "https://[fd00::1]"]);
    assert!(error("a,ftp://b").starts_with(r#"--master "ftp://b" is not a URL"#));
    assert!(error("a,").starts_with(r#"--master "" is not a URL"#));
    assert!(error("a,http://b").ends_with("mixes http and https"));
}
