//! The kernel side as the agent sees it: programs, maps and hooks.

mod counters;
mod flows;
mod hooks;
mod preflight;
mod programs;
mod store;
#[allow(unsafe_code)]
mod sys;

pub use counters::Counters;
pub use flows::{FlowCounts, FlowTable};
pub use hooks::{Hook, Hooks};
pub use preflight::{check_privileges, prepare_pin_dir};
pub use programs::{Program, Programs};
pub use store::KernelStore;
pub use sys::RawMap;

use tidegate_core::MapId;

const EPOCH_MAP: &str = "policy_epoch";

/// The pin names of all maps.
pub fn map_names() -> impl Iterator<Item = &'static str> {
    let others = [EPOCH_MAP, "flows", "flows_pending", "fragments", "affinity", "drops", "events"];
    MapId::ALL.iter().map(|map| map.name()).chain(others)
}
