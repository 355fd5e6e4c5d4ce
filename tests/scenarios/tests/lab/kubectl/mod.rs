//! `kubectl tidegate`, through a real API server to real agents. One test plays all parts, to start one server.

mod answers;
mod failures;
mod following;
mod waiting;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tidegate_lab::{Plugin, Xdp};
use tidegate_scenarios::Lab;

const SHOP: &str = "
pods:
  shop/client: {node: a}
  shop/stranger: {node: a}
  shop/near: {node: a, labels: {app: web}}
  shop/far: {node: b, labels: {app: web}}
services:
  shop/web: {backends: [shop/far]}
policies:
  shop/no-strangers:
    podSelector: {matchLabels: {app: web}}
    ingress: [{from: [{podSelector: {matchLabels: {name: client}}}]}]
  shop/misspelt:
    podSelector: {matchLabels: {app: wbe}}
expect:
  - shop/client -> shop/web:80 = shop/far
  - shop/client -> shop/near:8080 = shop/near
";
const DENIED: [&str; 2] =
    ["shop/stranger -> shop/near:8080 = dropped", "shop/stranger -> shop/far:8080 = dropped"];

type Part = fn(&mut Lab, &Plugin) -> Result<()>;

#[test]
fn the_plugin_merges_what_the_nodes_say_and_names_those_that_say_nothing() -> Result<()> {
    let mut lab = Lab::with_api_server(Xdp::Off)?;
    let plugin = lab.install_plugin()?;
    lab.play(SHOP)?;
    let parts: [(&str, Part); 11] = [
        ("status and doctor", answers::status_and_doctor),
        ("services and policies", answers::services_and_policies),
        ("flows and explain", answers::flows_and_explain),
        ("history and plan", answers::history_and_plan),
        ("wait", waiting::waits_for_each_node),
        ("wait for a cluster policy", waiting::waits_for_a_cluster_policy),
        ("follow", following::names_a_node_that_drops_out),
        ("a forbidden user", failures::forbidden_user),
        ("a rollout", failures::second_pod),
        ("a silent node", failures::silent_node),
        ("a node with no agent", failures::node_without_agent),
    ];
    let failures = parts.into_iter().filter_map(|(name, part)| part(&mut lab, &plugin).context(name).err());
    let failures = Vec::from_iter(failures.map(|error| format!("{error:#}")));
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

/// Runs the plugin, and looks for each text in all that it prints. Runs of spaces count as one.
fn says(plugin: &Plugin, arguments: &str, expected: i32, texts: &[&str]) -> Result<String> {
    let (status, stdout, stderr) = plugin.run(arguments)?;
    let said = Vec::from_iter((stdout + &stderr).split(' ').filter(|word| !word.is_empty())).join(" ");
    let missing = Vec::from_iter(texts.iter().filter(|text| !said.contains(**text)));
    ensure!(
        status == expected && missing.is_empty(),
        "`{arguments}` ended with {status}, without {missing:?}:\n{said}"
    );
    Ok(said)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
