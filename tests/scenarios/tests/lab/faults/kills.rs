//! SIGKILL, while Services and policies change.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::json;
use tidegate::bpf::RawMap;
use tidegate_lab::address::Node;
use tidegate_lab::objects::{self, Port, app, endpoint};
use tidegate_lab::{Agent, Family, eventually};

use super::{traffic, web_lab};

const SERVICES: u8 = 60;
const ENDPOINTS: u8 = 20;

/// Each turn replaces every endpoint of many Services, and many rules of the pod that the traffic goes to.
fn churn(turn: usize) -> String {
    let (mut items, ports) = (Vec::new(), [Port::tcp(80)]);
    for number in 0..SERVICES {
        let (name, network) = (format!("churn-{number}"), 100 + (turn % 100) as u8);
        let endpoints = (1..=ENDPOINTS).map(|last| endpoint([10, network, number, last], None));
        items.push(objects::service(&name, [[10, 97, 0, number + 1]], &ports));
        items.push(objects::slice(&name, Family::V4, &ports, endpoints));
    }
    let ports: Vec<_> = (0..400)
        .map(|number| json!({"protocol": "UDP", "port": 10_000 + 101 * number + turn % 100}))
        .collect();
    let rule = json!({"from": [{"podSelector": {}}], "ports": ports});
    items.push(objects::policy("churn", json!({"podSelector": app("web"), "ingress": [rule]})));
    objects::list(items)
}

/// The sum of a map's bytes, which changes with nearly every write.
fn digest(pin: &Path) -> Result<u64> {
    let mut sum = 0;
    RawMap::open(pin)?
        .visit(|key, value| sum += key.iter().chain(value).map(|&byte| u64::from(byte)).sum::<u64>())?;
    Ok(sum)
}

fn kill_once_it_writes(agent: &mut Agent, map: &str, before: u64) -> Result<()> {
    let (pin, start) = (agent.pin_dir.join(map), Instant::now());
    while digest(&pin)? == before {
        ensure!(start.elapsed() < Duration::from_secs(60), "{map} does not change\n{}", agent.recent_log());
    }
    agent.kill();
    Ok(())
}

fn operations(agent: &Agent) -> Result<u64> {
    let metrics = agent.metrics()?;
    Ok(metrics.sum("tidegate_map_operations_total")? + metrics.sum("tidegate_policy_commits_total")?)
}

/// Every tenth kill waits for the agent to write, which takes a whole start. The others fall during the start,
/// unless `TIDEGATE_KILL_IN_PLAN_EVERY=1` asks for all of them to wait.
#[test]
fn a_hundred_kills_lose_nothing_and_leak_nothing() -> Result<()> {
    let every: usize = env::var("TIDEGATE_KILL_IN_PLAN_EVERY").map_or(Ok(10), |every| every.parse())?;
    let (mut lab, mut rng) = (web_lab(&[])?, Rng::with_seed(1));
    let traffic = traffic(&lab)?;
    for turn in 0..100 {
        let map = ["policy_rules", "backend_slots"][turn / every % 2];
        let before = digest(&lab.agent(Node::A).pin_dir.join(map))?;
        if turn % every == 0 {
            lab.save("churn.json", &churn(turn))?;
        }
        let agent = &mut lab.agents[Node::A as usize];
        agent.start()?;
        if turn % every == 0 {
            kill_once_it_writes(agent, map, before)?;
        } else {
            thread::sleep(Duration::from_millis(rng.u64(..300)));
            agent.kill();
        }
        traffic.whole_round();
    }

    // One kill more, until the next agent has work left: that shows that kills do fall within a plan.
    let mut turn = 0;
    eventually(|| {
        turn += 1;
        let before = digest(&lab.agent(Node::A).pin_dir.join("policy_rules"))?;
        lab.save("churn.json", &churn(turn))?;
        let agent = &mut lab.agents[Node::A as usize];
        agent.start()?;
        kill_once_it_writes(agent, "policy_rules", before)?;
        agent.start()?;
        agent.wait_ready()?;
        ensure!(operations(agent)? > 0, "the plan was complete before the kill");
        Ok(())
    })?;
    let agent = &mut lab.agents[Node::A as usize];
    agent.start()?;
    agent.wait_ready()?;
    assert_eq!(operations(agent)?, 0, "with nothing changed, a restart writes nothing");
    traffic.finish()
}
