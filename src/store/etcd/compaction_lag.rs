//! Slows publishing down while a member's compactions fall behind.
//!
//! A member keeps every deleted key in memory until a compaction reaches it. Compactions run one after another at a fixed
//! pace, which a busy queue of small messages can exceed, and the member's memory would then grow without a limit.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::member::Member;
use super::metrics::{Compactions, Metrics};
use crate::base::MutexExt;

/// A member with a smaller heap has memory to spare for a burst.
const LEAST_HEAP: u64 = 448 << 20;
const LONGEST_DELAY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(250);
const READING_LASTS: Duration = Duration::from_millis(500);
/// A compaction is counted as started only after its first phase, so a shorter gap may hide a running compaction.
const IDLE_AFTER: Duration = Duration::from_millis(1500);
/// Keeps a member whose counters are out of step from slowing this client down for good.
const LONGEST_LAG: Duration = Duration::from_secs(60);

pub(super) struct CompactionLag {
    longest_delay: Duration,
    progress: Mutex<CompactionProgress>,
}

#[derive(Default)]
struct CompactionProgress {
    /// The previous reading, if a compaction was running then.
    running: Option<Compactions>,
    lag: Option<Lag>,
}

#[derive(Clone, Copy)]
struct Lag {
    since: Instant,
    last_seen_running: Instant,
}

impl CompactionLag {
    pub(super) fn new(request_timeout: Duration) -> Self {
        Self { longest_delay: LONGEST_DELAY.min(request_timeout / 4), progress: Mutex::default() }
    }

    /// Returns at once unless the member is behind.
    pub(super) async fn wait(&self, member: &Member) {
        let catch_up = async {
            loop {
                let metrics = member.metrics.read(READING_LASTS).await;
                if !self.progress.locked().is_behind(metrics, Instant::now()) {
                    return;
                }
                sleep(LOOK_EVERY).await;
            }
        };
        let _ = timeout(self.longest_delay, catch_up).await;
    }
}

impl CompactionProgress {
    /// A member falls behind when a compaction is asked for while an earlier compaction still runs. It has caught up once
    /// none runs.
    fn is_behind(&mut self, metrics: Metrics, now: Instant) -> bool {
        if let Metrics { compactions: Some(seen), heap_goal: Some(heap), .. } = metrics {
            let is_queued = self.running.is_some_and(|before| {
                before.finished == seen.finished && before.requested_revision < seen.requested_revision
            });
            self.running = (seen.started > seen.finished).then_some(seen);
            match &mut self.lag {
                Some(lag) if self.running.is_some() => lag.last_seen_running = now,
                None if is_queued && heap > LEAST_HEAP => {
                    tracing::debug!("etcd's compactions have fallen behind; publishing more slowly");
                    self.lag = Some(Lag { since: now, last_seen_running: now });
                }
                _ => {}
            }
        }
        self.lag.take_if(|lag| now - lag.last_seen_running > IDLE_AFTER || now - lag.since > LONGEST_LAG);
        self.lag.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each reading is its time in seconds, the revision that was asked for, and the counts of started and finished compactions.
    fn verdicts<const N: usize>(heap_mib: u64, readings: [(u64, u64, u64, u64); N]) -> [bool; N] {
        let (mut progress, start) = (CompactionProgress::default(), Instant::now());
        readings.map(|(seconds, requested_revision, started, finished)| {
            let compactions = Some(Compactions { requested_revision, started, finished });
            let metrics = Metrics { compactions, heap_goal: Some(heap_mib << 20), ..Metrics::default() };
            progress.is_behind(metrics, start + Duration::from_secs(seconds))
        })
    }

    #[test]
    fn a_member_is_behind_from_a_queued_compaction_until_it_is_idle() {
        let readings = [(0, 10, 1, 0), (10, 20, 1, 0), (11, 20, 1, 1), (12, 20, 2, 1), (14, 20, 2, 2)];
        assert_eq!(verdicts(900, readings), [false, true, true, true, false]);
        assert_eq!(verdicts(100, readings), [false; 5]);
    }

    #[test]
    fn a_member_that_keeps_up_or_miscounts_slows_nobody_for_long() {
        assert_eq!(verdicts(900, [(0, 10, 1, 0), (10, 20, 2, 1), (20, 30, 3, 2)]), [false; 3]);
        assert_eq!(verdicts(900, [(0, 10, 1, 0), (10, 20, 1, 0), (71, 20, 2, 1)]), [false, true, false]);
    }
}
