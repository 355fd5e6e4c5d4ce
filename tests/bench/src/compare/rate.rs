//! Packets a second through a NodePort.

use anyhow::Result;

use super::{Figures, Lab};

/// Every dataplane is on node A, and paused.
pub fn measure(_lab: &mut Lab, _figures: &mut Figures) -> Result<()> {
    Ok(())
}
