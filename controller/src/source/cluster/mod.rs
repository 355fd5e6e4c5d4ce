//! Follows an API server.

mod api;
#[cfg(test)]
mod tests;
mod watch;

use std::path::Path;
use std::sync::atomic::AtomicUsize;

use anyhow::Context;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tokio::sync::mpsc::Sender;

use super::Update;
use super::object::Kind;

/// Uses the pod's service account if there is no `kubeconfig`. Sends no request yet.
pub async fn connect(kubeconfig: Option<&Path>) -> anyhow::Result<Client> {
    let config = match kubeconfig {
        Some(path) => {
            let advice =
                || format!("cannot use the kubeconfig {}; check that kubectl works with it", path.display());
            let file = Kubeconfig::read_from(path).with_context(advice)?;
            Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.with_context(advice)?
        }
        None => Config::incluster().context(
            "found no in-cluster configuration; outside a pod, pass --kubeconfig FILE, \
             or --manifests PATH to run without a cluster",
        )?,
    };
    let server = config.cluster_url.clone();
    Client::try_from(config).with_context(|| {
        format!("cannot set up a client for {server}; check its certificates and credentials")
    })
}

/// Runs until `updates` is closed. Failures are reported there as problems, and retried.
pub async fn follow(client: Client, node_name: String, updates: Sender<Update>) -> anyhow::Result<()> {
    let unlisted = AtomicUsize::new(Kind::ALL.len());
    let watches = Kind::ALL.map(|kind| {
        let api = api::Api::new(client.clone(), kind, &node_name);
        watch::Watch::new(api, &node_name, &updates, &unlisted).run()
    });
    tokio::select! {
        _ = futures::future::join_all(watches) => {}
        () = updates.closed() => {}
    }
    Ok(())
}
