//! Whole answers.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::{Plugin, eventually, output_of};
use tidegate_scenarios::Lab;

use super::{DENIED, items, says};

pub fn status_and_doctor(lab: &mut Lab, plugin: &Plugin) -> Result<()> {
    says(plugin, "status", 0, &["node-a ready", "node-b ready"])?;
    let status = plugin.json("status --node node-b", 0)?;
    ensure!(status["complete"] == true && status["answered"] == json!(["node-b"]), "{status}");
    let yaml: Value = serde_saphyr::from_str(&plugin.run("status -o yaml")?.1)?;
    ensure!(yaml["nodes"]["node-a"]["ready"] == true, "{yaml}");

    // Only with the agent's --kubeconfig is there a check of the API server.
    let doctor: Value = serde_json::from_str(&plugin.run("doctor -o json")?.1)?;
    for agent in &lab.agents {
        let mut checks = items(&doctor["nodes"][agent.node.name()]["checks"]);
        ensure!(checks.any(|it| it["check"] == "api-server" && it["result"] == "ok"), "{doctor}");
    }
    says(plugin, "doctor", 0, &["NODE OK WARN FAIL", "node-b"]).map(drop)
}

pub fn services_and_policies(lab: &mut Lab, plugin: &Plugin) -> Result<()> {
    let services = plugin.json("-n shop services", 0)?;
    let is_alike = |it: &Value| it["service"] == "shop/web" && it["differences"] == json!([]);
    // One for each family and protocol.
    ensure!(items(&services["frontends"]).map(is_alike).eq([true; 4]), "{services}");
    ensure!(!says(plugin, "services", 0, &["default/kubernetes"])?.contains("shop/"));
    says(plugin, "services -A", 0, &["default/kubernetes", "shop/web", "same"])?;

    let packets = |report: &Value| {
        let mut policies = items(&report["policies"]).filter(|it| it["name"] == "shop/no-strangers");
        policies.next().and_then(|policy| policy["rules"][0]["packets"].as_u64()).unwrap_or(0)
    };
    // The last packets of a closed connection may still be counted.
    eventually(|| {
        let mut each = Vec::new();
        for agent in &lab.agents {
            each.push(packets(&serde_json::from_str(&output_of(agent.command("policies").arg("-ojson"))?)?));
        }
        let sum = packets(&plugin.json("policies -n shop", 0)?);
        ensure!(!each.contains(&0) && sum == each.iter().sum::<u64>(), "{each:?} is not {sum}");
        Ok(())
    })?;
    says(
        plugin,
        "policies -n shop",
        0,
        &["on shop/far, shop/near", "NetworkPolicy shop/misspelt selects no pod"],
    )
    .map(drop)
}

pub fn flows_and_explain(lab: &mut Lab, plugin: &Plugin) -> Result<()> {
    lab.expect(&["shop/client -> shop/web:80 = shop/far"])?;
    let flows = plugin.json("flows --pod shop/far --protocol udp", 0)?;
    let ends =
        items(&flows["flows"]).map(|it| format!("{} {} {}", it["node"], it["direction"], it["protocol"]));
    let expected = [r#""node-a" "egress" "UDP""#, r#""node-b" "ingress" "UDP""#];
    ensure!(BTreeSet::from_iter(ends).iter().eq(expected), "{flows}");
    ensure!(!says(plugin, "flows", 0, &["NODE PROTO"])?.contains("shop/"));
    says(plugin, "flows -n shop --limit 1", 0, &["showing 1 of"])?;

    let answer = plugin.json("explain -n shop --from client --to service/web --port 80", 0)?;
    let runs = BTreeSet::from_iter(items(&answer["kernel"]["runs"]).filter_map(|run| run["pod"].as_str()));
    ensure!(answer["verdict"] == "allow" && answer["kernel"]["agrees"] == true, "{answer}");
    ensure!(runs == ["shop/client", "shop/far"].into(), "{answer}");
    let local = plugin.json("explain --from shop/stranger --to shop/near --port 8080", 0)?;
    ensure!(local["verdict"] == "deny" && local["answered"] == json!(["node-a"]), "{local}");
    let node_b = lab.agents[1].node.address();
    let own = plugin.json(&format!("explain --from {node_b} --to shop/far --port 8080"), 0)?;
    ensure!(own["verdict"] == "allow" && own["answered"] == json!(["node-b"]), "{own}");
    says(plugin, "explain --from nobody --to shop/far --port 80", 1, &["knows no Pod default/nobody"])
        .map(drop)
}

pub fn history_and_plan(lab: &mut Lab, plugin: &Plugin) -> Result<()> {
    lab.expect(&DENIED)?;
    eventually(|| {
        let history = plugin.json("flows -n shop --since 1h --verdict deny", 0)?;
        let servers = items(&history["paths"]).filter_map(|it| it["server"]["workload"]["name"].as_str());
        ensure!(BTreeSet::from_iter(servers) == ["far", "near"].into(), "{history}");
        Ok(())
    })?;

    says(plugin, "draft -n shop", 0, &["kind: NetworkPolicy", "name: far", "name: near"])?;
    says(plugin, "graph -n shop --format dot", 0, &["digraph", "far", "near"])?;

    let file = lab.cluster.folder().join("closed.json");
    let closed = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "no-strangers"},
        "spec": {"podSelector": {"matchLabels": {"app": "web"}}},
    });
    fs::write(&file, closed.to_string())?;
    let plan = plugin.json(&format!("plan -n shop -f {}", file.display()), 3)?;
    let to_far = items(&plan["history"])
        .filter(|it| it["server"]["workload"]["name"] == "far" && it["protocol"] == "TCP");
    ensure!(to_far.map(|path| &path["service"]).eq(["shop/web"]), "{plan}");
    // In the context's namespace it selects no pod.
    plugin.json(&format!("plan -f {}", file.display()), 0).map(drop)
}
