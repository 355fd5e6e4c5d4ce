//! Reads a kubeconfig as client-go does: an empty field is not set, and `--master` may stand in for the server.

use std::path::Path;

use anyhow::{Context as _, Result};
use hyper::Uri;
use kube::Config;
use kube::config::{AuthInfo, Cluster, Context, Kubeconfig, NamedAuthInfo, NamedCluster, NamedContext};
use secrecy::ExposeSecret;

pub(crate) fn read(path: &Path, master: Option<&Uri>) -> Result<Config> {
    let (mut cluster, mut user) = current(Kubeconfig::read_from(path)?)?;
    // Paths are absolute by now, so an empty one has become the kubeconfig's folder.
    let is_unset = |text: &mut String| text.is_empty() || path.parent() == Some(text.as_ref());
    for field in [
        &mut cluster.server,
        &mut cluster.certificate_authority,
        &mut cluster.certificate_authority_data,
        &mut cluster.proxy_url,
        &mut cluster.tls_server_name,
        &mut user.username,
        &mut user.impersonate,
        &mut user.token_file,
        &mut user.client_certificate,
        &mut user.client_certificate_data,
        &mut user.client_key,
    ] {
        field.take_if(is_unset);
    }
    for secret in [&mut user.token, &mut user.client_key_data] {
        secret.take_if(|it| it.expose_secret().is_empty());
    }

    let own =
        || server_url(cluster.server.as_ref().context("server: there is none; add it, or pass --master")?);
    cluster.server = Some(master.cloned().map_or_else(own, Ok)?.to_string());
    let file = cluster.certificate_authority.clone().filter(|_| cluster.certificate_authority_data.is_none());
    let proxy = cluster.proxy_url.clone();

    let context = Context { user: Some(String::new()), ..Context::default() };
    let only = Kubeconfig {
        current_context: Some(String::new()),
        contexts: vec![NamedContext { context: Some(context), ..NamedContext::default() }],
        clusters: vec![NamedCluster { cluster: Some(cluster), ..NamedCluster::default() }],
        auth_infos: vec![NamedAuthInfo { auth_info: Some(user), ..NamedAuthInfo::default() }],
        ..Kubeconfig::default()
    };
    let mut config = with_proxy(only, proxy)?;
    if config.accept_invalid_certs {
        tracing::warn!("insecure-skip-tls-verify is set: the API server's certificate is not checked");
    }
    config.root_cert_file = file.map(Into::into);
    Ok(config)
}

/// `proxy` is that of the current context's cluster.
pub(crate) fn with_proxy(mut file: Kubeconfig, proxy: Option<String>) -> Result<Config> {
    // Without one, kube would read the environment's, whatever `NO_PROXY` says.
    for cluster in file.clusters.iter_mut().filter_map(|it| it.cluster.as_mut()) {
        cluster.proxy_url = Some(proxy.clone().unwrap_or("unused".into()));
    }
    let mut config = Config::try_from(file)?;
    config.proxy_url.take_if(|_| proxy.is_none());
    if let Some(for_plugin) = config.auth_info.exec.as_mut().and_then(|plugin| plugin.cluster.as_mut()) {
        for_plugin.proxy_url = proxy;
    }
    Ok(config)
}

/// The current context's cluster and user. A kubeconfig without `current-context` needs neither.
fn current(file: Kubeconfig) -> Result<(Cluster, AuthInfo)> {
    let name = file.current_context.unwrap_or_default();
    let context =
        file.contexts.into_iter().find(|it| it.name == name).map(|it| it.context.unwrap_or_default());
    let context = (context.or_else(|| name.is_empty().then(Context::default)))
        .with_context(|| format!("current-context: there is no context {name:?}"))?;
    let (cluster, user) = (context.cluster, context.user.unwrap_or_default());
    let cluster = file.clusters.into_iter().find(|it| it.name == cluster).and_then(|it| it.cluster);
    let user = file.auth_infos.into_iter().find(|it| it.name == user).and_then(|it| it.auth_info);
    Ok((cluster.unwrap_or_default(), user.unwrap_or_default()))
}

/// The scheme may be left out.
pub(crate) fn server_url(text: &str) -> Result<Uri> {
    let url = if text.contains("://") { text.into() } else { format!("https://{text}") };
    (url.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https"))))
        .with_context(|| format!("{text:?} is not a URL such as https://192.0.2.1:6443"))
}
