//! The flow table from the agent's side: its pins, its memory, and moving flows when it is replaced.
//!
//! Flows live in a *place*: a table of some size, or the two maps of layout 1. `flow_state` says which place takes
//! new flows. Programs for a new place are loaded over the old one too, and go on using that until every hook has
//! them. So no packet can tell, and an agent may be killed at any step.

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
use tidegate_common::table::State;

use super::RawMap;

pub(super) const TABLE: &str = "flow_table";
pub(super) const STATE: &str = "flow_state";
const OUTGOING: &str = "outgoing_flow_table";

const ONLY_KEY: [u8; 4] = [0; 4];

pub(super) fn read_state(pin_dir: &Path) -> Result<Option<State>> {
    let Some(map) = open(&pin_dir.join(STATE))? else { return Ok(None) };
    let state = map.get(&ONLY_KEY)?.and_then(|bytes| try_pod_read_unaligned(&bytes).ok());
    state.context("flow_state has another layout").map(Some)
}

fn write_state(pin: &Path, state: &State) -> Result<()> {
    RawMap::open(pin)?.put(&ONLY_KEY, bytes_of(state)).context("cannot write flow_state")
}

/// `None` if there is no such pin, also if it has only just gone.
fn open(pin: &Path) -> Result<Option<RawMap>> {
    RawMap::open(pin).map(Some).or_else(|error| if pin.exists() { Err(error) } else { Ok(None) })
}

/// The pinned tables, each once.
pub(super) fn tables(pin_dir: &Path) -> Result<Vec<(PathBuf, RawMap)>> {
    let mut tables = Vec::new();
    for pin in [OUTGOING, TABLE].map(|name| pin_dir.join(name)) {
        tables.extend(open(&pin)?.map(|map| (pin, map)));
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
