//! Maps that grow, shrink and fill up.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidegate::bpf::{FlowTable, KernelStore, State};
use tidegate_common::table::Group;
use tidegate_core::{MapId, Tables};
use tidegate_lab::address::Node;
use tidegate_lab::{Agent, ApiServer, Family, TIMEOUT, Transport, eventually, output_of, tidegate_binary};
use tidegate_scenarios::{Lab, Traffic};

use super::{Pins, agent, map, restart, start, under_traffic};

#[test]
fn capacities_change_and_maps_fill_up_with_nothing_lost() -> Result<()> {
    let test = |lab: &mut Lab, traffic: &Traffic| {
        every_map_is_resized_though_agents_are_killed_on_the_way(agent(lab), traffic)?;
        what_old_programs_do_in_between_is_carried_over(lab)?;
        shrinking_below_what_is_in_use_is_refused(agent(lab))?;
        a_full_map_leaves_the_old_state_whole(lab, traffic)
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
    let groups = 2 * 8192 / Group::ENTRIES;
    for (capacity, last_seen, length) in [(4096, "frontends", 4096), (8192, "flow_table", groups)] {
        start(agent, &[&all_at(capacity)])?;
        wait_for_capacity(agent, last_seen, length)?;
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

fn what_old_programs_do_in_between_is_carried_over(lab: &mut Lab) -> Result<()> {
    const CLOSING_PORT: u16 = 10_200;
    let is_open = |agent: &Agent| {
        let mut is_open = false;
        FlowTable::open(&agent.pin_dir)?
            .visit(|it| is_open |= it.client.port() == CLOSING_PORT && it.state != State::Closed)?;
        anyhow::Ok(is_open)
    };
    let target = lab.target("remote", 80, Family::V4)?;
    let closing = lab.host("client")?.open(Transport::Tcp, Some(CLOSING_PORT), target)?;
    closing.ask(TIMEOUT)?.answer()?;

    // With no API server to list from, it pins a new table and gets no further.
    let api = ApiServer::new(&lab.cluster)?;
    let mut stuck = Agent::new(&lab.cluster, Node::A, &tidegate_binary()?, api.source());
    agent(lab).stop()?;
    start(&mut stuck, &["--map-capacity=flows=20000,flows_pending=4000"])?;
    let groups = 24_000 / Group::ENTRIES;
    wait_for_capacity(&stuck, "flow_table", groups)?;
    let outgoing = stuck.pin_dir.join("outgoing_flow_table");
    assert!(outgoing.exists() && is_open(&stuck)?);

    let late = ["outside -> remote@node-a:80/tcp on outer = far", "client -> local:80/tcp on inner = near"];
    lab.expect(&late)?;
    drop(closing);
    eventually(|| {
        ensure!(!is_open(&stuck)?, "the connection has not closed");
        Ok(())
    })?;
    stuck.kill();

    restart(agent(lab), &[])?;
    assert_eq!((map(agent(lab), "flow_table")?.capacity(), is_open(agent(lab))?), (groups, false));
    assert!(!outgoing.exists());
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

fn a_full_map_leaves_the_old_state_whole(lab: &mut Lab, traffic: &Traffic) -> Result<()> {
    let frontends = map(agent(lab), "frontends")?.count()?;
    restart(agent(lab), &[&format!("--map-capacity=frontends={frontends}")])?;
    lab.change(
        "{services: {younger: {backends: [near]}}, policies: {one-port: \
         {podSelector: {matchLabels: {name: near}}, ingress: [{ports: [{port: 81}]}]}}}",
    )?;
    let problems = |agent: &Agent| {
        let status = output_of(&mut agent.command("status"))?;
        anyhow::Ok(status.split_once("Problems:").context("no problems in the status")?.1.to_owned())
    };
    eventually(|| {
        let problems = problems(agent(lab))?;
        let is_named =
            |line: &str| line.contains("default/younger") && line.contains("--map-capacity frontends");
        ensure!(problems.lines().any(is_named), "{problems}");
        Ok(())
    })?;
    traffic.whole_round();
    // In IPv6, the next router may answer that it has no route.
    lab.expect(&["client -> younger:80/tcp in 4 = ignored", "stranger -> near:81/tcp = near"])?;

    restart(agent(lab), &["--map-capacity=frontends=1000"])?;
    assert!(!problems(agent(lab))?.contains("younger"));
    lab.expect(&["client -> younger:80 = near"])
}
