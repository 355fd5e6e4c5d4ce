//! The real agent in the lab, one module for each subject. They are one executable, so that they link once and
//! no core waits for the last test of a subject.

mod agent;
mod api_server;
mod balancing;
mod chart;
mod default_deny;
mod differential;
mod domains;
mod drivers;
mod drop_in;
mod enforcement;
mod faults;
mod host_routing;
mod kubectl;
mod midstream;
mod networks;
mod node;
mod observing;
mod overlays;
mod pod_start;
mod policy;
mod soak;
mod upgrade;
mod watching;
