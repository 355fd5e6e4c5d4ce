//! Takes the start-up taint off this node once it is programmed.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tidegate_core::text::printable;
use tidegate_core::{Backoff, Problems};
use tidegate_kube::cluster::Servers;
use tokio::time::{sleep, timeout};

use crate::health::Health;

const READY_POLL: Duration = Duration::from_millis(100);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));
const TIMEOUT: Duration = Duration::from_secs(30);

/// Ends when the Node has no taint with this key. Until then, `status` shows why it cannot be removed.
pub async fn remove_when_ready(
    servers: Servers,
    node: String,
    key: String,
    health: Arc<Health>,
    problems: Problems,
) {
    while !health.is_ready() {
        sleep(READY_POLL).await;
    }
    let mut backoff = BACKOFF;
    loop {
        let nodes = Api::all(servers.client());
        let cause = match timeout(TIMEOUT, remove(&nodes, &node, &key)).await {
            Ok(Ok(())) => return problems.set("taint", []),
            // Somebody else wrote the Node first.
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => None,
            Ok(Err(kube::Error::Api(status))) if status.code == 403 => {
                Some(format!("{}; grant get and patch on nodes in the agent's ClusterRole", status.message))
            }
            Ok(Err(kube::Error::Api(status))) => Some(status.message),
            Ok(Err(error)) => Some(anyhow!(error).root_cause().to_string()),
            Err(_) => Some("the API server does not answer".into()),
        };
        // A conflict is retried soon.
        if cause.is_some() {
            backoff.advance();
        } else {
            backoff.reset();
        }
        let problem =
            |cause| printable(&format!("cannot remove the taint {key} from Node {node}: {cause}; retrying"));
        problems.set("taint", cause.map(problem));
        sleep(backoff.delay().mul_f64(0.5 + fastrand::f64())).await;
    }
}

async fn remove(nodes: &Api<Node>, name: &str, key: &str) -> kube::Result<()> {
    let Node { metadata, spec, .. } = nodes.get(name).await?;
    let mut taints = spec.and_then(|spec| spec.taints).unwrap_or_default();
    if taints.extract_if(.., |taint| taint.key == key).count() > 0 {
        // A patch replaces the whole list. With the version, the server refuses it if the Node has changed.
        let patch =
            json!({"metadata": {"resourceVersion": metadata.resource_version}, "spec": {"taints": taints}});
        nodes.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        tracing::info!("removed the taint {key} from Node {name}");
    }
    Ok(())
}
