//! Counts of flows, and the rule that compares two sides.

use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    Lost,
    Delayed,
}

/// The flows of one load on one side.
#[derive(Debug, Default)]
pub struct Tally {
    pub tried: usize,
    pub causes: BTreeMap<(Harm, String), Cause>,
}

#[derive(Debug)]
pub struct Cause {
    pub flows: usize,
    /// The addresses of the first.
    pub example: String,
    /// When the first and the last ended.
    pub times: [Duration; 2],
}

impl Tally {
    pub fn note(&mut self, harm: Harm, cause: String, example: String, time: Duration) {
        let cause = self.causes.entry((harm, cause)).or_insert(Cause { flows: 0, example, times: [time; 2] });
        cause.flows += 1;
        cause.times[1] = time;
    }

    pub fn count(&self, harms: &[Harm]) -> usize {
        self.causes.iter().filter(|((harm, _), _)| harms.contains(harm)).map(|(_, cause)| cause.flows).sum()
    }
}

pub const RULE: &str = "Tidegate fails if its count T and kube-proxy's K have T - K > 3 sqrt(T + K)";

/// Both sides try as many flows. If they were equally good, each harmed flow would be on either side by the
/// toss of a coin, and the difference would have a standard deviation of the root of the sum.
pub fn is_beyond_chance(tidegate: usize, kube_proxy: usize) -> bool {
    tidegate.saturating_sub(kube_proxy).pow(2) > 9 * (tidegate + kube_proxy)
}

#[test]
fn chance_explains_three_standard_deviations() {
    for (tidegate, kube_proxy) in [(0, 0), (9, 0), (0, 500), (147, 100)] {
        assert!(!is_beyond_chance(tidegate, kube_proxy), "{tidegate} and {kube_proxy}");
    }
    for (tidegate, kube_proxy) in [(10, 0), (148, 100)] {
        assert!(is_beyond_chance(tidegate, kube_proxy), "{tidegate} and {kube_proxy}");
    }
}
