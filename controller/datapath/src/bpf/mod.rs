//! The kernel side as the agent sees it: programs, maps and hooks.

mod capacity;
mod clock;
mod counters;
mod dns;
mod dry_run;
mod dsr;
mod filter;
mod flows;
mod handover;
mod hooks;
mod layout;
mod loads;
mod object;
pub mod older_flows;
mod paths;
mod pins;
mod preflight;
mod programs;
mod recipe;
mod released;
mod routing;
mod store;
mod table;

mod verdicts;

pub use capacity::Capacity;
pub use clock::uptime;
pub use counters::Counters;
pub use dns::{Dns, Learnt};
pub use dry_run::DryRun;
pub use dsr::{Dsr, Stalled};
pub use flows::{Activity, FlowCounts, FlowTable, SWEPT_MAPS};
pub use handover::{catch_up_flows, finish_handover, remove_records};
pub use hooks::{Hook, Hooks, Standing};
pub use layout::check_layout;
pub use loads::Loads;
pub use object::{Program, XdpProgram};
pub use paths::{Paths, Sighting};
pub use pins::{map_names, remove_if_present};
pub use preflight::{
    Lack, check_kernel, check_kernel_version, check_pin_dir, check_privileges, prepare_pin_dir,
};
pub use programs::Programs;
pub use recipe::{ROUTE_CACHE_LIFE, Recipe, host_dnat_ports};
pub use released::*;
pub use routing::NextHops;
pub use store::KernelStore;
pub use table::{has_flows_in_layout_1, pinned_capacity};
pub use tidegate_core::connection::{Connection, State, Verdict, VerdictEvent};
pub use verdicts::{LEASE, Verdicts};

#[cfg(target_env = "gnu")]
pub use crate::sys::resolve_names_without_modules;
pub use crate::sys::{RawMap, return_freed_memory, share_freed_memory};
