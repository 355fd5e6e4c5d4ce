//! The clock that the programs read.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// The clock of the programs' deadlines.
pub fn uptime() -> nix::Result<Duration> {
    clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map(Duration::from)
}

/// In the whole seconds that flows and deadlines hold.
pub(super) fn now() -> nix::Result<u32> {
    Ok(uptime()?.as_secs() as u32)
}
