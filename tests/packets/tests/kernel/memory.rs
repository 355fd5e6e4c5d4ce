//! What the maps take of an idle node.

use anyhow::{Context, Result};
use aya::maps::MapData;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd};
use tidegate::bpf::{Capacity, Program, Programs, Recipe};
use tidegate_common::Settings;
use tidegate_lab::Bpffs;

#[test]
fn a_small_node_spends_under_32_mib_on_maps() -> Result<()> {
    let bpffs = Bpffs::new()?;
    let (pin_dir, capacities) = (bpffs.path().join("tidegate"), Capacity::for_memory(4 << 30).collect());
    let recipe = Recipe { pin_dir, settings: Settings::DEFAULT, debug_events: false, capacities };
    let mut programs = Programs::prepare(recipe)?;
    let mut ids = BTreeSet::new();
    for program in Program::ALL {
        ids.extend(programs.info(program)?.map_ids()?.context("the kernel does not list a program's maps")?);
    }
    let mut total = 0;
    for id in ids {
        let map = MapData::from_id(id)?;
        let facts = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd()))?;
        let bytes = facts.lines().find_map(|line| line.strip_prefix("memlock:")).context("no memlock")?;
        total += bytes.trim().parse::<u64>()?;
    }
    println!("{} KiB", total >> 10);
    assert!(total < 32 << 20, "{total} bytes");
    Ok(())
}
