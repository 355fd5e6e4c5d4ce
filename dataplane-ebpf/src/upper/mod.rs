//! XDP runs below a node's bonds, VLANs and tunnels, so it does their work itself.

pub mod arrive;
mod encapsulate;
pub mod leave;
