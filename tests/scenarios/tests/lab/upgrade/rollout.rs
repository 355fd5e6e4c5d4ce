//! Upgrades, rollbacks, and two agents at once.

use anyhow::{Result, ensure};
use tidegate_lab::address::Node;
use tidegate_lab::{Agent, Source, Xdp, eventually, output_of, tidegate_binary};
use tidegate_scenarios::{Lab, Traffic};

use super::{Pins, agent, restart, start, under_traffic_on};

/// Load-time settings, with which the kernel gets other instructions.
const NEWER: &[&str] = &["--policy-keep-connections", "--policy-mark-bits=0x100,0x200"];

#[test]
fn rollouts_lose_nothing() -> Result<()> {
    let mut lab = Lab::with_manifests(Xdp::Native)?;
    // Without one, other settings stand in for another release.
    if let Some(earlier) = std::env::var_os("TIDEGATE_EARLIER_BIN") {
        let agent = agent(&mut lab);
        agent.stop()?;
        output_of(&mut agent.command("cleanup"))?;
        agent.binary = earlier.into();
        restart(agent, &[])?;
    }
    let test = |lab: &mut Lab, traffic: &Traffic| {
        upgrade_and_rollback_swap_programs_on_their_links(lab, traffic)?;
        of_overlapping_agents_only_one_writes(lab, traffic)
    };
    under_traffic_on(lab, test).map(drop)
}

fn upgrade_and_rollback_swap_programs_on_their_links(lab: &mut Lab, traffic: &Traffic) -> Result<()> {
    let agent = agent(lab);
    let (earlier, later) = (agent.binary.clone(), tidegate_binary()?);
    for (binary, flags) in [(&later, NEWER), (&earlier, &[]), (&later, &[])] {
        let before = Pins::of(agent)?;
        ensure!(agent.stop()?.success());
        agent.binary.clone_from(binary);
        restart(agent, flags)?;
        traffic.whole_round();
        let after = Pins::of(agent)?;
        after.expect_new_programs_on_the_links_of(&before);
        assert!(before.maps.iter().all(|(name, id)| after.maps[name] == *id), "{before:?}\n{after:?}");
        assert_eq!(agent.metrics()?.sum("tidegate_map_operations_total")?, 0);
    }
    Ok(())
}

fn standby(lab: &Lab, flags: &[&str]) -> Result<Agent> {
    let source = Source::Manifests(lab.cluster.folder().join("manifests"));
    let mut standby = Agent::new(&lab.cluster, Node::A, &tidegate_binary()?, source);
    // All agents of a node share one log.
    let waiting = |agent: &Agent| anyhow::Ok(agent.log()?.matches("waiting as a standby").count());
    let before = waiting(&standby)?;
    start(&mut standby, flags)?;
    eventually(|| {
        ensure!(waiting(&standby)? > before, "no new standby:\n{}", standby.recent_log());
        Ok(())
    })?;
    Ok(standby)
}

fn of_overlapping_agents_only_one_writes(lab: &mut Lab, traffic: &Traffic) -> Result<()> {
    let before = Pins::of(agent(lab))?;
    // If the second wrote, the new Service's backend would see the node's address and not the client's.
    let mut second = standby(lab, &["--masquerade-all", "--map-capacity=flows=4096,frontends=512"])?;
    lab.change("{services: {third: {backends: [far]}}}")?;
    eventually(|| lab.expect(&["client -> third:80/udp = far from client"]))?;
    traffic.whole_round();
    assert_eq!(Pins::of(agent(lab))?, before);

    // The third has loaded its programs over maps that the second is about to replace.
    let mut third = standby(lab, &[])?;
    third.pause()?;
    ensure!(agent(lab).stop()?.success());
    second.wait_ready()?;
    let resized = Pins::of(&second)?;
    resized.expect_new_programs_on_the_links_of(&before);
    assert_eq!(second.metrics()?.by("map", "tidegate_map_capacity")?["flows"], 4096);
    lab.expect(&["client -> third:80 = far from node-a"])?;

    third.resume()?;
    second.kill();
    third.wait_ready()?;
    let last = Pins::of(&third)?;
    last.expect_new_programs_on_the_links_of(&resized);
    assert_eq!(last.maps, resized.maps);
    *agent(lab) = third;
    lab.play("{services: {fourth: {backends: [far]}}, expect: ['client -> fourth:80 = far from client']}")
}
