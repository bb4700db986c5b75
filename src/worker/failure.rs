//! What a handler returns when it fails.

use std::any::Any;
use std::fmt;
use std::time::Duration;

use crate::base::panic_text;
use crate::message::transition::Verdict;

/// A bound on the chain of sources, because an error can name itself as its source.
const MAX_SOURCES: usize = 64;

type FailureCause = Box<dyn std::error::Error + Send + Sync>;

/// The reason that a handler did not complete its message. Any error converts into a `Failure` with `?`, and any text with
/// `.into()`. Such a failure spends an attempt, and the message is retried after a back-off, or is dead if no attempt is
/// left.
#[derive(Debug)]
pub struct Failure(FailureKind);

#[derive(Debug)]
enum FailureKind {
    Retryable(FailureCause),
    Permanent(FailureCause),
    Snooze(Duration),
    Release,
}

impl Failure {
    /// A failure that trying again would not fix. The message is dead at once.
    pub fn permanent(cause: impl Into<FailureCause>) -> Self {
        Self(FailureKind::Permanent(cause.into()))
    }

    /// Schedules the message to run again after `delay`, with no attempt spent.
    pub fn snooze(delay: Duration) -> Self {
        Self(FailureKind::Snooze(delay))
    }

    /// Makes the message ready again at once, at its old position in the queue, with no attempt spent. Unless the worker
    /// then stops, it will most likely get the message again.
    pub fn release() -> Self {
        Self(FailureKind::Release)
    }

    /// Whether this failure was made by [`permanent`](Self::permanent).
    pub fn is_permanent(&self) -> bool {
        matches!(self.0, FailureKind::Permanent(_))
    }

    /// The delay, if this failure was made by [`snooze`](Self::snooze).
    pub fn snoozed_for(&self) -> Option<Duration> {
        match self.0 {
            FailureKind::Snooze(delay) => Some(delay),
            _ => None,
        }
    }

    pub(super) fn from_panic(panic: Box<dyn Any + Send>) -> Self {
        format!("the handler panicked: {}", panic_text(&*panic)).into()
    }

    pub(super) fn verdict(&self, backoff: Option<Duration>) -> Verdict {
        match self.0 {
            FailureKind::Release => Verdict::Release,
            FailureKind::Retryable(_) => Verdict::Fail { error: self.to_string(), backoff },
            FailureKind::Permanent(_) => Verdict::Reject { error: self.to_string() },
            FailureKind::Snooze(delay) => Verdict::Snooze { delay },
        }
    }
}

impl<E: Into<FailureCause>> From<E> for Failure {
    fn from(cause: E) -> Self {
        Self(FailureKind::Retryable(cause.into()))
    }
}

/// Shows the error, followed by each of its sources whose text is not shown already.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match &self.0 {
            FailureKind::Retryable(cause) | FailureKind::Permanent(cause) => cause,
            FailureKind::Release => return f.write_str("released"),
            FailureKind::Snooze(delay) => return write!(f, "snoozed for {}", humantime::format_duration(*delay)),
        };
        let mut text = cause.to_string();
        for source in std::iter::successors(cause.source(), |cause| cause.source()).take(MAX_SOURCES) {
            let source = source.to_string();
            if !text.contains(&source) {
                text = format!("{text}: {source}");
            }
        }
        f.write_str(&text)
    }
}
