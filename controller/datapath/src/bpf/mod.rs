//! The kernel side as the agent sees it: programs, maps and hooks.

mod capacity;
mod connection;
mod counters;
mod dry_run;
mod features;
mod filter;
mod flows;
mod handover;
mod hooks;
mod layout;
pub mod older_flows;
mod preflight;
mod programs;
mod realtime;
mod routing;
mod store;
#[allow(unsafe_code)]
mod sys;
mod table;
pub mod tc;
mod verdicts;
mod xdp;

pub use capacity::Capacity;
pub use capacity::pinned_capacity;
pub use connection::{Connection, Judgement, Outcome, State};
pub use counters::Counters;
pub use dry_run::DryRun;
pub use flows::{FlowCounts, FlowTable, SWEPT_MAPS};
pub use handover::{catch_up_flows, finish_handover};
pub use hooks::Standing;
pub use hooks::{Hook, Hooks};
pub use layout::check_layout;
pub use preflight::{
    Lack, check_kernel, check_kernel_version, check_pin_dir, check_privileges, prepare_pin_dir,
};
pub use programs::host_dnat_ports;
// MERGE: the binary still says `detour_ports`.
pub use programs::host_dnat_ports as detour_ports;
pub use programs::{Program, Programs, Recipe, SHORTCUT_LIFE};
pub use routing::{NextHops, RoutingTables};
pub use store::KernelStore;
#[cfg(target_env = "gnu")]
pub use sys::resolve_names_without_modules;
pub use sys::return_freed_memory;
pub use sys::{RawMap, share_freed_memory};
pub use sys::{driver_name, page_size, read_iptables_option};
pub use verdicts::{LEASE, Verdicts};
pub use xdp::XdpProgram;

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use nix::time::{ClockId, clock_gettime};
use tidegate_core::MapId;

const EPOCH_MAP: &str = "policy_epoch";
/// Maps in layout 1, and now the two shares of `flow_table`.
const FLOWS: &str = "flows";
const FLOWS_PENDING: &str = "flows_pending";
const RULE_COUNTERS: &str = "rule_counters";
const FLOW_USAGE: &str = "flow_usage";
/// A pin that is being made. Nothing uses it.
const DRAFT: &str = "draft";

/// The pin names of all maps.
pub fn map_names() -> impl Iterator<Item = &'static str> {
    let flows = [table::TABLE, table::STATE, FLOW_USAGE, "port_cursors", "fragments", "affinity"];
    let older = ["older_flows", "older_kinds"];
    let reports = ["drops", "events", RULE_COUNTERS, "verdicts", "verdict_leases"];
    MapId::ALL
        .iter()
        .map(|map| map.name())
        .chain([filter::NAME, store::WRITE_TURN, EPOCH_MAP])
        .chain(flows)
        .chain(older)
        .chain(reports)
}

/// Removes what is kept beside the maps: their layout's version, the flows of layout 1, and what an interrupted handover left.
pub fn remove_records(pin_dir: &Path) -> io::Result<()> {
    remove_if_present(&pin_dir.join(DRAFT))?;
    handover::remove_outgoing(pin_dir)?;
    table::remove_spare_pins(pin_dir)?;
    layout::remove(pin_dir)
}

pub fn has_flows_in_layout_1(pin_dir: &Path) -> bool {
    pin_dir.join(FLOWS).exists()
}

/// Has `make` create a pin under another name, and then moves it into place in one step.
fn replace_pin(pin_dir: &Path, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let (draft, pin) = (pin_dir.join(DRAFT), pin_dir.join(name));
    let replace = || {
        remove_if_present(&draft)?;
        make(&draft)?;
        anyhow::Ok(fs::rename(&draft, &pin)?)
    };
    replace().with_context(|| format!("cannot pin {}", pin.display()))
}

pub fn remove_if_present(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// The clock of the programs' deadlines.
pub fn uptime() -> nix::Result<Duration> {
    clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map(Duration::from)
}
