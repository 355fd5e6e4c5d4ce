//! Backoff with jitter. Thousands of agents fail at the same moment, and must not retry together.

use std::time::Duration;

use tidegate_core::Backoff;

const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(30);
/// A longer `Retry-After` would keep the node out of date, and is cut to this.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(120);
/// A list costs the server more the longer it is, and a cluster with more objects has more nodes that ask.
const SPREAD_PER_OBJECT: Duration = Duration::from_millis(2);

/// The backoff gives the window, and the delay is a random point in it.
pub(super) struct JitteredBackoff(Backoff);

impl Default for JitteredBackoff {
    fn default() -> Self {
        Self(Backoff::new(SHORTEST, LONGEST))
    }
}

impl JitteredBackoff {
    pub(super) fn shorten(&mut self, longest: Duration) {
        self.0.shorten(longest);
    }

    /// `to_relist` is the number of objects that the next request will fetch again.
    pub(super) fn next(&mut self, retry_after: Option<Duration>, to_relist: usize) -> Duration {
        let spread = SPREAD_PER_OBJECT.saturating_mul(to_relist.try_into().unwrap_or(u32::MAX));
        let asked = retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER);
        let window = self.0.advance().max(spread.min(LONGEST)).max(asked);
        asked + window.mul_f64(0.1 + 0.9 * fastrand::f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 5,000 agents that fail together come back in each second.
    fn arrivals(wait: impl Fn(&mut JitteredBackoff) -> Duration) -> Vec<usize> {
        fastrand::seed(1);
        let mut seconds = Vec::new();
        for _ in 0..5000 {
            let second = wait(&mut JitteredBackoff::default()).as_secs() as usize;
            seconds.resize(seconds.len().max(second + 1), 0);
            seconds[second] += 1;
        }
        seconds
    }

    #[test]
    fn nobody_comes_back_before_retry_after_and_not_all_at_once() {
        let seconds = arrivals(|backoff| backoff.next(Some(Duration::from_secs(8)), 0));
        assert_eq!((&seconds[..8], seconds.len()), (&[0; 8][..], 16));
        assert!(seconds.iter().all(|&count| count < 800), "{seconds:?}");
        assert!(JitteredBackoff::default().next(Some(Duration::MAX), usize::MAX) <= 2 * LONGEST_RETRY_AFTER);
    }

    #[test]
    fn long_lists_and_long_outages_spread_over_half_a_minute() {
        let relist = arrivals(|backoff| backoff.next(None, 150_000));
        let outage =
            arrivals(|backoff| (0..20).map(|_| backoff.next(None, 0)).fold(Duration::ZERO, |_, last| last));
        for seconds in [relist, outage] {
            assert!(seconds.len() == 30 && seconds.iter().all(|&count| count < 250), "{seconds:?}");
        }
        assert_eq!(arrivals(|backoff| backoff.next(None, 10)), [5000]);
    }
}
