//! A restart on broken manifests lifts no policy.

use std::fs;

use anyhow::Result;
use tidegate_lab::Xdp;
use tidegate_lab::address::Node;
use tidegate_scenarios::Lab;

use super::{SHOP, await_status, has_problem};

const DENY_ALL: &str = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: shut}, spec: {podSelector: {}}}";
const DENIED: &str = "stranger -> near:80/udp = dropped";

#[test]
fn neither_an_agent_nor_apply_takes_a_broken_policy_for_a_deleted_one() -> Result<()> {
    let mut lab = Lab::with_manifests(Xdp::Off)?;
    lab.play(SHOP)?;
    lab.save("shut.yaml", DENY_ALL)?;
    tidegate_lab::eventually(|| lab.expect(&[DENIED]))?;
    lab.agents[Node::A as usize].kill();
    let file = lab.save("shut.yaml", &DENY_ALL[..50])?;

    let mut apply = lab.agent(Node::A).command("apply");
    let output = apply.args(["--node-name", Node::A.name(), "--manifests"]).args(file.parent()).output()?;
    let problem = "NetworkPolicy default/shut was in force and cannot be read now";
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(problem),
        "{output:?}"
    );

    lab.agents[Node::A as usize].start()?;
    await_status(&lab, |status| has_problem(status, problem) && status["objects"]["pods"] != 0)?;
    lab.expect(&[DENIED])?;

    fs::remove_file(file)?;
    await_status(&lab, |status| status["ready"] == true && !has_problem(status, "shut"))?;
    lab.expect(&["stranger -> near:80 = near"])
}
