//! Whether the agent could list from each address of the API server.

use anyhow::Result;
use tidegate_kube::cluster;

use super::{Finding, Level, Report};
use crate::config::Options;

/// On a node with no flag for a cluster, there is nothing to try.
pub fn examine(report: &mut Report, options: &Options) -> Result<()> {
    let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    let names_cluster = options.proxy.kubeconfig.is_some() || options.proxy.master.is_some();
    if options.manifests.is_none() && (is_in_pod || names_cluster) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let finding = runtime.block_on(try_each(options)).unwrap_or_else(|error| {
            Finding::new(Level::Fail, format!("{error:#}"), "mend that, or the agent will not start")
        });
        report.add("api-server", finding);
    }
    Ok(())
}

async fn try_each(options: &Options) -> Result<Finding> {
    let mut each: Vec<_> = options.api_servers().await?.iter().flat_map(cluster::Servers::each).collect();
    each.sort_by(|one, other| one.address().cmp(other.address()));
    let outcomes = futures::future::join_all(each.iter().cloned().map(cluster::try_listing)).await;
    // The agent's wording says that it tries again.
    let failure = |error: anyhow::Error| error.to_string().replace("; retrying", "");
    let failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).map(failure).collect();
    Ok(if failures.is_empty() {
        let addresses = Vec::from_iter(each.iter().map(cluster::Servers::address));
        Finding::ok(format!("Services can be listed at {}", addresses.join(", ")))
    } else {
        let level = if failures.len() == each.len() { Level::Fail } else { Level::Warn };
        Finding::new(level, failures.join("; "), "check the address, any proxy, and the agent's credentials")
    })
}
