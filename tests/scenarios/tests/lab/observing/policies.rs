//! `tidegate policies`, and the same counters as metrics.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::objects::{self};
use tidegate_lab::{SILENCE, TIMEOUT, eventually};
use tidegate_scenarios::Lab;

use super::{has_line, json, printed, restart, send, shop};

const PACKETS: &str = "tidegate_policy_rule_packets_total";
const WEB: &str = r#"{kind="NetworkPolicy",policy_namespace="default",policy="web",rule="ingress[0]"}"#;

fn web_policy(lab: &Lab) -> Result<Value> {
    let report = json(lab, "policies")?;
    let mut policies = report["policies"].as_array().context("no policies")?.iter();
    policies.find(|policy| policy["name"] == "default/web").cloned().context("no default/web")
}

#[test]
fn a_rule_counts_its_traffic_through_a_restart_until_it_goes() -> Result<()> {
    let mut lab = shop(&[])?;
    // A request and its answer, in each family.
    assert_eq!([send(&lab, "client", "shop", TIMEOUT)?, send(&lab, "stranger", "shop", SILENCE)?], [2, 0]);
    for turn in 0..2 {
        let policy = web_policy(&lab)?;
        assert_eq!([&policy["pods"], &policy["isolates"]], [&json!(["default/web"]), &json!(["ingress"])]);
        assert_eq!([&policy["rules"][0]["packets"], &policy["rules"][1]["packets"]], [4, 0]);
        let bytes = policy["rules"][0]["bytes"].as_u64().context("no bytes")?;
        assert!(bytes > 2 * (28 + 48), "{bytes} bytes do not even hold the headers");

        let table = printed(&lab, "policies")?;
        assert!(
            has_line(&table, &["NetworkPolicy default/web", "isolates ingress", "default/web"]),
            "{table}"
        );
        assert!(
            has_line(&table, &[" 4 ", &bytes.to_string(), "ingress[0]", "Allow", "8080", "client"]),
            "{table}"
        );
        let metrics = lab.agent(Node::A).metrics()?;
        assert_eq!(metrics.sum(&format!("{PACKETS}{WEB}"))?, 4);
        assert_eq!(metrics.sum(&format!("tidegate_policy_rule_bytes_total{WEB}"))?, bytes);
        if turn == 0 {
            restart(&mut lab, &[])?;
        }
    }

    let id = web_policy(&lab)?["rules"][0]["id"].clone();
    let is_counted = |lab: &Lab| {
        anyhow::Ok(lab.agent(Node::A).dump("rule_counters")?.iter().any(|entry| entry["key"]["id"] == id))
    };
    assert!(is_counted(&lab)?);
    lab.play("policies: {web: null}")?;
    // The agent answers only between syncs.
    assert!(web_policy(&lab).is_err());
    assert!(!is_counted(&lab)?);
    assert!(!lab.agent(Node::A).metrics()?.by("policy", PACKETS)?.contains_key("web"));
    Ok(())
}

#[test]
fn status_names_a_policy_that_is_too_large_for_as_long_as_it_is() -> Result<()> {
    let lab = shop(&[])?;
    let block = |cidr: String| json!([{"ipBlock": {"cidr": cidr}}]);
    // Each small block is a class of its own, which multiplies the ports of the rule that covers them all.
    let policy = |blocks: u32| {
        let small = |number| json!({"from": block(format!("11.{}.{}.0/24", number / 250, number % 250)), "ports": [{"port": 1}]});
        let ports: Vec<_> = (1..=500).map(|number| json!({"port": 2 * number})).collect();
        let wide = json!({"from": block("11.0.0.0/8".into()), "ports": ports});
        let rules: Vec<_> = (0..blocks).map(small).chain([wide]).collect();
        let spec = json!({"podSelector": {"matchLabels": {"app": "web"}}, "ingress": rules});
        objects::policy("wide", spec)
    };
    for (blocks, is_named) in [(1100, true), (1, false)] {
        lab.save("wide.json", &policy(blocks).to_string())?;
        eventually(|| {
            let status = printed(&lab, "status")?;
            ensure!(status.contains("default/wide allows nothing") == is_named, "{status}");
            Ok(())
        })?;
    }
    Ok(())
}
