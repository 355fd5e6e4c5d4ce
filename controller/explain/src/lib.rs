//! Works out the answers of `explain` and `plan`, from manifests or from a running agent's engine.

#![warn(unreachable_pub)]

mod balancing;
mod change;
mod cuts;
mod domains;
pub mod draft;
pub mod dry_run;
mod explainer;
mod findings;
mod forecast;
pub mod graph;
mod inquiry;
mod live_plan;
mod lost_paths;
mod nodes;
mod offline;
mod passage;
mod question;
pub mod refusals;
mod route;
mod simulation;
mod stand_ins;
mod traffic;
mod ways;
mod workloads;

pub use change::read as read_change;
pub use inquiry::Inquiry;
pub use live_plan::{LivePlan, Proposal};
pub use nodes::Nodes;
pub use offline::{Offline, World};
pub use route::{Host, Places, Route, Target};
pub use simulation::Simulation;
pub use ways::Way;
