//! A cluster policy stays in force while its CRD changes versions or serves none.

use anyhow::Result;
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::{Xdp, eventually, output_of};
use tidegate_scenarios::Lab;

use super::{GROUP, SHOP, apply, await_status, crd, has_problem, policy};

const KIND: &str = "ClusterNetworkPolicy";
const DENIED: &str = "stranger -> near:80/udp = dropped";

/// Of `v1alpha2`, which the agent knows, and `v1`.
fn serve(lab: &mut Lab, served: [bool; 2]) -> Result<()> {
    let mut definition = crd(KIND);
    let mut versions = [0, 1].map(|_| definition["spec"]["versions"][0].clone());
    (versions[1]["name"], versions[1]["storage"]) = ("v1".into(), false.into());
    (versions[0]["served"], versions[1]["served"]) = served.map(Value::from).into();
    definition["spec"]["versions"] = versions.into();
    apply(lab, &[definition])
}

/// In `v1`, with its rules under the name `field`.
fn deny(lab: &mut Lab, client: &str, field: &str) -> Result<()> {
    let spec = format!(
        "{{tier: Admin, priority: 1, subject: {{pods: {{podSelector: {{matchLabels: {{name: near}}}}}}}},
           {field}: [{{action: Deny, from: [pods: {{podSelector: {{matchLabels: {{name: {client}}}}}}}]}}]}}"
    );
    let mut object = policy(KIND, "guard", &spec)?;
    object["apiVersion"] = format!("{GROUP}/v1").into();
    apply(lab, &[object])
}

/// The rule that the chart has, and that an agent's role may lack.
fn grant_definitions(lab: &mut Lab) -> Result<()> {
    let rule = json!({
        "apiGroups": ["apiextensions.k8s.io"], "resources": ["customresourcedefinitions"], "verbs": ["list"],
        "resourceNames": [crd(KIND)["metadata"]["name"]],
    });
    let patch = json!([{"op": "add", "path": "/rules/-", "value": rule}]).to_string();
    output_of(lab.api()?.kubectl().args(["patch", "clusterrole/tidegate", "--type=json", "-p", &patch]))
        .map(drop)
}

/// A running agent says `problem` and keeps the policy, and so does one that starts.
fn stays_in_force(lab: &mut Lab, problem: &str) -> Result<()> {
    await_status(lab, |status| has_problem(status, problem))?;
    lab.expect(&[DENIED])?;
    lab.agents[Node::A as usize].start()?;
    await_status(lab, |status| has_problem(status, problem) && has_problem(status, "writes nothing"))?;
    lab.expect(&[DENIED])?;
    await_status(lab, |status| status["listed"] == false)
}

#[test]
fn a_policy_goes_only_with_its_crd() -> Result<()> {
    let mut lab = Lab::with_api_server(Xdp::Off)?;
    lab.play(SHOP)?;
    lab.agents[Node::B as usize].kill();
    serve(&mut lab, [true, true])?;
    deny(&mut lab, "client", "ingress")?;
    lab.agents[Node::A as usize].start()?;
    await_status(&lab, |status| status["ready"] == true)?;
    lab.expect(&["client -> near:80/udp = dropped"])?;

    serve(&mut lab, [false, true])?;
    await_status(&lab, |status| has_problem(status, &format!("follows {GROUP}/v1.")))?;
    lab.expect(&["client -> near:80/udp = dropped"])?;
    deny(&mut lab, "stranger", "ingress")?;
    eventually(|| lab.expect(&["client -> near:80 = near"]))?;

    deny(&mut lab, "stranger", "inbound")?;
    stays_in_force(&mut lab, "guard: spec: unknown field `inbound`")?;
    deny(&mut lab, "stranger", "ingress")?;
    await_status(&lab, |status| status["ready"] == true)?;

    serve(&mut lab, [false, false])?;
    stays_in_force(&mut lab, "grant list on customresourcedefinitions")?;
    grant_definitions(&mut lab)?;
    await_status(&lab, |status| {
        has_problem(status, "its CRD serves no version") && status["listed"] == false
    })?;

    serve(&mut lab, [true, true])?;
    await_status(&lab, |status| status["ready"] == true && !has_problem(status, "policies"))?;
    lab.expect(&[DENIED])?;

    // An agent that was away learns of the deletion from the list of CRDs alone.
    lab.agents[Node::A as usize].kill();
    output_of(lab.api()?.kubectl().args(["delete", "crd", &format!("clusternetworkpolicies.{GROUP}")]))?;
    lab.agents[Node::A as usize].start()?;
    await_status(&lab, |status| status["ready"] == true && !has_problem(status, "policies"))?;
    lab.expect(&["stranger -> near:80 = near"])
}
