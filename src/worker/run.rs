//! One run of a worker: filling its slots, settling by what handlers return, and winding down.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Failure, Route, WorkLog};
use crate::consume::{Claim, Consumer};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};

/// A failed message keeps its place at the head of the queue. Holding it for a while lets those behind it run.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// After a shutdown timeout, the releases get this long on top.
const LAST_WRITES: Duration = Duration::from_secs(2);

pub(super) struct Run {
    engine: Arc<Engine>,
    routes: Vec<Route>,
    slots: usize,
    shutdown_timeout: Duration,
    handlers: JoinSet<Ended>,
    pauses: JoinSet<()>,
    log: WorkLog,
}

enum Ended {
    Acked,
    Failed(Box<Claim>),
    Cancelled,
}

impl Run {
    pub(super) fn new(engine: Arc<Engine>, mut routes: Vec<Route>, slots: usize, shutdown_timeout: Duration) -> Self {
        // A handler for certain kinds comes before one for all.
        routes.sort_by_key(|route| route.queue.kinds.is_empty());
        let (handlers, pauses) = (JoinSet::new(), JoinSet::new());
        Self { engine, routes, slots, shutdown_timeout, handlers, pauses, log: WorkLog::default() }
    }

    pub(super) async fn work(mut self, consumer: Consumer, stop: CancellationToken) -> Result<WorkLog> {
        let mut stopping = std::pin::pin!(stop.cancelled());
        let outcome = loop {
            let free = self.slots - self.handlers.len();
            tokio::select! {
                biased;
                () = &mut stopping => break Ok(()),
                Some(ended) = self.handlers.join_next() => self.note(ended),
                next = consumer.next(free), if free > 0 => match next {
                    Some(Ok(claim)) => self.start(claim),
                    Some(Err(error)) => break Err(error),
                    None => break Ok(()),
                },
            }
        };
        let consumer = consumer.stop();
        if outcome.is_err() {
            stop.cancel();
        }
        let (engine, shutdown_timeout) = (self.engine.clone(), self.shutdown_timeout);
        let mut out_of_time = std::pin::pin!(stopping.then(|()| sleep(shutdown_timeout)).fuse());
        let flushed = tokio::select! {
            biased;
            flushed = async { self.finish().await; engine.ctx.in_time(consumer.flushed()).await } => flushed,
            () = &mut out_of_time => {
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
            Error::new(
                ErrorKind::OutcomeUnknown,
                format_args!("the last messages may not be settled, and may run again: {cause}"),
            )
        })?;
        let races = consumer.races();
        Ok(WorkLog { claims: races.claims, lost_races: races.lost, ..self.log })
    }

    /// Waits for the handlers, and releases the failed messages. Safe to cancel.
    async fn finish(&mut self) {
        self.pauses.abort_all();
        while let Some(ended) = self.handlers.join_next().await {
            self.note(ended);
        }
        self.pauses.shutdown().await;
    }

    fn start(&mut self, claim: Claim) {
        let kind = claim.message.record.kind.as_deref();
        let route = self.routes.iter().find(|Route { queue, .. }| {
            queue.name == *claim.queue()
                && (queue.kinds.is_empty() || queue.kinds.iter().any(|k| Some(k.as_str()) == kind))
        });
        if let Some((claim, handler)) = route.and_then(|route| (route.handler)(claim)) {
            self.handlers.spawn(supervise(claim, handler));
        }
    }

    fn note(&mut self, ended: Result<Ended, JoinError>) {
        match ended.unwrap_or(Ended::Cancelled) {
            Ended::Acked => self.log.processed += 1,
            Ended::Cancelled => self.log.cancelled += 1,
            Ended::Failed(claim) => {
                (self.log.processed, self.log.failed) = (self.log.processed + 1, self.log.failed + 1);
                while self.pauses.try_join_next().is_some() {}
                self.pauses.spawn(sleep(PAUSE_AFTER_FAILURE).map(|()| drop(claim)));
            }
        }
    }
}

/// However this ends, the handler is dropped before the claim, so it has stopped before its message is released.
async fn supervise(claim: Claim, handler: BoxFuture<'static, Result<(), Failure>>) -> Ended {
    let term = claim.term().clone();
    let mut handler = AssertUnwindSafe(handler).catch_unwind();
    let mut in_doubt = std::pin::pin!(term.ended());
    let returned = std::future::poll_fn(|cx| {
        // Before every poll, so that a handler does not run on for a moment after its process was frozen.
        if !term.holds() {
            return std::task::Poll::Ready(None);
        }
        match handler.poll_unpin(cx) {
            std::task::Poll::Pending => in_doubt.poll_unpin(cx).map(|()| None),
            returned => returned.map(Some),
        }
    });
    let returned = returned.await;
    drop(handler);
    let (queue, id) = (claim.queue(), claim.message.id());
    match returned.map(|caught| caught.unwrap_or_else(|panic| Err(Failure::from_panic(panic)))) {
        Some(Ok(())) => {
            claim.ack();
            Ended::Acked
        }
        Some(Err(failure)) => {
            tracing::warn!(?queue, %id, error = ?failure.to_string(), "a handler failed; its message will run again");
            Ended::Failed(Box::new(claim))
        }
        None => {
            tracing::warn!(?queue, %id, "stopped a handler whose claim is in doubt");
            Ended::Cancelled
        }
    }
}
