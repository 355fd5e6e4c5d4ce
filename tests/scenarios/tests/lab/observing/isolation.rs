//! `flows --policy` and the drops that a policy's isolation causes.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::{Daemon, SILENCE, TIMEOUT, eventually};

use super::{has_line, json, printed, send, shop};

/// It isolates `client`'s egress, and `web`'s ingress beside the enforced policy.
const AUDITED: &str = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy,
  metadata: {name: trial, annotations: {tidegate.io/audit: 'true'}},
  spec: {podSelector: {matchExpressions: [{key: name, operator: In, values: [client, web]}]}, policyTypes: [Ingress, Egress]}}";

#[test]
fn a_drop_by_isolation_belongs_to_the_isolating_policy() -> Result<()> {
    let lab = shop(&[])?;
    lab.save("audited.yaml", AUDITED)?;
    eventually(|| {
        ensure!(has_line(&printed(&lab, "policies")?, &["default/trial", "audited"]));
        Ok(())
    })?;
    let follow = |name: &str, filter: &str| {
        let (mut command, log) = (lab.agent(Node::A).command("flows"), lab.cluster.folder().join(name));
        command.args(["--follow", "--limit", "2", "-o", "json"]).args(filter.split(' '));
        let mut process = Daemon::start(command, &log)?;
        process.wait_until(|| {
            ensure!(fs::read_to_string(&log)?.contains("following"));
            Ok(())
        })?;
        anyhow::Ok((process, log))
    };
    let listeners = [follow("enforced", "--policy default/web")?, follow("audited", "--policy trial")?];
    // The denials come first, so a listener that wrongly took them would reach its limit with them.
    assert_eq!([send(&lab, "stranger", "shop", SILENCE)?, send(&lab, "client", "shop", TIMEOUT)?], [0, 2]);

    let expected =
        [json!(["deny", "ingress", ["default/web"]]), json!(["would-drop", "egress", ["default/trial"]])];
    let facts = |row: &Value| json!([row["verdict"], row["direction"], row["isolatedBy"]]);
    for ((process, log), expected) in listeners.into_iter().zip(&expected) {
        assert!(process.wait()?.success());
        let rows: Vec<Value> =
            fs::read_to_string(log)?.lines().skip(1).map(serde_json::from_str).collect::<Result<_, _>>()?;
        assert_eq!(Vec::from_iter(rows.iter().map(facts)), [expected.clone(), expected.clone()]);
    }
    assert_eq!(facts(&json(&lab, "flows --policy trial")?[0]), expected[1]);
    let table = printed(&lab, "flows --policy trial")?;
    assert!(has_line(&table, &["would-drop", "isolated by default/trial, and no rule matches"]), "{table}");
    Ok(())
}
