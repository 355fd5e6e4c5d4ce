//! Exponential backoff.

use std::time::Duration;

/// The delay before each retry: it doubles, up to a limit.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    /// The delay that [`Self::advance`] will return.
    pub fn delay(&self) -> Duration {
        self.next
    }

    /// Returns this retry's delay, and doubles the next.
    pub fn advance(&mut self) -> Duration {
        let delay = self.next;
        self.next = self.longest.min(delay.saturating_mul(2));
        delay
    }

    /// Makes the next delay at most `longest`. Later ones double from there.
    pub fn shorten(&mut self, longest: Duration) {
        self.next = self.next.min(longest);
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_its_limit_until_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        assert_eq!([(); 5].map(|()| backoff.advance().as_secs()), [1, 2, 4, 5, 5]);
        backoff.shorten(Duration::from_secs(2));
        assert_eq!([(); 2].map(|()| backoff.advance().as_secs()), [2, 4]);
        backoff.reset();
        assert_eq!(backoff.delay().as_secs(), 1);
    }
}
