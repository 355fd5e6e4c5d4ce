//! What one step costs, over many connections.

use std::ops::Add;

#[derive(Clone, Copy, Default)]
pub struct Count {
    pub median: u64,
    /// Of the middle half. Where a packet has two costs that are equally likely, as in a bucket of two, the
    /// median jumps between them from run to run, and this does not.
    pub mean: u64,
}

impl Count {
    pub fn of(mut runs: Vec<u64>) -> Self {
        runs.sort_unstable();
        let middle = &runs[runs.len() / 4..runs.len() - runs.len() / 4];
        let mean = (middle.iter().sum::<u64>() as f64 / middle.len() as f64).round() as u64;
        Self { median: runs[runs.len() / 2], mean }
    }

    pub fn max(self, other: Self) -> Self {
        Self { median: self.median.max(other.median), mean: self.mean.max(other.mean) }
    }
}

impl Add for Count {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { median: self.median + other.median, mean: self.mean + other.mean }
    }
}
