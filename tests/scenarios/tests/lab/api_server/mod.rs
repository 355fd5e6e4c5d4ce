//! A real API server that fails or throttles, under continuous traffic. The agent on node `a` meets the faults.

mod clients;
mod encodings;
mod flow_control;
mod outages;

use anyhow::{Result, ensure};
use serde_json::Value;
use tidegate_lab::address::Node;
use tidegate_lab::{Xdp, eventually, output_of};
use tidegate_scenarios::{Lab, Traffic};

const WEB: &str = "
pods:
  client: {node: a}
  stranger: {node: a}
  near: {node: a, labels: {app: web}}
  spare: {node: a}
  far: {node: b, labels: {app: web}}
services:
  local: {backends: [near]}
  remote: {type: NodePort, backends: [far]}
policies:
  no-strangers:
    podSelector: {matchLabels: {app: web}}
    ingress: [{from: [{podSelector: {matchLabels: {name: client}}}, {ipBlock: {cidr: node-a}}]}]
";

fn lab_with_traffic() -> Result<(Lab, Traffic)> {
    let mut lab = Lab::with_api_server(Xdp::Off)?;
    lab.play(WEB)?;
    let allowed = ["client -> local:80", "client -> remote:80", "outside -> remote@node-a:80"];
    let traffic = Traffic::start(&lab, &allowed, &["stranger -> local:80", "far -> near:80"])?;
    Ok((lab, traffic))
}

fn restart_with(lab: &mut Lab, flags: &[&str]) -> Result<()> {
    let agent = &mut lab.agents[Node::A as usize];
    agent.flags = flags.iter().map(|flag| flag.to_string()).collect();
    agent.start()
}

fn await_status(lab: &Lab, holds: impl Fn(&Value) -> bool) -> Result<Value> {
    eventually(|| {
        let status =
            serde_json::from_str(&output_of(lab.agent(Node::A).command("status").args(["-o", "json"]))?)?;
        ensure!(holds(&status), "{status}\n{}", lab.agent(Node::A).recent_log());
        Ok(status)
    })
}

fn has_problem(status: &Value, text: &str) -> bool {
    status["problems"].to_string().contains(text)
}

fn is_up_to_date(status: &Value) -> bool {
    status["ready"] == true
        && status["apiServer"]["stalenessSeconds"] == 0.0
        && !has_problem(status, "cannot watch")
}

fn metric(lab: &Lab, selector: &str) -> Result<u64> {
    lab.agent(Node::A).metrics()?.sum(selector)
}

fn failures(lab: &Lab, reason: &str) -> Result<u64> {
    metric(lab, &format!(r#"tidegate_api_failures_total{{reason="{reason}"}}"#))
}
