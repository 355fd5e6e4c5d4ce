//! Stories of pods, Services and policies, played in memory and in the lab. `README.md` has their format.

mod check;
mod lab;
pub mod memory;
mod objects;
mod probe;
mod story;
mod world;

pub use lab::Lab;
pub use story::Story;
