//! What `explain` and `plan` work out, for manifests and for a running agent alike.

mod answer;
mod change;
mod cuts;
mod forecast;
mod question;
mod route;
mod ruling;
mod simulation;
mod stand_ins;

pub use answer::{Answer, KernelCheck, TestRun, Verdict};
pub use change::{Change, difference, overlay};
pub use cuts::affected;
pub use forecast::{Affected, Forecast};
pub use question::{End, Port, Question};
pub use route::{Places, Route};
pub use ruling::{decide, rule_label};
pub use simulation::Simulation;
pub use stand_ins::StandIns;
