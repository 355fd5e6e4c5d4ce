//! The flow table from the agent's side: its pins, its memory, and moving flows when it is replaced.
//!
//! Flows live in a *place*: a table of some size, or the two maps of layout 1. `flow_state` says which place takes
//! new flows. Programs for a new place are loaded over the old one too, and go on using that until every hook has
//! them. So the move loses no packet, and an agent may be killed at any step.

pub(super) mod layout1;
mod mapped;
mod moving;
mod plan;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bytemuck::{bytes_of, try_pod_read_unaligned};
pub(super) use mapped::visit_records;
pub(super) use moving::{finish, remove_spare_pins};
pub(super) use plan::Plan;
use tidegate_common::maps;
use tidegate_common::table::State;

use super::RawMap;
use super::pins::open_if_pinned;

const TABLE: &str = maps::FLOW_TABLE.name;
const STATE: &str = maps::FLOW_STATE.name;
const OUTGOING: &str = "outgoing_flow_table";

const ONLY_KEY: [u8; 4] = [0; 4];

pub(super) fn read_state(pin_dir: &Path) -> Result<Option<State>> {
    let Some(map) = open_if_pinned(&pin_dir.join(STATE))? else { return Ok(None) };
    let state = map.get(&ONLY_KEY)?.and_then(|bytes| try_pod_read_unaligned(&bytes).ok());
    state.context("flow_state has another layout").map(Some)
}

fn write_state(pin: &Path, state: &State) -> Result<()> {
    RawMap::open(pin)?.put(&ONLY_KEY, bytes_of(state)).context("cannot write flow_state")
}

/// The pinned tables, each once.
pub(super) fn tables(pin_dir: &Path) -> Result<Vec<(PathBuf, RawMap)>> {
    let mut tables = Vec::new();
    for pin in [OUTGOING, TABLE].map(|name| pin_dir.join(name)) {
        tables.extend(open_if_pinned(&pin)?.map(|map| (pin, map)));
    }
    tables.dedup_by_key(|(_, map)| map.id());
    Ok(tables)
}

fn table_of(pin_dir: &Path, groups: u32) -> Result<Option<(PathBuf, RawMap)>> {
    Ok(tables(pin_dir)?.into_iter().find(|(_, map)| map.capacity() == groups))
}

/// The entries that `flows` and `flows_pending` stand for, if anything is pinned.
pub(super) fn capacities(pin_dir: &Path) -> Result<Option<[u32; 2]>> {
    match read_state(pin_dir)? {
        Some(state) => Ok(Some([state.flows, state.flows_pending])),
        None => Ok(layout1::Maps::open(pin_dir)?.map(|maps| maps.capacities())),
    }
}

pub fn pinned_capacity(pin_dir: &Path, map: &str) -> Result<u32> {
    match [maps::FLOWS.name, maps::FLOWS_PENDING.name].iter().position(|&share| share == map) {
        Some(share) => Ok(capacities(pin_dir)?.map_or(0, |both| both[share])),
        None => Ok(RawMap::open(&pin_dir.join(map))?.capacity()),
    }
}

pub fn has_flows_in_layout_1(pin_dir: &Path) -> bool {
    pin_dir.join(maps::FLOWS.name).exists()
}
