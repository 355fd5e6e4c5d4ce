//! Finds the user's kubeconfig as kubectl does: the flag, or else the files in `KUBECONFIG`, or else `~/.kube/config`.

use std::path::Path;

use anyhow::{Context, Result};
use kube::Config;
use kube::config::Kubeconfig;

use crate::cluster::client::kubeconfig::with_proxy;

pub(super) fn read(path: Option<&Path>, context: Option<&str>) -> Result<Config> {
    let mut file = path.map_or_else(Kubeconfig::read, Kubeconfig::read_from)?;
    let name = context.map(String::from).or(file.current_context.take());
    let name = name.filter(|it| !it.is_empty()).context("it has no current context: pass --context")?;
    let context = file.contexts.iter().find(|it| it.name == name).and_then(|it| it.context.as_ref());
    let context = context.with_context(|| format!("it has no context {name:?}"))?;
    let cluster = file.clusters.iter_mut().find(|it| it.name == context.cluster);
    let cluster = (cluster.and_then(|it| it.cluster.as_mut()))
        .with_context(|| format!("it has no cluster {:?}", context.cluster))?;

    let proxy = cluster.proxy_url.take().filter(|url| !url.is_empty());
    file.current_context = Some(name);
    with_proxy(file, proxy)
}
