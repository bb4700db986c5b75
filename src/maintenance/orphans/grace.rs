//! The orphan-grace timer.

use std::time::Duration;

use tokio::time::Instant;

use crate::base::BoundedCache;

/// The time at which the wait ends for each owner that has lost its ephemeral node, as one orphan monitor sees it. The
/// timer reads no clock and does no I/O.
pub(crate) struct GraceTimer<K> {
    deadlines: BoundedCache<K, Instant>,
}

impl<K: Ord + Clone> GraceTimer<K> {
    /// Past this many owners all waits start over, which delays recovery and never hastens it.
    pub(crate) const CAPACITY: usize = 10_000;

    pub(crate) fn new() -> Self {
        Self { deadlines: BoundedCache::new(Self::CAPACITY) }
    }

    /// Starts the wait for `owner` at `now`, unless it has started already. Returns whether the wait is still running.
    pub(crate) fn keep_waiting(&mut self, owner: K, grace: Duration, now: Instant) -> bool {
        let deadline = self.deadlines.get(&owner).copied().unwrap_or(now + grace);
        self.deadlines.insert(owner, deadline);
        now < deadline
    }

    pub(crate) fn forget(&mut self, owner: &K) {
        self.deadlines.remove(owner);
    }

    /// Removes and returns the owners whose wait is over.
    pub(crate) fn take_expired(&mut self, now: Instant) -> Vec<K> {
        let expired: Vec<K> =
            self.deadlines.iter().filter(|&(_, &deadline)| deadline <= now).map(|(owner, _)| owner.clone()).collect();
        expired.iter().for_each(|owner| self.forget(owner));
        expired
    }

    /// How long until the next wait is over.
    pub(crate) fn time_to_next(&self, now: Instant) -> Option<Duration> {
        self.deadlines.values().min().map(|deadline| deadline.saturating_duration_since(now))
    }

    #[cfg(test)]
    fn len(&self) -> usize {
        self.deadlines.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_wait_runs_from_the_first_sighting() {
        let (mut timer, start) = (GraceTimer::new(), Instant::now());
        assert!(timer.keep_waiting("a", 6 * SECOND, start));
        assert!(timer.keep_waiting("a", 6 * SECOND, start + 5 * SECOND));
        assert!(!timer.keep_waiting("a", 6 * SECOND, start + 6 * SECOND));
    }

    #[test]
    fn no_grace_means_no_wait() {
        let (mut timer, start) = (GraceTimer::new(), Instant::now());
        assert!(!timer.keep_waiting("a", Duration::ZERO, start));
        assert_eq!(timer.take_expired(start), ["a"]);
    }

    #[test]
    fn a_forgotten_owner_waits_afresh() {
        let (mut timer, start) = (GraceTimer::new(), Instant::now());
        timer.keep_waiting("a", SECOND, start);
        timer.forget(&"a");
        assert_eq!((timer.len(), timer.time_to_next(start)), (0, None));
        assert!(timer.keep_waiting("a", SECOND, start + 9 * SECOND));
    }

    #[test]
    fn each_owner_is_taken_once_when_its_own_wait_ends() {
        let (mut timer, start) = (GraceTimer::new(), Instant::now());
        timer.keep_waiting("slow", 9 * SECOND, start);
        timer.keep_waiting("quick", 2 * SECOND, start + SECOND);
        assert_eq!(timer.time_to_next(start + SECOND), Some(2 * SECOND));
        assert!(timer.take_expired(start + 2 * SECOND).is_empty());
        assert_eq!(timer.time_to_next(start + 4 * SECOND), Some(Duration::ZERO));
        assert_eq!(timer.take_expired(start + 4 * SECOND), ["quick"]);
        assert!(timer.take_expired(start + 4 * SECOND).is_empty());
        assert_eq!((timer.len(), timer.time_to_next(start + 4 * SECOND)), (1, Some(5 * SECOND)));
    }

    #[test]
    fn overflowing_only_delays() {
        let (mut timer, start) = (GraceTimer::new(), Instant::now());
        let capacity = GraceTimer::<usize>::CAPACITY;
        (0..capacity).for_each(|owner| assert!(timer.keep_waiting(owner, SECOND, start)));
        assert!(!timer.keep_waiting(0, SECOND, start + SECOND));
        timer.keep_waiting(capacity, SECOND, start + SECOND);
        assert_eq!(timer.len(), 1);
        assert!(timer.keep_waiting(0, SECOND, start + SECOND));
    }
}
