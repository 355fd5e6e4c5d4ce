//! API Priority and Fairness.

use std::process::{Child, Stdio};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::{ApiServer, eventually, output_of};
use tidegate_scenarios::Lab;

use super::{await_status, failures, has_problem, is_up_to_date, lab_with_traffic, metric, restart_with};

const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/flow-control.yaml");
const GROUP: &str = "flowcontrol.apiserver.k8s.io/v1";

#[test]
fn a_restart_writes_nothing_while_one_list_is_throttled_or_queued() -> Result<()> {
    let (mut lab, traffic) = lab_with_traffic()?;
    let account = format!("--kubeconfig={}", lab.api()?.account_kubeconfig().display());
    restart_with(&mut lab, &[&account])?;
    let whole = await_status(&lab, is_up_to_date)?;
    let uid = ["get", "flowschema", "kube-system-service-accounts", "-o=jsonpath={.metadata.uid}"];
    let uid = output_of(lab.api()?.kubectl().args(uid))?;
    assert_eq!(classes(&whole)[0]["flowSchema"], uid, "with no right to read names");
    output_of(lab.api()?.kubectl().args(["apply", "--filename", SHIPPED]))?;

    let queue = json!({"type": "Queue", "queuing": {"queues": 1, "handSize": 1, "queueLengthLimit": 10}});
    for (precedence, resource, count, response) in [
        (20, "networkpolicies", "networkPolicies", json!({"type": "Reject"})),
        (10, "endpointslices", "endpointSlices", queue),
    ] {
        lab.agents[Node::A as usize].kill();
        starve(lab.api()?, precedence, resource, &response)?;
        let rejects = response["type"] == "Reject";
        let seat = rejects.then(|| Seat::take(lab.api()?, resource)).transpose()?;
        restart_with(&mut lab, &[&account])?;
        let waiting = await_status(&lab, |status| {
            status["apiServer"]["staleResources"] == json!([resource])
                && status["objects"]["services"] == whole["objects"]["services"]
                && (!rejects || has_problem(status, "is throttling the agent"))
        })?;
        assert!(waiting["listed"] == false && waiting["objects"][count] == 0, "{waiting}");
        assert!(!rejects || failures(&lab, "throttled")? > 0);
        traffic.whole_round();
        assert_eq!(lab.agent(Node::A).health("/readyz")?, 503);

        drop(seat);
        let shares = r#"--patch={"spec": {"limited": {"nominalConcurrencyShares": 10}}}"#;
        output_of(lab.api()?.kubectl().args(["patch", "prioritylevelconfiguration", resource, shares]))?;
        assert_eq!(await_status(&lab, is_up_to_date)?["objects"], whole["objects"]);
        assert_eq!(metric(&lab, "tidegate_map_operations_total")?, 0);
    }
    the_shipped_level_is_named(&lab)?;
    lab.play("{services: {new: {backends: [spare]}}, expect: ['client -> new:80 = spare']}")?;
    assert_ne!(metric(&lab, r#"tidegate_queue_executing_high_watermark{level="service"}"#)?, 0);
    traffic.finish()
}

fn classes(status: &Value) -> Vec<Value> {
    status["apiServer"]["flowControl"].as_array().cloned().unwrap_or_default()
}

fn the_shipped_level_is_named(lab: &Lab) -> Result<()> {
    let shipped = json!({"flowSchema": "tidegate", "priorityLevel": "tidegate"});
    await_status(lab, |status| classes(status).contains(&shipped))?;
    let text = output_of(&mut lab.agent(Node::A).command("status"))?;
    assert!(text.contains("flow schema tidegate, priority level tidegate"), "{text}");
    let series = r#"tidegate_api_flow_control_info{flow_schema="tidegate",priority_level="tidegate"}"#;
    assert_eq!(metric(lab, series)?, 1);
    Ok(())
}

/// Sends the agent's requests for `resource` to a priority level of that name, with no shares.
fn starve(api: &ApiServer, precedence: u32, resource: &str, response: &Value) -> Result<()> {
    let account = json!({"namespace": "kube-system", "name": "tidegate"});
    let resources = [resource, "selfsubjectaccessreviews"];
    let rule = json!({
        "subjects": [{"kind": "ServiceAccount", "serviceAccount": account}],
        "resourceRules": [{"verbs": ["*"], "apiGroups": ["*"], "resources": resources, "clusterScope": true}],
    });
    let object = |kind: &str, spec: Value| json!({"apiVersion": GROUP, "kind": kind, "metadata": {"name": resource}, "spec": spec});
    let limited =
        json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": response});
    api.create(&[
            object("FlowSchema", json!({"priorityLevelConfiguration": {"name": resource}, "matchingPrecedence": precedence, "rules": [rule]})),
            object("PriorityLevelConfiguration", json!({"type": "Limited", "limited": limited})),
        ])?;
    await_level(api, resource, true)
}

/// A level that has no queue admits one request even so. This is one whose body does not come.
struct Seat(Child);

impl Seat {
    fn take(api: &ApiServer, level: &str) -> Result<Self> {
        let mut kubectl = api.kubectl();
        kubectl.arg("--kubeconfig").arg(api.account_kubeconfig());
        kubectl.args([
            "create",
            "--filename=-",
            "--raw=/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
        ]);
        let seat = Self(kubectl.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?);
        await_level(api, level, false)?;
        Ok(seat)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn await_level(api: &ApiServer, name: &str, is_idle: bool) -> Result<()> {
    eventually(|| {
        let dump = ["get", "--raw=/debug/api_priority_and_fairness/dump_priority_levels"];
        let table = output_of(api.kubectl().args(dump))?;
        let mut rows = table.lines().map(|line| line.split(',').map(str::trim).collect::<Vec<_>>());
        ensure!(rows.any(|row| row[0] == name && row[2] == is_idle.to_string()), "{table}");
        Ok(())
    })
}
