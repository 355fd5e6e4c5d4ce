//! The agent on real network drivers, and beside other owners' qdiscs. `cargo xtask nics` runs these in a guest.

mod bandwidth;
mod card;
mod conntrack;
mod leftovers;
mod life;
mod meter;
mod node;
mod paths;
mod qdiscs;
mod reach;
