//! Works out the answers of `explain` and `plan`, from manifests or from a running agent's engine.

#![warn(unreachable_pub)]

mod change;
mod cuts;
pub mod dry_run;
mod explainer;
mod forecast;
mod inquiry;
mod live_plan;
mod lost_paths;
mod offline;
pub mod refusals;
mod route;
mod simulation;
mod stand_ins;

pub use change::read as read_change;
pub use inquiry::Inquiry;
pub use live_plan::{LivePlan, Proposal};
pub use offline::{Offline, World};
pub use route::{Host, Places, Route};
pub use simulation::Simulation;
