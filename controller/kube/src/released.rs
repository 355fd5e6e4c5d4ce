//! What only callers of release 0.1.0 use. Each item is re-exported at its released path.

use std::path::PathBuf;

use tidegate_core::Problems;
pub use tidegate_core::text::printable;
use tokio::sync::mpsc::Sender;

use crate::cluster::{self, Servers};
use crate::{Kind, Update, manifests};

/// Runs until `updates` is closed. Failures are reported there as problems, and retried.
pub async fn follow_cluster(
    servers: Servers,
    node_name: String,
    updates: Sender<Update>,
) -> anyhow::Result<()> {
    follow_kinds(servers, node_name, &Kind::FOLLOWED, updates).await
}

/// Follows only these kinds.
pub async fn follow_kinds(
    servers: Servers,
    node_name: String,
    kinds: &[Kind],
    updates: Sender<Update>,
) -> anyhow::Result<()> {
    cluster::follow_noting(servers, node_name, kinds, None, Problems::default(), updates).await
}

/// Sends what is there now, then `Listed`, then one `Changes` for each save, until `updates` is closed.
pub async fn follow_manifests(
    path: PathBuf,
    node_name: String,
    updates: Sender<Update>,
) -> anyhow::Result<()> {
    manifests::follow_noting(path, node_name, None, Problems::default(), updates).await
}
