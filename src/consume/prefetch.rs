//! Decides how many messages a consumer claims before it needs them. It reads no clock and touches no store.

use std::time::Duration;

use tokio::time::Instant;

const MAX_MESSAGES: usize = 2048;
const GROWTH: usize = 4;
/// A consumer that settles this many messages quickly within one window is *fast*.
const FAST: usize = 16;
/// A consumer is also fast if this many messages in a row each take no longer than this, however slowly the store
/// supplies them.
const INSTANT: (usize, Duration) = (4, Duration::from_millis(2));
const SHORTEST_WINDOW: Duration = Duration::from_millis(40);
const LONGEST_WINDOW: Duration = Duration::from_millis(400);

/// A consumer's prefetch allowance, which follows how many messages it has settled quickly in the last few round trips.
/// The allowance is zero for long jobs, which must not wait behind a busy consumer. For short jobs it multiplies with each
/// round trip.
pub(super) struct Prefetch {
    round_trip: Duration,
    /// A moving average of how long a message takes from being handed out to being settled.
    handling: Duration,
    window_start: Instant,
    this_window: usize,
    last_window: usize,
    instants_in_a_row: usize,
    is_fast: bool,
}

impl Prefetch {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            round_trip: Duration::ZERO,
            handling: Duration::ZERO,
            window_start: now,
            this_window: 0,
            last_window: 0,
            instants_in_a_row: 0,
            is_fast: false,
        }
    }

    pub(super) fn claimed_in(&mut self, round_trip: Duration) {
        self.round_trip = (self.round_trip * 3 + round_trip.min(LONGEST_WINDOW)) / 4;
    }

    pub(super) fn round_trip(&self) -> Duration {
        self.round_trip
    }

    fn window(&self) -> Duration {
        (self.round_trip * 4).clamp(SHORTEST_WINDOW, LONGEST_WINDOW)
    }

    /// How long a prefetched message may wait before it is released.
    pub(super) fn shelf_life(&self) -> Duration {
        self.window() * (GROWTH as u32 + 1)
    }

    pub(super) fn settled(&mut self, took: Duration, now: Instant) {
        self.advance(now);
        self.handling = (self.handling * 3 + took.min(LONGEST_WINDOW)) / 4;
        let is_quick = took < self.window() / 2;
        self.this_window += usize::from(is_quick);
        self.instants_in_a_row = if took <= INSTANT.1 { self.instants_in_a_row + 1 } else { 0 };
        self.is_fast = self.this_window >= FAST || self.instants_in_a_row >= INSTANT.0 || self.is_fast && is_quick;
    }

    pub(super) fn allowance(&mut self, now: Instant) -> usize {
        self.advance(now);
        let settled = self.this_window.max(self.last_window);
        // If the handlers are so quick that claiming holds them back, they could have settled far more than they did.
        let possible = (self.window().as_nanos() / self.handling.as_nanos().max(1)) as usize;
        (settled * GROWTH).min(possible).max(settled).min(MAX_MESSAGES)
    }

    /// Whether the consumer is fast enough to get through a whole bucket soon. Unlike the allowance, this outlasts a stall
    /// of the store.
    pub(super) fn is_fast(&self) -> bool {
        self.is_fast
    }

    pub(super) fn reset(&mut self) {
        (self.this_window, self.last_window, self.instants_in_a_row, self.is_fast) = (0, 0, 0, false);
    }

    fn advance(&mut self, now: Instant) {
        let age = now.saturating_duration_since(self.window_start);
        if age >= self.window() {
            self.last_window = if age < self.window() * 2 { self.this_window } else { 0 };
            (self.window_start, self.this_window) = (now, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn slow_jobs_earn_nothing() {
        let start = Instant::now();
        let mut prefetch = Prefetch::new(start);
        (0..100).for_each(|_| prefetch.settled(500 * MS, start));
        assert_eq!(prefetch.allowance(start), 0);
    }

    #[test]
    fn quick_jobs_earn_a_capped_allowance_that_lapses() {
        let start = Instant::now();
        let mut prefetch = Prefetch::new(start);
        (0..7).for_each(|_| prefetch.settled(10 * MS, start));
        assert_eq!(prefetch.allowance(start + 50 * MS), 7);
        (0..10_000).for_each(|_| prefetch.settled(MS, start + 50 * MS));
        assert_eq!(prefetch.allowance(start + 50 * MS), MAX_MESSAGES);
        assert_eq!(prefetch.allowance(start + 200 * MS), 0);
    }
}
