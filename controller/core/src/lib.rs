//! Turns Kubernetes objects into the fewest safe map writes. No I/O, no clock.

pub mod model;
