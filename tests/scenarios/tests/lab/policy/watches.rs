//! What a starting agent does about resources that it may not read.

use anyhow::Result;
use serde_json::{Value, json};
use tidegate_lab::address::Node;
use tidegate_lab::{Xdp, eventually, output_of};
use tidegate_scenarios::Lab;

use super::{GROUP, SHOP, apply, await_status, crd, has_problem, policy};

const KIND: &str = "AdminNetworkPolicy";

/// Replaces the agents' role, and waits until the server goes by it.
fn grant(lab: &mut Lab, policies: bool, all_nodes: bool) -> Result<()> {
    let read = |group: &str, resources: Value| json!({"apiGroups": [group], "resources": resources, "verbs": ["list", "watch"]});
    let mut nodes = read("", json!(["nodes"]));
    if !all_nodes {
        nodes["resourceNames"] = json!(Node::ALL.map(Node::name));
    }
    let mut rules = vec![
        nodes,
        read("", json!(["services", "pods", "namespaces"])),
        read("discovery.k8s.io", json!(["endpointslices"])),
        read("networking.k8s.io", json!(["networkpolicies"])),
    ];
    rules.extend(policies.then(|| read(GROUP, json!(["*"]))));
    let role = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "tidegate"}, "rules": rules,
    });
    let api = lab.api()?;
    api.apply(&[role])?;
    let answer = |path: &str| output_of(api.kubectl().args(["get", "--as=agent", "--raw", path]));
    let is_forbidden = |path: &str| answer(path).is_err_and(|error| error.to_string().contains("Forbidden"));
    eventually(|| {
        let found = (
            is_forbidden(&format!("/apis/{GROUP}/v1alpha1/adminnetworkpolicies")),
            is_forbidden("/api/v1/nodes"),
        );
        anyhow::ensure!(found == (!policies, !all_nodes), "the role is not in force");
        Ok(())
    })
}

#[test]
fn what_is_forbidden_is_reported_and_not_taken_for_absent() -> Result<()> {
    let mut lab = Lab::with_api_server(Xdp::Off)?;
    lab.play(SHOP)?;
    let restart = |lab: &mut Lab| lab.agents[Node::A as usize].start();
    let no_policies = "grant list and watch on adminnetworkpolicies";

    // Discovery shows that there is nothing to miss.
    grant(&mut lab, false, true)?;
    restart(&mut lab)?;
    await_status(&lab, |status| status["ready"] == true && has_problem(status, no_policies))?;

    grant(&mut lab, true, true)?;
    apply(&mut lab, &[crd(KIND)])?;
    let spec =
        "{priority: 1, subject: {pods: {namespaceSelector: {}, podSelector: {matchLabels: {name: client}}}},
                 egress: [{action: Deny, to: [nodes: {}]}]}";
    apply(&mut lab, &[policy(KIND, "nodes", spec)?])?;
    restart(&mut lab)?;
    await_status(&lab, |status| status["ready"] == true && !has_problem(status, "grant"))?;

    for (policies, all_nodes, problem) in
        [(false, true, no_policies), (true, false, "grant list and watch on nodes")]
    {
        grant(&mut lab, policies, all_nodes)?;
        restart(&mut lab)?;
        await_status(&lab, |status| has_problem(status, problem) && status["objects"]["pods"] != 0)?;
        lab.expect(&["client -> node-b:80 = dropped"])?;
        await_status(&lab, |status| status["listed"] == false)?;
    }
    grant(&mut lab, true, true)?;
    await_status(&lab, |status| status["ready"] == true && !has_problem(status, "grant"))?;
    assert_eq!(lab.agent(Node::A).metrics()?.sum("tidegate_map_operations_total")?, 0);
    lab.expect(&["client -> node-b:80 = dropped"])
}
