//! Node `a` gets new agents, programs and maps, under traffic of which nothing may be lost or leak.

mod capacity;
mod layout;
mod released;
mod rollout;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use tidegate::bpf::{RawMap, map_names};
use tidegate_lab::address::Node;
use tidegate_lab::{Agent, Xdp, output_of};
use tidegate_scenarios::{Lab, Traffic, WEB};

fn under_traffic(test: impl FnOnce(&mut Lab, &Traffic) -> Result<()>) -> Result<Lab> {
    under_traffic_on(Lab::with_manifests(Xdp::Native)?, test)
}

fn under_traffic_on(mut lab: Lab, test: impl FnOnce(&mut Lab, &Traffic) -> Result<()>) -> Result<Lab> {
    lab.play(WEB)?;
    let allowed = [
        "client -> local:80",
        "client -> remote:80",
        "outside -> local@node-a:80",
        "outside -> remote@node-a:80",
        "node-a -> remote:80",
    ];
    let traffic = Traffic::start(&lab, &allowed, &["stranger -> local:80", "stranger -> near:80"])?;
    test(&mut lab, &traffic)?;
    traffic.finish()?;
    Ok(lab)
}

fn agent(lab: &mut Lab) -> &mut Agent {
    &mut lab.agents[Node::A as usize]
}

fn start(agent: &mut Agent, flags: &[&str]) -> Result<()> {
    agent.flags = flags.iter().map(|&flag| flag.into()).collect();
    agent.start()
}

fn restart(agent: &mut Agent, flags: &[&str]) -> Result<()> {
    start(agent, flags)?;
    agent.wait_ready()
}

fn map(agent: &Agent, name: &str) -> Result<RawMap> {
    RawMap::open(&agent.pin_dir.join(name))
}

/// What is pinned, by the kernel's ids.
#[derive(Debug, PartialEq)]
struct Pins {
    files: Vec<OsString>,
    maps: BTreeMap<&'static str, u32>,
    /// Each link's program.
    links: BTreeMap<u64, u64>,
}

impl Pins {
    fn of(agent: &Agent) -> Result<Self> {
        let mut files: Vec<_> =
            fs::read_dir(&agent.pin_dir)?.flatten().map(|file| file.file_name()).collect();
        files.sort();
        // An earlier release has fewer.
        let pinned = map_names().filter(|name| agent.pin_dir.join(name).exists());
        let maps = pinned.map(|name| Ok((name, map(agent, name)?.id()))).collect::<Result<_>>()?;
        let mut links = BTreeMap::new();
        for pin in fs::read_dir(agent.pin_dir.join("links"))? {
            let mut show = Command::new("bpftool");
            show.args(["--nomount", "--json", "link", "show", "pinned"]).arg(pin?.path());
            let link: Value =
                serde_json::from_str(&output_of(&mut show).context("tc links need Linux 6.6")?)?;
            let id = |name| link[name].as_u64().with_context(|| format!("no {name} in {link}"));
            links.insert(id("id")?, id("prog_id")?);
        }
        Ok(Self { files, maps, links })
    }

    #[track_caller]
    fn expect_new_programs_on_the_links_of(&self, before: &Self) {
        assert!(self.links.len() > 5 && self.links.keys().eq(before.links.keys()), "{before:?}\n{self:?}");
        assert!(
            self.links.iter().all(|(link, program)| before.links[link] != *program),
            "{before:?}\n{self:?}"
        );
    }
}
