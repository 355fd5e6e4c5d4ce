//! One tenant asks for too much, or its writes fail. The node stays healthy, and the others are served.

use std::net::Ipv4Addr;
use std::time::Instant;

use anyhow::{Result, ensure};
use bytemuck::{Zeroable, bytes_of};
use serde_json::{Value, json};
use tidegate::bpf::RawMap;
use tidegate_common::{Frontend, FrontendKey};
use tidegate_lab::address::Node;
use tidegate_lab::objects::list;
use tidegate_lab::{Agent, eventually, greedy, output_of};
use tidegate_scenarios::Lab;

use super::{large_maps, traffic, web_lab};

/// `/healthz` fails once a change has waited for two of these.
const SHORT_PERIOD: &str = "--iptables-sync-period=1s";

fn save(lab: &Lab, name: &str, objects: Vec<Value>) -> Result<()> {
    lab.save(name, &list(objects)).map(drop)
}

fn shows(agent: &Agent, series: &str, count: u64, words: &[&str]) -> Result<()> {
    eventually(|| {
        let status = output_of(&mut agent.command("status"))?;
        ensure!(agent.metrics()?.sum(series)? == count, "{series} is not {count}: {status}");
        ensure!(status.lines().any(|line| words.iter().all(|word| line.contains(word))), "{status}");
        Ok(())
    })
}

/// Through three more syncs, which take longer than a stuck one may.
fn stays_healthy(agent: &Agent) -> Result<()> {
    let syncs = || agent.metrics()?.sum("kubeproxy_sync_proxy_rules_duration_seconds_count");
    let (first, started) = (syncs()?, Instant::now());
    eventually(|| {
        for path in ["/healthz", "/livez", "/readyz"] {
            assert_eq!(agent.health(path)?, 200, "{path}");
        }
        ensure!(syncs()? > first && started.elapsed().as_secs() >= 3, "the loop does not turn");
        Ok(())
    })
}

#[test]
fn a_greedy_namespace_is_refused_and_the_rest_goes_on() -> Result<()> {
    let mut lab = web_lab(&[SHORT_PERIOD, &large_maps()])?;
    lab.agents[Node::B as usize].kill();
    lab.change("pods: {greedy/tenant: {node: a}}")?;
    lab.expect(&["client -> greedy/tenant:80/udp in 4 = greedy/tenant"])?;
    let traffic = traffic(&lab)?;

    let hashed = (0..257).flat_map(|number| {
        let address = Ipv4Addr::from_bits(0x0a4e_0100 + number);
        let mut objects = greedy::service("greedy", &format!("hashed-{number:03}"), address, 1, 17);
        objects[0]["metadata"]["annotations"] = json!({"tidegate.io/maglev": "true"});
        objects
    });
    let huge = greedy::service("greedy", "huge", Ipv4Addr::new(10, 78, 0, 1), 1000, 1100);
    save(&lab, "greedy.json", hashed.chain(huge).chain(greedy::policies("greedy", 1)).collect())?;
    let are_named = |agent: &Agent| {
        let refused = |kind| format!(r#"tidegate_refused_objects{{kind="{kind}"}}"#);
        shows(agent, &refused("service"), 1, &["greedy/huge", "--service-quota"])?;
        shows(agent, &refused("maglev_table"), 1, &["greedy/hashed-256", "random", "maglev_rows"])?;
        shows(agent, &refused("network_policy"), 6, &["greedy/wide-4", "--namespace-policy-quota"])
    };
    are_named(lab.agent(Node::A))?;
    stays_healthy(lab.agent(Node::A))?;

    let agent = &mut lab.agents[Node::A as usize];
    agent.start()?;
    agent.wait_ready()?;
    are_named(agent)?;
    assert_eq!(agent.metrics()?.sum("tidegate_sync_failures_total")?, 0);
    lab.change(
        "{services: {extra: {backends: [near]}}, policies: {shut: {podSelector: {matchLabels: {name: stranger}}}}}",
    )?;
    eventually(|| lab.expect(&["client -> extra:80/udp in 4 = near"]))?;
    lab.expect(&["client -> stranger:80/udp = dropped", "client -> greedy/tenant:80/udp = dropped"])?;
    traffic.finish()
}

#[test]
fn a_service_that_cannot_be_written_is_retried_and_fails_no_health_check() -> Result<()> {
    let mut lab = web_lab(&[SHORT_PERIOD, "--map-capacity=frontends=64"])?;
    let frontends = RawMap::open(&lab.agent(Node::A).pin_dir.join("frontends"))?;
    let key = |number: u16| FrontendKey { port: number.into(), ..FrontendKey::zeroed() };
    let is_put = |&number: &u16| frontends.put(bytes_of(&key(number)), bytes_of(&Frontend::zeroed())).is_ok();
    let foreign = Vec::from_iter((1..=64).take_while(is_put));

    lab.change("services: {extra: {backends: [near]}}")?;
    shows(lab.agent(Node::A), "tidegate_failed_services", 1, &["default/extra", "full; retrying"])?;
    stays_healthy(lab.agent(Node::A))?;
    foreign.into_iter().try_for_each(|number| frontends.delete(bytes_of(&key(number))))?;
    shows(lab.agent(Node::A), "tidegate_failed_services", 0, &["Problems: none"])?;
    lab.expect(&["client -> extra:80 = near"])
}
