//! Maps that grow, shrink and fill up.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use bytemuck::pod_read_unaligned;
use tidegate::bpf::{KernelStore, RawMap};
use tidegate_common::FlowKey;
use tidegate_core::{MapId, Tables};
use tidegate_lab::address::Node;
use tidegate_lab::{Agent, ApiServer, Family, PATIENCE, Transport, eventually, output_of, tidegate_binary};
use tidegate_scenarios::{Lab, Traffic};

use crate::{Pins, agent, map, restart, start, under_traffic};

#[test]
fn capacities_change_and_maps_fill_up_with_nothing_lost() -> Result<()> {
    let test = |lab: &mut Lab, traffic: &Traffic| {
        every_map_is_resized_though_agents_are_killed_on_the_way(agent(lab), traffic)?;
        what_old_programs_do_in_between_is_carried_over(lab)?;
        shrinking_below_what_is_in_use_is_refused(agent(lab))?;
        c4_a_full_map_leaves_the_old_state_whole(lab, traffic)
    };
    under_traffic(test).map(drop)
}

fn resizable() -> impl Iterator<Item = &'static str> {
    MapId::ALL.iter().map(|map| map.name()).chain([
        "flows",
        "flows_pending",
        "fragments",
        "affinity",
        "rule_counters",
    ])
}

fn all_at(entries: u32) -> String {
    let capacities: Vec<_> = resizable().map(|map| format!("{map}={entries}")).collect();
    format!("--map-capacity={}", capacities.join(","))
}

fn wait_for_capacity(agent: &Agent, name: &str, entries: u32) -> Result<()> {
    eventually(|| {
        // Far more often than `eventually` alone would look, to catch the agent in the act.
        let mut looks = (0..1000).inspect(|_| thread::sleep(Duration::from_micros(100)));
        let is_there = looks.any(|_| map(agent, name).is_ok_and(|map| map.capacity() == entries));
        ensure!(is_there, "{name} is not resized:\n{}", agent.recent_log());
        Ok(())
    })
}

fn every_map_is_resized_though_agents_are_killed_on_the_way(
    agent: &mut Agent,
    traffic: &Traffic,
) -> Result<()> {
    let tables = |agent: &Agent| anyhow::Ok(Tables::read(&KernelStore::open(&agent.pin_dir)?)?);
    let (before, entries) = (Pins::of(agent)?, tables(agent)?);
    // Among the maps, and after the last of them.
    for (capacity, last_seen) in [(4096, "frontends"), (8192, "flows")] {
        start(agent, &[&all_at(capacity)])?;
        wait_for_capacity(agent, last_seen, capacity)?;
        agent.kill();
        traffic.whole_round();
        assert_eq!(tables(agent)?, entries);
    }
    // Among the hooks.
    start(agent, &[&all_at(6000)])?;
    let hooked = |agent: &Agent| anyhow::Ok(agent.log()?.matches("runs on native XDP").count());
    let (earlier, mut looks) = (hooked(agent)?, 0..600_000);
    while hooked(agent)? == earlier {
        looks.next().context("the uplink got no new program")?;
        thread::sleep(Duration::from_micros(100));
    }
    agent.kill();
    traffic.whole_round();

    restart(agent, &[&all_at(16_384)])?;
    let (after, metrics) = (Pins::of(agent)?, agent.metrics()?);
    after.expect_new_programs_on_the_links_of(&before);
    assert_eq!((after.files, tables(agent)?), (before.files, entries));
    assert_eq!(metrics.sum("tidegate_map_operations_total")?, 0);
    let capacities = metrics.by("map", "tidegate_map_capacity")?;
    assert!(resizable().all(|map| capacities[map] == 16_384), "{capacities:?}");
    eventually(|| {
        let entries = agent.metrics()?.by("map", "tidegate_kernel_map_entries")?;
        ensure!(entries["flows"] > 0 && entries["flows_pending"] > 0, "{entries:?}");
        Ok(())
    })
}

fn keys(map: &RawMap) -> Result<Vec<Vec<u8>>> {
    let mut keys = Vec::new();
    map.visit(|key, _| keys.push(key.to_vec()))?;
    Ok(keys)
}

fn what_old_programs_do_in_between_is_carried_over(lab: &mut Lab) -> Result<()> {
    const CLOSING_PORT: u16 = 10_200;
    let is_listed = |flows: &RawMap| {
        let port = |key: &Vec<u8>| pod_read_unaligned::<FlowKey>(key).tuple.source_port.number;
        anyhow::Ok(keys(flows)?.iter().any(|key| port(key) == CLOSING_PORT))
    };
    let target = lab.target("remote", 80, Family::V4)?;
    let closing = lab.host("client")?.open(Transport::Tcp, Some(CLOSING_PORT), target)?;
    closing.ask(PATIENCE)?.answer()?;

    // With no API server to list from, it pins a new table and gets no further.
    let api = ApiServer::new(&lab.cluster)?;
    let mut stuck = Agent::new(&lab.cluster, Node::A, &tidegate_binary()?, api.source());
    agent(lab).stop()?;
    start(&mut stuck, &["--map-capacity=flows=20000"])?;
    wait_for_capacity(&stuck, "flows", 20_000)?;
    let retired = fs::read_dir(stuck.pin_dir.join("retired"))?.next().context("no table is retired")??;
    let old = RawMap::open(&retired.path())?;
    assert!(is_listed(&map(&stuck, "flows")?)?);

    let late = ["outside -> remote@node-a:80/tcp on outer = far", "client -> local:80/tcp on inner = near"];
    lab.expect(&late)?;
    drop(closing);
    eventually(|| {
        ensure!(!is_listed(&old)?, "the connection has not closed");
        Ok(())
    })?;
    stuck.kill();
    // As a flood would.
    let pending = map(&stuck, "flows_pending")?;
    keys(&old)?.iter().try_for_each(|key| pending.delete(key))?;

    restart(agent(lab), &[])?;
    let flows = map(agent(lab), "flows")?;
    assert_eq!((flows.capacity(), is_listed(&flows)?), (20_000, false));
    assert!(!retired.path().exists());
    lab.expect(&late)
}

fn shrinking_below_what_is_in_use_is_refused(agent: &mut Agent) -> Result<()> {
    let before = Pins::of(agent)?;
    agent.stop()?;
    for (flag, name) in [("frontends=9999,flows=2", "flows"), ("frontends=1,flows=9999", "frontends")] {
        let refusal = format!("{:#}", restart(agent, &[&format!("--map-capacity={flag}")]).unwrap_err());
        let last_line = refusal.lines().last().unwrap_or_default();
        assert!(last_line.contains(name) && last_line.contains("entries are in use"), "{refusal}");
    }
    assert_eq!(Pins::of(agent)?, before);
    Ok(())
}

fn c4_a_full_map_leaves_the_old_state_whole(lab: &mut Lab, traffic: &Traffic) -> Result<()> {
    const FULL: [&str; 2] = ["frontends", "policy_rules"];
    let [frontends, rules] = FULL.map(|name| anyhow::Ok(map(agent(lab), name)?.count()?));
    restart(agent(lab), &[&format!("--map-capacity=frontends={},policy_rules={}", frontends?, rules?)])?;
    lab.change(
        "{services: {extra: {backends: [near]}}, policies: {one-port: \
         {podSelector: {matchLabels: {name: near}}, ingress: [{ports: [{port: 81}]}]}}}",
    )?;
    let problems = |agent: &Agent| {
        let status = output_of(&mut agent.command("status"))?;
        anyhow::Ok(status.split_once("Problems:").context("no problems in the status")?.1.to_owned())
    };
    eventually(|| {
        let problems = problems(agent(lab))?;
        let is_named =
            |map| problems.lines().any(|line| line.contains(map) && line.contains("full; retrying"));
        ensure!(FULL.into_iter().all(is_named), "{problems}");
        ensure!(agent(lab).metrics()?.sum("tidegate_sync_failures_total")? > 2, "it is not retried");
        Ok(())
    })?;
    traffic.whole_round();
    lab.expect(&["client -> extra:80/tcp = refused", "stranger -> near:81/tcp = dropped"])?;

    restart(agent(lab), &["--map-capacity=frontends=1000,policy_rules=1000"])?;
    assert!(!problems(agent(lab))?.contains("full"));
    lab.expect(&["client -> extra:80 = near", "stranger -> near:81/tcp = near"])
}
