//! `wait policy`.

use anyhow::{Result, ensure};
use serde_json::json;
use tidegate_lab::Plugin;
use tidegate_scenarios::Lab;

use super::says;
use crate::policy::{apply, crd, policy};

const OPEN: &str = "
policies:
  shop/open:
    podSelector: {matchExpressions: [{key: app, operator: In, values: [web]}]}
    ingress: [{ports: [{port: 81}, {port: 81, protocol: UDP}]}]
";

pub fn waits_for_each_node(lab: &mut Lab, plugin: &Plugin) -> Result<()> {
    lab.agents[1].pause()?;
    lab.change(OPEN)?;
    let gave_up =
        says(plugin, "wait policy open -n shop --timeout 3s", 1, &["node-b: ", "not known to be in force"]);
    lab.agents[1].resume()?;
    gave_up?;

    let done = plugin.json("wait policy open -n shop", 0)?;
    lab.expect(&["shop/stranger -> shop/far:81 = shop/far", "shop/stranger -> shop/near:81 = shop/near"])?;
    let pods = json!({"node-a": ["shop/near"], "node-b": ["shop/far"]});
    ensure!(done["inForce"] == true && done["pods"] == pods, "{done}");
    says(plugin, "wait policy netpol/misspelt -n shop", 0, &["selects no running pod"])?;
    says(plugin, "wait policy open", 1, &["cannot get NetworkPolicy default/open", "not found"]).map(drop)
}

pub fn waits_for_a_cluster_policy(lab: &mut Lab, plugin: &Plugin) -> Result<()> {
    const KIND: &str = "AdminNetworkPolicy";
    let spec = "
priority: 1
subject:
  pods:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: shop}}
    podSelector: {matchLabels: {name: far}}
ingress: [{action: Deny, from: [{namespaces: {}}], ports: [{portNumber: {protocol: TCP, port: 81}}]}]
";
    apply(lab, &[crd(KIND)])?;
    apply(lab, &[policy(KIND, "guard", spec)?])?;
    let done = plugin.json("wait policy anp/guard", 0)?;
    ensure!(done["pods"] == json!({"node-b": ["shop/far"]}), "{done}");
    lab.expect(&["shop/client -> shop/far:81/tcp = dropped"])
}
