//! Follows an API server.

mod api;
mod peer_nodes;
#[cfg(test)]
mod tests;
mod watch;

use std::path::Path;

use anyhow::Context;
use hyper::Uri;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
pub use peer_nodes::has_node_peer;
use tidegate_core::model::Event;
use tokio::sync::mpsc::{self, Sender};

use super::Update;
use super::object::Kind;

/// Uses the pod's service account if there is no `kubeconfig`. `master` replaces the server's address in
/// either. Sends no request yet.
pub async fn connect(kubeconfig: Option<&Path>, master: Option<&str>) -> anyhow::Result<Client> {
    let master = master.map(server_url).transpose()?;
    let mut config = match kubeconfig {
        Some(path) => {
            let advice =
                || format!("cannot use the kubeconfig {}; check that kubectl works with it", path.display());
            let file = Kubeconfig::read_from(path).with_context(advice)?;
            Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.with_context(advice)?
        }
        None => in_cluster(master.as_ref()).context(
            "found no in-cluster configuration; outside a pod, pass --kubeconfig FILE, \
             or --manifests PATH to run without a cluster",
        )?,
    };
    let server = master.unwrap_or(config.cluster_url);
    config.cluster_url = server.clone();
    Client::try_from(config).with_context(|| {
        format!("cannot set up a client for {server}; check its certificates and credentials")
    })
}

fn server_url(master: &str) -> anyhow::Result<Uri> {
    let url = if master.contains("://") { master.into() } else { format!("https://{master}") };
    (url.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https"))))
        .with_context(|| format!("--master {master:?} is not a URL such as https://192.0.2.1:6443"))
}

/// A named server needs no service account, and is not sent its token in the clear.
fn in_cluster(master: Option<&Uri>) -> anyhow::Result<Config> {
    match master {
        None => Ok(Config::incluster()?),
        Some(url) if url.scheme_str() == Some("http") => Ok(Config::new(url.clone())),
        Some(url) => Ok(Config::incluster_dns().unwrap_or_else(|_| Config::new(url.clone()))),
    }
}

/// Every Node, once.
pub async fn list_peer_nodes(client: Client) -> anyhow::Result<Vec<Event>> {
    let (updates, mut received) = mpsc::channel(1);
    let list = async move {
        let common = watch::Common::new("", &updates);
        watch::Watch::new(api::Api::new(client, Kind::PeerNode, ""), &common).list().await
    };
    let collect = async {
        let mut events = Vec::new();
        while let Some(update) = received.recv().await {
            if let Update::Changes(changes) = update {
                events.extend(changes);
            }
        }
        events
    };
    let (outcome, events) = tokio::join!(list, collect);
    outcome.map(|()| events).map_err(|failure| anyhow::anyhow!(failure.advice(Kind::PeerNode.resource())))
}

/// Runs until `updates` is closed. Failures are reported there as problems, and retried.
pub async fn follow(client: Client, node_name: String, updates: Sender<Update>) -> anyhow::Result<()> {
    let common = watch::Common::new(&node_name, &updates);
    let watch = |kind| watch::Watch::new(api::Api::new(client.clone(), kind, &node_name), &common);
    let watches = Kind::FOLLOWED.map(|kind| async move { watch(kind).run().await });
    tokio::select! {
        _ = futures::future::join_all(watches) => {}
        () = watch(Kind::PeerNode).run_on_demand() => {}
        () = updates.closed() => {}
    }
    Ok(())
}
