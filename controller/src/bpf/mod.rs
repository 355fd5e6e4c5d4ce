//! The kernel side as the agent sees it: programs, maps and hooks.

mod connection;
mod counters;
mod dry_run;
mod flows;
mod hooks;
mod preflight;
mod programs;
mod store;
#[allow(unsafe_code)]
mod sys;
mod verdicts;

pub use connection::{Connection, Judgement, Outcome, State};
pub use counters::Counters;
pub use dry_run::DryRun;
pub use flows::{FlowCounts, FlowTable};
pub use hooks::{Hook, Hooks};
pub use preflight::{
    Lack, check_kernel, check_kernel_version, check_pin_dir, check_privileges, prepare_pin_dir,
};
pub use programs::{Program, Programs};
pub use store::KernelStore;
pub use sys::RawMap;
pub use verdicts::{LEASE, Verdicts};

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use tidegate_core::MapId;

const EPOCH_MAP: &str = "policy_epoch";

/// The pin names of all maps.
pub fn map_names() -> impl Iterator<Item = &'static str> {
    let flows = ["flows", "flows_pending", "fragments", "affinity"];
    let reports = ["drops", "events", "rule_counters", "verdicts", "verdict_leases"];
    MapId::ALL.iter().map(|map| map.name()).chain([EPOCH_MAP]).chain(flows).chain(reports)
}

/// The clock of the programs' deadlines.
pub fn uptime() -> nix::Result<Duration> {
    clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map(Duration::from)
}
