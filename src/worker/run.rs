//! One run of a worker: filling its slots, and winding down.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::OptionFuture;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use super::supervise::{Ended, supervise};
use super::{Pace, Route, Rule, WorkLog};
use crate::consume::{Claim, Consumer, Task};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};

/// After a shutdown timeout, the releases get this long on top.
const LAST_WRITES: Duration = Duration::from_secs(2);
/// Longer than any process lives, and short enough to add to an `Instant`.
const LONGEST_PAUSE: Duration = Duration::from_secs(1 << 30);

pub(super) struct Run {
    engine: Arc<Engine>,
    routes: Vec<Route>,
    pace: Pace,
    rule: Option<Rule>,
    handlers: JoinSet<Ended>,
    /// When each slot that is resting is free again.
    resting: VecDeque<Instant>,
    log: WorkLog,
}

impl Run {
    pub(super) fn new(engine: Arc<Engine>, mut routes: Vec<Route>, pace: Pace, rule: Option<Rule>) -> Self {
        // A handler for certain kinds comes before one for all.
        routes.sort_by_key(|route| route.queue.kinds.are_all());
        Self { engine, routes, pace, rule, handlers: JoinSet::new(), resting: VecDeque::new(), log: WorkLog::default() }
    }

    pub(super) async fn work(mut self, consumer: Consumer, stop: CancellationToken) -> Result<WorkLog> {
        let mut stopping = std::pin::pin!(stop.cancelled());
        let outcome = self.fill_slots(&consumer, stopping.as_mut()).await;
        let consumer = consumer.stop();
        if outcome.is_err() {
            stop.cancel();
        }
        let (engine, shutdown_timeout) = (self.engine.clone(), self.pace.shutdown_timeout);
        let flushed = tokio::select! {
            biased;
            flushed = async { self.finish().await; engine.ctx.in_time(consumer.flushed()).await } => flushed,
            () = stopping.then(|()| sleep(shutdown_timeout)) => {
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
    async fn fill_slots(&mut self, consumer: &Consumer, mut stopping: impl Future<Output = ()> + Unpin) -> Result<()> {
        let mut goes_on = self.goes_on();
        while goes_on {
            let free = self.pace.slots - self.handlers.len() - self.resting.len();
            let rested = self.resting.front().copied();
            tokio::select! {
                biased;
                () = &mut stopping => break,
                Some(ended) = self.handlers.join_next() => {
                    self.note(ended);
                    goes_on = self.goes_on() && !consumer.is_spent();
                    self.resting.extend((!self.pace.pause.is_zero()).then(|| Instant::now() + self.pace.pause.min(LONGEST_PAUSE)));
                }
                Some(()) = OptionFuture::from(rested.map(sleep_until)) => drop(self.resting.pop_front()),
                next = consumer.next(free), if free > 0 => match next.transpose()? {
                    Some(claim) => self.start(claim),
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
            self.note(ended);
        }
    }

    fn start(&mut self, mut claim: Claim) {
        let freed = claim.free_digest();
        let (name, kind) = (&claim.task.queue, claim.task.message.record.kind.as_deref());
        let route = self.routes.iter().find(|Route { queue, .. }| queue.name == *name && queue.kinds.take(kind));
        if let Some((claim, handler)) = route.and_then(|route| (route.handler)(claim)) {
            let turn = claim.task.message.is_suspect().then(|| self.engine.ctx.suspect_turn.clone());
            let span = self.span(&claim.task);
            let handler = if span.is_disabled() { handler } else { handler.instrument(span).boxed() };
            self.handlers.spawn(supervise(claim, handler, freed, turn, self.pace));
        }
    }

    /// It has no parent but what the message brings.
    fn span(&self, Task { message, queue, .. }: &Task) -> Span {
        let (kind, attempt) = (message.record.kind.as_deref(), message.record.attempts.saturating_add(1));
        let span =
            tracing::info_span!(parent: None, "handle", queue = queue.as_str(), id = %message.id(), kind, attempt);
        if let Some(propagator) = self.engine.ctx.propagator.as_ref().filter(|_| !span.is_disabled()) {
            propagator.extract(&message.record.headers, &span);
        }
        span
    }

    fn note(&mut self, ended: Result<Ended, JoinError>) {
        match ended.unwrap_or(Ended::Cancelled) {
            Ended::Settled => self.log.processed += 1,
            Ended::Failed => (self.log.processed, self.log.failed) = (self.log.processed + 1, self.log.failed + 1),
            Ended::Cancelled => self.log.cancelled += 1,
        }
    }
}
