//! Looks up the names of flow schemas and priority levels. That takes a permission which the agent may lack.

use std::collections::BTreeSet;
use std::time::Duration;

use kube::api::ListParams;
use kube::core::{ObjectList, PartialObjectMeta, Request};
use tidegate_core::Backoff;
use tidegate_core::text::printable;

use super::flow_control::NamesByUid;
use super::servers::Servers;

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);

/// Asks for the names when a new UID appears, and again with backoff while one has no name.
pub(super) async fn keep_current(servers: &Servers) {
    let classes = &servers.contact.classes;
    let (mut asked_for, mut backoff) = (BTreeSet::new(), Backoff::new(FIRST_RETRY, LONGEST_RETRY));
    loop {
        let retry = tokio::time::sleep(backoff.delay().mul_f64(0.5 + fastrand::f64() / 2.0));
        tokio::select! {
            () = classes.until_unnamed(&asked_for) => backoff.reset(),
            () = retry, if !classes.unnamed().is_empty() => {
                // Two steps at a time: the usual cause is a missing permission, which lasts.
                backoff.advance();
                backoff.advance();
            }
        }
        // A new flow schema appears on every node at about the same time.
        tokio::time::sleep(FIRST_RETRY.mul_f64(fastrand::f64())).await;
        asked_for = classes.unnamed();
        match names(servers).await {
            Ok(names) => classes.set_names(names),
            Err(error) => tracing::debug!("cannot name the flow schema: {}", printable(&error.to_string())),
        }
    }
}

async fn names(servers: &Servers) -> anyhow::Result<NamesByUid> {
    let (client, mut names) = (servers.client(), NamesByUid::new());
    for resource in ["flowschemas", "prioritylevelconfigurations"] {
        let request = Request::new(format!("/apis/flowcontrol.apiserver.k8s.io/v1/{resource}"));
        let answer = client.request(request.list_metadata(&ListParams::default().match_any())?);
        let list: ObjectList<PartialObjectMeta> =
            tokio::time::timeout(servers.longest_silence, answer).await??;
        names.extend(list.items.into_iter().filter_map(|item| item.metadata.uid.zip(item.metadata.name)));
    }
    Ok(names)
}
