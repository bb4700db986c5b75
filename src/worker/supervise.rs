//! One run of one handler, and the settle that follows from it.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::task::Poll;

use futures::FutureExt;
use tracing::{Instrument, Span};

use super::{Failure, Handling, Pace};
use crate::consume::{Claim, Task};
use crate::message::transition::Verdict;

pub(super) enum Ended {
    Settled,
    Failed,
    Cancelled,
    /// The message was made dead or handed back before its handler began.
    Skipped,
}

/// However this ends, the handler is dropped before the claim, so it has stopped before its message is released.
pub(super) async fn supervise(claim: Claim, handler: Handling, span: Span, pace: Pace) -> Ended {
    // Other handlers may have kept this task from its thread for a while.
    let Some(claim) = claim.unless_expired() else { return Ended::Skipped };
    let task = &*claim.task;
    let handler = if span.is_disabled() { handler } else { handler.instrument(span).boxed() };
    let handler = match pace.timeout {
        Some(limit) => Box::pin(tokio::time::timeout(limit, handler).map(move |returned| {
            returned.unwrap_or_else(|_| Err(format!("timed out after {}", humantime::format_duration(limit)).into()))
        })),
        None => handler,
    };
    let returned = while_it_holds(task, AssertUnwindSafe(handler).catch_unwind()).await;

    let (queue, message) = (&claim.task.queue, &claim.task.message);
    let Some(returned) = returned else {
        let why = if task.is_cancelled() { "message is cancelled" } else { "claim is in doubt" };
        tracing::warn!(?queue, id = %message.id(), "stopped a handler whose {why}");
        return Ended::Cancelled;
    };
    let returned = returned.unwrap_or_else(|panic| Err(Failure::from_panic(panic)));
    let Some(verdict) = returned.map_or_else(|failure| failure.verdict(pace.backoff), Some) else {
        return Ended::Cancelled;
    };
    let mut ended = Ended::Settled;
    if let Verdict::Fail { error, .. } | Verdict::Reject { error } = &verdict {
        let attempt = message.record.attempts.saturating_add(1);
        tracing::warn!(?queue, id = %message.id(), attempt, ?error, "a handler failed");
        ended = Ended::Failed;
    }
    claim.settle_unawaited(verdict);
    ended
}

/// `None` if the claim comes into doubt, or the message is cancelled, first.
async fn while_it_holds<T>(task: &Task, mut work: impl Future<Output = T> + Unpin) -> Option<T> {
    // Boxed and made on demand, because most handlers never wait.
    let mut ended = None;
    poll_fn(move |cx| {
        // Before every poll, so that a handler does not run on for a moment after its process was frozen.
        if !task.tenure.holds() {
            return Poll::Ready(None);
        }
        match work.poll_unpin(cx) {
            Poll::Pending => ended.get_or_insert_with(|| Box::pin(task.halted())).poll_unpin(cx).map(|()| None),
            returned => returned.map(Some),
        }
    })
    .await
}
