//! Pins of an older layout, and of an unknown one.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::Result;
use bytemuck::{bytes_of, pod_read_unaligned};
use tidegate_common::{Flow, InterfaceIndex, LAYOUT_VERSION};
use tidegate_lab::{Agent, output_of};
use tidegate_scenarios::Traffic;

use super::{Pins, agent, map, restart, under_traffic};

#[test]
fn an_older_layout_is_migrated_and_an_unknown_one_refused() -> Result<()> {
    let mut lab = under_traffic(|lab, traffic| {
        migrate_layout_0(agent(lab), traffic)?;
        refuse_a_later_layout(agent(lab))
    })?;
    let agent = agent(&mut lab);
    output_of(&mut agent.command("cleanup"))?;
    assert!(!agent.pin_dir.exists());
    Ok(())
}

fn migrate_layout_0(agent: &mut Agent, traffic: &Traffic) -> Result<()> {
    let mut before = Pins::of(agent)?;
    restart(agent, &["--map-layout=1"])?;
    agent.stop()?;
    for added_since in ["layout", "flow_usage"] {
        fs::remove_file(agent.pin_dir.join(added_since))?;
    }
    let flows = map(agent, "flows")?;
    let mut entries = Vec::new();
    flows.visit(|key, value| entries.push((key.to_vec(), pod_read_unaligned::<Flow>(value))))?;
    for (key, flow) in entries {
        flows.put(&key, bytes_of(&Flow { payer: InterfaceIndex::NONE, ..flow }))?;
    }
    assert!(output_of(&mut agent.command("flows"))?.lines().count() > 1);

    restart(agent, &[])?;
    traffic.whole_round();
    let after = Pins::of(agent)?;
    after.expect_new_programs_on_the_links_of(&before);
    before.maps.extend(["flow_usage", "flow_table", "flow_state"].map(|name| (name, after.maps[name])));
    assert_eq!((after.files, after.maps), (before.files, before.maps));
    assert_eq!(fs::read_link(agent.pin_dir.join("layout"))?.to_str(), Some(&*LAYOUT_VERSION.to_string()));
    Ok(())
}

fn refuse_a_later_layout(agent: &mut Agent) -> Result<()> {
    agent.stop()?;
    let (record, later) = (agent.pin_dir.join("layout"), (LAYOUT_VERSION + 1).to_string());
    fs::remove_file(&record)?;
    symlink(&later, &record)?;
    let before = Pins::of(agent)?;
    let refusals =
        [restart(agent, &["--map-capacity=flows=4096"]), output_of(&mut agent.command("flows")).map(drop)];
    for refusal in refusals {
        let refusal = format!("{:#}", refusal.unwrap_err());
        assert!(refusal.contains(&format!("have layout \"{later}\"")), "{refusal}");
    }
    assert_eq!(Pins::of(agent)?, before);
    assert_eq!(fs::read_link(record)?.to_str(), Some(&*later));
    Ok(())
}
