//! How long an owner can be sure of its claims.

use std::sync::Mutex;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::base::MutexExt;

/// A stretch of time in which nobody can have taken the owner's claims. It is extended with each proof that the session is
/// alive. Once a safe period has ended it stays ended, and an owner that reconnects starts a new one.
#[derive(Debug)]
pub(crate) struct SafePeriod {
    until: Mutex<Instant>,
    ended: CancellationToken,
}

impl SafePeriod {
    pub(crate) fn new(until: Instant) -> Self {
        Self { until: Mutex::new(until), ended: CancellationToken::new() }
    }

    /// Whether the period still lasts. This reads the clock too, because a process that was frozen may get here before its
    /// timers fire.
    pub(crate) fn holds(&self) -> bool {
        !self.ended.is_cancelled() && Instant::now() < self.until()
    }

    pub(crate) async fn ended(&self) {
        self.ended.cancelled().await;
    }

    pub(super) fn until(&self) -> Instant {
        *self.until.locked()
    }

    pub(super) fn set_until(&self, until: Instant) {
        *self.until.locked() = until;
    }

    pub(super) fn end(&self) {
        self.ended.cancel();
    }
}
