//! Retrying a background duty, and telling the operator when it keeps failing.

use std::time::Duration;

use tokio::time::Instant;

use crate::base::Result;
use crate::base::env::Backoff;
use crate::context::Context;
use crate::schema::Name;

const WARN_AFTER: Duration = Duration::from_secs(1);
/// The longer limit for requests that go unanswered, which also happens during a leader election.
const WARN_AFTER_IF_TRANSIENT: Duration = Duration::from_secs(10);

/// The backoff and the warning state of one background duty.
pub(crate) struct Retrier<'a> {
    ctx: &'a Context,
    /// What the duty does, worded to follow "cannot".
    duty: &'static str,
    queue: Option<&'a Name>,
    /// While the duty is failing: since when, and the backoff between tries.
    failing: Option<(Instant, Backoff)>,
    has_warned: bool,
}

impl<'a> Retrier<'a> {
    pub(crate) fn new(ctx: &'a Context, duty: &'static str, queue: Option<&'a Name>) -> Self {
        Self { ctx, duty, queue, failing: None, has_warned: false }
    }

    /// Records the outcome of one try at the duty. After an error, waits out the backoff and returns `None`.
    pub(crate) async fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let (duty, queue) = (self.duty, self.queue.map(tracing::field::debug));
        let error = match outcome {
            Ok(value) => {
                self.failing = None;
                if std::mem::take(&mut self.has_warned) {
                    tracing::info!(queue, "able to {duty} again");
                }
                return Some(value);
            }
            Err(error) => error,
        };
        let (since, backoff) = self.failing.get_or_insert_with(|| (Instant::now(), self.ctx.env.backoff()));
        // An outage has a warning of its own.
        if self.ctx.store.session().borrow().trouble.is_some() {
            *since = Instant::now();
        }
        let is_lasting = since.elapsed() >= if error.is_transient() { WARN_AFTER_IF_TRANSIENT } else { WARN_AFTER };
        if is_lasting && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(queue, %error, "cannot {duty}; trying again");
        } else {
            tracing::debug!(queue, %error, "could not {duty}");
        }
        backoff.wait().await;
        None
    }
}
