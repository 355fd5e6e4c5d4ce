//! The dashboard, the alerts, and the references of metrics and maps.

mod alerts;
mod bpftool;
mod dashboard;
mod metrics;
mod prometheus;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tidegate_lab::{Xdp, output_of};
use tidegate_scenarios::{Lab, Traffic};

const SHOP: &str = "
pods:
  client: {node: a, number: 10}
  stranger: {node: a, number: 11}
  near: {node: a, number: 12, labels: {app: web}}
  far: {node: b, number: 13}
services:
  web: {backends: [near]}
  api: {type: NodePort, backends: [far]}
policies:
  web:
    podSelector: {matchLabels: {app: web}}
    ingress: [{from: [{podSelector: {matchLabels: {name: client}}}], ports: [{port: 8080}, {port: 8080, protocol: UDP}]}]
  audited:
    podSelector: {matchLabels: {name: client}}
    policyTypes: [Egress]
";

#[test]
fn a_busy_lab_shows_in_every_panel_metric_and_recipe() -> Result<()> {
    let mut lab = Lab::with_api_server(Xdp::Native)?;
    for agent in &mut lab.agents {
        agent.flags = vec!["--metrics-bind-address=0.0.0.0".into(), "--check-period=1s".into()];
        agent.shrink_flow_table()?;
    }
    let prometheus = prometheus::Prometheus::scraping(&lab)?;
    lab.play(SHOP)?;
    output_of(lab.api()?.kubectl().args(["annotate", "networkpolicy", "audited", "tidegate.io/audit=true"]))?;
    lab.touch()?;
    let traffic =
        Traffic::start(&lab, &["client -> web:80", "outside -> api@node-a:80"], &["stranger -> web:80"])?;

    dashboard::every_panel_has_data(&mut lab, &prometheus)?;
    alerts::read_only_series_that_exist(&prometheus)?;
    metrics::pass_promtool_and_match_the_manual(&lab)?;
    bpftool::the_page_has_each_map(&lab)?;
    bpftool::each_recipe_prints_what_the_page_shows(&lab)?;
    traffic.finish()
}

fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn read(path: &str) -> Result<String> {
    std::fs::read_to_string(checkout(path)).with_context(|| format!("cannot read {path}"))
}

/// One of Prometheus' programs, or `node_modules`.
fn installed(name: &str) -> Result<PathBuf> {
    let folder = std::env::var_os("TIDEGATE_MONITORING");
    Ok(Path::new(
        &folder.context("use `cargo xtask test`, which installs Prometheus and sets TIDEGATE_MONITORING")?,
    )
    .join(name))
}

/// The names in a text that can only be those of the agent's metrics.
fn metric_names(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    words.filter(|word| {
        ["tidegate_", "kubeproxy_"].iter().any(|it| word.starts_with(it)) && !word.ends_with('_')
    })
}
