//! Works out the answers of `explain` and `plan`, from manifests or from a running agent's engine.

#![warn(unreachable_pub)]

mod balancing;
mod change;
mod cuts;
pub mod dry_run;
mod explainer;
mod findings;
mod forecast;
mod inquiry;
mod live_plan;
mod nodes;
mod offline;
mod passage;
pub mod refusals;
mod route;
mod simulation;
mod stand_ins;
mod ways;
mod workloads;

pub use inquiry::Inquiry;
pub use live_plan::{LivePlan, Proposal};
pub use nodes::Nodes;
pub use offline::{Offline, World};
pub use route::{Host, Places, Route, Target};
pub use simulation::Simulation;
pub use ways::Way;
