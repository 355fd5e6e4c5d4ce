//! Work that runs beside the sync loop.

pub mod balancing;
pub mod flow_sweep;
pub mod next_hops;
pub mod taint;
