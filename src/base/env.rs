//! The wall clock and randomness. Queue logic reads neither directly, so a test can supply its own and replay a run.

use std::time::{Duration, SystemTime};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// A source of wall-clock time and random numbers.
pub(crate) trait Env: Send + Sync {
    fn now(&self) -> SystemTime;
    fn random(&self) -> u64;

    fn now_ms(&self) -> u64 {
        self.now().duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
    }

    /// Returns a new sequence of pauses, for retrying a request that failed.
    fn backoff(&self) -> Backoff {
        let delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(5))
            .with_max_delay(Backoff::LONGEST)
            .without_max_times()
            .with_jitter()
            .with_jitter_seed(self.random());
        Backoff(delays.build())
    }
}

/// The operating system's clock and randomness.
pub(crate) struct System;

impl Env for System {
    fn now(&self) -> SystemTime {
        SystemTime::now()
    }

    fn random(&self) -> u64 {
        getrandom::u64().expect("the operating system gives random numbers")
    }
}

pub(crate) struct Backoff(ExponentialBackoff);

impl Backoff {
    /// Short, because an owner that waits here is using up its orphan grace.
    const LONGEST: Duration = Duration::from_millis(250);

    pub(crate) async fn wait(&mut self) {
        tokio::time::sleep(self.0.next().unwrap_or(Self::LONGEST)).await;
    }
}

/// The clock for the memory store. Wall-clock time follows Tokio's clock, so a test that pauses Tokio's clock controls
/// message delays too.
pub(crate) struct TokioClock {
    pub started: (SystemTime, tokio::time::Instant),
}

impl Env for TokioClock {
    fn now(&self) -> SystemTime {
        self.started.0 + self.started.1.elapsed()
    }

    fn random(&self) -> u64 {
        System.random()
    }
}

/// The end of the year 9999. Later times cannot be printed.
const LATEST_MS: u64 = 253_402_300_799_999;

pub(crate) fn time_from_ms(ms: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(ms.min(LATEST_MS))
}

/// Converts a time to Unix milliseconds, rounded up so that nothing is due early.
pub(crate) fn ms_of(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since.as_nanos().div_ceil(1_000_000).min(LATEST_MS.into()) as u64
}

/// The time `delay` after `now_ms`. Since `now_ms` was rounded down, a delay counts from the next millisecond.
pub(crate) fn ms_after(now_ms: u64, delay: Duration) -> u64 {
    let delay_ms = delay.as_nanos().div_ceil(1_000_000) + u128::from(!delay.is_zero());
    (u128::from(now_ms) + delay_ms).min(LATEST_MS.into()) as u64
}
