//! `flows --follow`.

use std::fs;

use anyhow::{Result, ensure};
use tidegate_lab::{Daemon, Plugin, eventually};
use tidegate_scenarios::Lab;

use super::DENIED;

pub fn names_a_node_that_drops_out(lab: &mut Lab, plugin: &Plugin) -> Result<()> {
    let log = lab.cluster.folder().join("follow.log");
    let mut follower = Daemon::start(plugin.command("flows -n shop --follow --verdict deny"), &log)?;
    let mut await_line = |after: &str, start: &str| {
        follower.wait_until(|| {
            let text = fs::read_to_string(&log)?;
            let mut lines = text.lines().skip_while(|line| !line.contains(after));
            ensure!(lines.any(|line| line.starts_with(start)), "no line starts with {start:?}");
            Ok(())
        })
    };
    await_line("", "tidegate: following verdicts on 2 of 2 nodes")?;
    lab.expect(&DENIED)?;
    await_line("", "node-a ")?;
    await_line("", "node-b ")?;

    lab.agents[1].kill();
    await_line("", "tidegate: node-b: its verdicts are missing")?;
    lab.agents[1].start()?;
    lab.agents[1].wait_ready()?;
    await_line("", "tidegate: node-b: following it again")?;
    lab.expect(&DENIED)?;
    await_line("following it again", "node-b ")?;

    ensure!(follower.stop()?.code() == Some(4), "a stream with a hole must not end well");
    eventually(|| {
        ensure!(plugin.running() == 0, "a program is left in an agent's pod");
        Ok(())
    })
}
