//! Stories of pods, Services and policies, played in memory and in the lab. `README.md` has their format.

mod check;
mod hosts;
mod lab;
pub mod memory;
mod objects;
mod probe;
mod service_objects;
mod story;
mod traffic;
mod twins;
mod world;

pub use hosts::Hosts;
pub use lab::Lab;
pub use objects::nodes;
pub use story::Story;
pub use traffic::Traffic;
pub use twins::{Request, Twins};
