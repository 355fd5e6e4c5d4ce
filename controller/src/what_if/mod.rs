//! What `explain` and `plan` work out, for manifests and for a running agent alike.

mod answer;
mod change;
mod cuts;
mod forecast;
mod inquiry;
mod question;
mod route;
mod ruling;
mod simulation;
mod stand_ins;

pub use answer::{Answer, KernelCheck, TestRun, Verdict};
pub use change::{Change, difference, overlay};
pub use cuts::{Destination, affected, destination, service_at};
pub use forecast::{Affected, Forecast};
pub use inquiry::Inquiry;
pub use question::{End, Port, Question};
pub use route::{Places, Route};
pub use ruling::{decide, rule_label};
pub use simulation::Simulation;
pub use stand_ins::StandIns;
