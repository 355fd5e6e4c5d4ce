//! Stories of pods, Services and policies, played in memory and in the lab. `README.md` has their format.

mod check;
mod hosts;
mod kept;
mod lab;
mod lease;
pub mod memory;
mod objects;
mod plugin;
mod probe;
mod service_objects;
mod small_node;
pub mod soak;
mod story;
mod traffic;
mod twins;
mod world;

pub use hosts::Hosts;
pub use kept::Kept;
pub use lab::Lab;
pub use objects::{manifest, nodes};
pub use small_node::on_small_node;
pub use story::Story;
pub use traffic::Traffic;
pub use twins::{Request, Twins};

/// A Service on each node, and a stranger that may reach neither.
pub const WEB: &str = "
pods:
  client: {node: a}
  stranger: {node: a}
  near: {node: a, labels: {app: web}}
  far: {node: b, labels: {app: web}}
services:
  local: {type: LoadBalancer, backends: [near]}
  remote: {type: LoadBalancer, backends: [far]}
policies:
  no-strangers:
    podSelector: {matchLabels: {app: web}}
    ingress: [{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [stranger]}}]}]
";
