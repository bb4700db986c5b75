//! One run of a worker: filling its slots, and winding down.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use futures::future::OptionFuture;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use super::failure::Failure;
use super::plan::{Handling, Pace, Route, StopRule, WorkLog};
use crate::base::{Error, ErrorKind, Result, panic_text};
use crate::consume::{Claim, ClaimGuard, Consumer, Start};
use crate::engine::Engine;
use crate::message::transition::Verdict;

/// The extra time, after the shutdown timeout, in which the cancelled handlers' messages can be released.
const LAST_WRITES: Duration = Duration::from_secs(2);
/// Longer than any process lives, and short enough to add to an `Instant`.
const LONGEST_PAUSE: Duration = Duration::from_secs(1 << 30);

/// The state of a running worker.
pub(super) struct WorkerRun {
    engine: Arc<Engine>,
    routes: Vec<Route>,
    pace: Pace,
    rule: Option<StopRule>,
    handlers: JoinSet<Ended>,
    /// When each slot that is resting is free again.
    resting: VecDeque<Instant>,
    log: WorkLog,
}

impl WorkerRun {
    pub(super) fn new(engine: Arc<Engine>, mut routes: Vec<Route>, pace: Pace, rule: Option<StopRule>) -> Self {
        // A handler for certain kinds comes before one for all.
        routes.sort_by_key(|route| route.queue.kinds.are_all());
        Self { engine, routes, pace, rule, handlers: JoinSet::new(), resting: VecDeque::new(), log: WorkLog::default() }
    }

    pub(super) async fn work(mut self, consumer: Consumer, stop: CancellationToken) -> Result<WorkLog> {
        let outcome = self.fill_slots(&consumer, &stop).await;
        let consumer = consumer.stop();
        if outcome.is_err() {
            stop.cancel();
        }
        let (engine, shutdown_timeout) = (self.engine.clone(), self.pace.shutdown_timeout);
        let flushed = tokio::select! {
            biased;
            flushed = async { self.finish().await; engine.ctx.in_time(consumer.flushed()).await } => flushed,
            () = stop.cancelled().then(|()| sleep(shutdown_timeout)) => {
                if !self.handlers.is_empty() {
                    tracing::warn!(handlers = self.handlers.len(), "the shutdown timeout has passed; cancelling");
                }
                self.handlers.abort_all();
                let last_writes = self.finish().then(|()| consumer.flushed());
                timeout(LAST_WRITES, last_writes).await.map_err(|_| Error::unavailable("the shutdown timeout has passed"))
            }
        };
        outcome?;
        flushed.map_err(|cause| {
            let consequence = "the last messages may not be settled, and may run again";
            Error::new(ErrorKind::OutcomeUnknown, format_args!("{consequence}: {cause}"))
        })?;
        let races = consumer.races();
        Ok(WorkLog { claims: races.claims, lost_races: races.lost, ..self.log })
    }

    /// Returns when no more messages are to be started.
    async fn fill_slots(&mut self, consumer: &Consumer, stop: &CancellationToken) -> Result<()> {
        let (mut goes_on, mut stopping) = (self.goes_on(), std::pin::pin!(stop.cancelled()));
        while goes_on {
            let free = self.pace.slots - self.handlers.len() - self.resting.len();
            let rested = self.resting.front().copied();
            tokio::select! {
                biased;
                () = &mut stopping => break,
                Some(ended) = self.handlers.join_next() => {
                    self.count_ended(ended);
                    goes_on = self.goes_on() && !consumer.is_spent();
                    self.resting.extend((!self.pace.pause.is_zero()).then(|| Instant::now() + self.pace.pause.min(LONGEST_PAUSE)));
                }
                Some(()) = OptionFuture::from(rested.map(sleep_until)) => drop(self.resting.pop_front()),
                next = consumer.next(free), if free > 0 => match next.transpose()? {
                    Some(claim) => self.start(claim, stop),
                    None => break,
                },
            }
        }
        Ok(())
    }

    fn goes_on(&mut self) -> bool {
        self.rule.as_mut().is_none_or(|rule| rule(&self.log))
    }

    /// Waits for the handlers. Safe to cancel.
    async fn finish(&mut self) {
        while let Some(ended) = self.handlers.join_next().await {
            self.count_ended(ended);
        }
    }

    fn start(&mut self, claim: ClaimGuard, stop: &CancellationToken) {
        let (name, kind) = (&claim.queue, claim.message.record.kind.as_deref());
        let route = self.routes.iter().find(|Route { queue, .. }| queue.name == *name && queue.kinds.take(kind));
        let Some(Route { handler, .. }) = route else { return };
        let (span, pace) = (self.span(&claim), self.pace);
        match claim.start() {
            Start::Now(claim) => {
                if let Some((claim, handling)) = handler(claim) {
                    self.handlers.spawn(supervise(claim, handling, span, pace));
                }
            }
            // The payload is decoded only after the start, because decoding can be what kills the process.
            Start::Soon(mut starting) => {
                let (handler, stop) = (handler.clone(), stop.clone());
                self.handlers.spawn(async move {
                    let Some(started) = stop.run_until_cancelled(&mut starting).await else {
                        starting.abort();
                        let _ = starting.await;
                        return Ended::Cancelled;
                    };
                    let Ok(Some(claim)) = started else { return Ended::Skipped };
                    let Some((claim, handling)) = handler(claim) else { return Ended::Skipped };
                    supervise(claim, handling, span, pace).await
                });
            }
        }
    }

    /// The tracing span for one run of a handler. Its only parent is the trace context that the message carries.
    fn span(&self, Claim { message, queue, .. }: &Claim) -> Span {
        let (kind, attempt) = (message.record.kind.as_deref(), message.record.attempts.saturating_add(1));
        let span =
            tracing::info_span!(parent: None, "handle", queue = queue.as_str(), id = %message.id(), kind, attempt);
        if let Some(propagator) = self.engine.ctx.propagator.as_ref().filter(|_| !span.is_disabled())
            && let Err(panic) = catch_unwind(AssertUnwindSafe(|| propagator.extract(&message.record.headers, &span)))
        {
            let panic = panic_text(&*panic);
            tracing::warn!(?queue, id = %message.id(), panic, "the propagator panicked; running the message outside its trace");
        }
        span
    }

    fn count_ended(&mut self, ended: Result<Ended, JoinError>) {
        match ended.unwrap_or_else(|error| if error.is_panic() { Ended::Failed } else { Ended::Cancelled }) {
            Ended::Skipped => {}
            Ended::Settled => self.log.processed += 1,
            Ended::Failed => (self.log.processed, self.log.failed) = (self.log.processed + 1, self.log.failed + 1),
            Ended::Cancelled => self.log.cancelled += 1,
        }
    }
}

/// How one run of a handler ended.
enum Ended {
    Settled,
    Failed,
    Cancelled,
    /// The message was made dead or released before its handler began.
    Skipped,
}

/// Runs one handler, and settles its message by what the handler returns. However this ends, the handler is dropped before
/// the claim, so the handler has stopped before its message is released.
async fn supervise(claim: ClaimGuard, handler: Handling, span: Span, pace: Pace) -> Ended {
    // Other handlers may have kept this task from its thread for a while.
    let Some(claim) = claim.unless_expired() else { return Ended::Skipped };
    let handler = if span.is_disabled() { handler } else { handler.instrument(span).boxed() };
    let handler = match pace.timeout {
        Some(limit) => Box::pin(timeout(limit, handler).map(move |returned| {
            returned.unwrap_or_else(|_| Err(format!("timed out after {}", humantime::format_duration(limit)).into()))
        })),
        None => handler,
    };
    let returned = while_valid(&claim, AssertUnwindSafe(handler).catch_unwind()).await;
    let (queue, message) = (&claim.queue, &claim.message);
    let Some(returned) = returned else {
        let why = if claim.is_cancelled() { "message is cancelled" } else { "claim is in doubt" };
        tracing::warn!(?queue, id = %message.id(), "stopped a handler whose {why}");
        return Ended::Cancelled;
    };
    let returned = returned.unwrap_or_else(|panic| Err(Failure::from_panic(panic)));
    let verdict = returned.unwrap_or_else(|failure| failure.verdict(pace.backoff));
    let ended = match &verdict {
        // Dropping the claim releases it.
        Verdict::Release => return Ended::Cancelled,
        Verdict::Fail { error, .. } | Verdict::Reject { error } => {
            let attempt = message.record.attempts.saturating_add(1);
            tracing::warn!(?queue, id = %message.id(), attempt, ?error, "a handler failed");
            Ended::Failed
        }
        _ => Ended::Settled,
    };
    claim.settle_unawaited(verdict);
    ended
}

/// Returns `None` if the claim comes into doubt, or the message is cancelled, before `work` is done.
async fn while_valid<T>(claim: &Claim, mut work: impl Future<Output = T> + Unpin) -> Option<T> {
    // Boxed and made on demand, because most handlers never wait.
    let mut halted = None;
    poll_fn(move |cx| {
        // Checked before every poll, so that a handler does not run on for a moment after its process was frozen.
        if !claim.validity.holds() {
            return Poll::Ready(None);
        }
        match work.poll_unpin(cx) {
            Poll::Pending => halted.get_or_insert_with(|| Box::pin(claim.halted())).poll_unpin(cx).map(|()| None),
            returned => returned.map(Some),
        }
    })
    .await
}
