//! What a handler returns when it fails.

use std::any::Any;
use std::fmt;
use std::time::Duration;

use crate::error::panic_text;
use crate::message::transition::Verdict;

/// An error can name itself as its source.
const MAX_SOURCES: usize = 64;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a handler did not complete its message. Any error converts into it with `?`, and any text with `.into()`:
/// that spends an attempt, and the message is retried after a back-off, or dead if no attempt is left.
#[derive(Debug)]
pub struct Failure(Kind);

#[derive(Debug)]
enum Kind {
    Passing(Cause),
    Permanent(Cause),
    Snooze(Duration),
    Release,
}

impl Failure {
    /// Trying again would not help: the message is dead at once.
    pub fn permanent(cause: impl Into<Cause>) -> Self {
        Self(Kind::Permanent(cause.into()))
    }

    /// Not now: the message is scheduled for later, with no attempt spent.
    pub fn snooze(delay: Duration) -> Self {
        Self(Kind::Snooze(delay))
    }

    /// Not here: the message is ready again at once, in its old place, with no attempt spent. Unless the worker then
    /// stops, it will most likely get the message again.
    pub fn release() -> Self {
        Self(Kind::Release)
    }

    /// Whether it was made by [`permanent`](Self::permanent).
    pub fn is_permanent(&self) -> bool {
        matches!(self.0, Kind::Permanent(_))
    }

    /// The delay, if it was made by [`snooze`](Self::snooze).
    pub fn snoozed_for(&self) -> Option<Duration> {
        match self.0 {
            Kind::Snooze(delay) => Some(delay),
            _ => None,
        }
    }

    pub(super) fn from_panic(panic: Box<dyn Any + Send>) -> Self {
        format!("the handler panicked: {}", panic_text(&*panic)).into()
    }

    /// `None` is a release.
    pub(super) fn verdict(&self, backoff: Option<Duration>) -> Option<Verdict> {
        Some(match self.0 {
            Kind::Release => return None,
            Kind::Passing(_) => Verdict::Fail { error: self.to_string(), backoff },
            Kind::Permanent(_) => Verdict::Reject { error: self.to_string() },
            Kind::Snooze(delay) => Verdict::Snooze { delay },
        })
    }
}

impl<E: Into<Cause>> From<E> for Failure {
    fn from(cause: E) -> Self {
        Self(Kind::Passing(cause.into()))
    }
}

/// The error, followed by those of its sources that it does not quote.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match &self.0 {
            Kind::Passing(cause) | Kind::Permanent(cause) => cause,
            Kind::Release => return f.write_str("released"),
            Kind::Snooze(delay) => return write!(f, "snoozed for {}", humantime::format_duration(*delay)),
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
