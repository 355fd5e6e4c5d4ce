//! Runs a kubeconfig's `exec` plugin. kube would run it twice, and go on with no certificate if the first run failed.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::config::ExecConfig;
use serde::Deserialize;
use serde_json::json;

/// The `status` of an ExecCredential.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Issued {
    pub token: String,
    pub client_certificate_data: String,
    pub client_key_data: String,
    expiration_timestamp: Option<Time>,
}

impl Issued {
    pub(super) fn has_expired(&self) -> bool {
        self.expiration_timestamp.as_ref().is_some_and(|Time(end)| *end <= Timestamp::now())
    }
}

pub(super) fn run(plugin: &ExecConfig) -> Result<Issued> {
    let program = plugin.command.as_deref().context("command: there is none")?;
    let mut question =
        json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": false}});
    if let Some(cluster) = &plugin.cluster {
        question["spec"]["cluster"] = json!(cluster);
    }
    let variables = plugin.env.iter().flatten().filter_map(|it| it.get("name").zip(it.get("value")));
    let output = Command::new(program)
        .args(plugin.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", question.to_string())
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    let complaint = tidegate_core::text::printable(String::from_utf8_lossy(&output.stderr).trim());
    ensure!(output.status.success(), "{program} ended with {}: {complaint}", output.status);
    // It may answer in YAML. A parser's error could quote a secret.
    let answer = crate::syntax::documents(&output.stdout).ok().and_then(|all| all.into_iter().next());
    let issued = answer.and_then(|answer| Issued::deserialize(answer.get("status")?).ok());
    (issued.filter(|it| !it.token.is_empty() || !it.client_certificate_data.is_empty()))
        .with_context(|| format!("{program} printed no ExecCredential with a token or a certificate"))
}
