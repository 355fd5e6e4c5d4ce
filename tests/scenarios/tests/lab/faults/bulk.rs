//! A revocation arrives while a large Service change is being written.

use anyhow::{Context, Result, ensure};
use tidegate::bpf::{KernelStore, RawMap};
use tidegate_core::MapStore;
use tidegate_lab::address::Node;
use tidegate_lab::objects::{self, Port, endpoint};
use tidegate_lab::{Family, eventually};

use super::{large_maps, traffic, web_lab};

const SERVICES: usize = 150;
const PORTS: usize = 40;

/// 240,000 backends, in little text.
fn bulk() -> String {
    let ports = Port::numbered(1..=PORTS as u16);
    objects::list((1..=SERVICES as u8).flat_map(|number| {
        let (name, endpoints) =
            (format!("bulk-{number}"), (1..=40).map(|host| endpoint([10, 77, 0, host], None)));
        [
            objects::service(&name, [[10, 78, 0, number]], &ports),
            objects::slice(&name, Family::V4, &ports, endpoints),
        ]
    }))
}

fn until(complaint: &'static str, holds: impl Fn() -> Result<bool>) -> Result<()> {
    eventually(|| holds()?.then_some(()).context(complaint))
}

#[test]
fn a_revocation_overtakes_a_large_save_that_is_being_written() -> Result<()> {
    let mut lab = web_lab(&[&large_maps()])?;
    // It would only take CPU time from the other.
    lab.agents[Node::B as usize].kill();
    let (traffic, pin_dir) = (traffic(&lab)?, lab.agent(Node::A).pin_dir.clone());
    let (store, count) =
        (KernelStore::open(&pin_dir)?, |map| anyhow::Ok(RawMap::open(&pin_dir.join(map))?.count()?));
    let (sets, frontends, epoch) = (count("backend_sets")?, count("frontends")?, store.epoch()?);

    lab.save("bulk.json", &bulk())?;
    until("the save is not being written", || Ok(count("backend_sets")? > sets))?;
    lab.change("policies: {shut: {podSelector: {matchLabels: {name: stranger}}}}")?;
    until("the revocation is not in force", || Ok(store.epoch()? != epoch))?;
    assert_eq!(count("frontends")?, frontends, "the save's frontends, which come last, were there first");
    // The last frontend of the save. The answer must wait for it.
    let mut explain = lab.agent(Node::A).command("explain");
    explain.args(["--from", "default/client", "--to", &format!("10.78.0.{SERVICES}"), "--port", "40"]);
    let answer = explain.output()?;
    ensure!(String::from_utf8_lossy(&answer.stdout).contains(&format!("bulk-{SERVICES}")), "{answer:?}");
    lab.expect(&["client -> stranger:80/udp = dropped"])?;

    until("the save is not whole", || Ok(count("frontends")? == frontends + SERVICES * PORTS))?;
    traffic.finish()
}
