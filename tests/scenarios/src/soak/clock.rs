//! Time in which a busy machine does not look like a lost packet.

use std::time::{Duration, Instant};

const LONGEST_TURN: Duration = Duration::from_millis(10);

/// Both count from the start of the run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    pub real: Duration,
    /// A turn of the generator's loop adds at most [`LONGEST_TURN`]. So when much of this has passed, the
    /// generator has looked for packets many times.
    pub running: Duration,
}

impl Moment {
    pub fn tick(&mut self, start: Instant) {
        let real = start.elapsed();
        self.running += (real - self.real).min(LONGEST_TURN);
        self.real = real;
    }
}
