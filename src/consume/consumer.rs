//! A consumer: one `poll`, subscription or worker, with the tasks that supply it with claims.

use std::sync::Arc;
use std::task::{Poll, ready};

use tokio_util::sync::DropGuard;

use super::claim::ClaimGuard;
use super::drained::{self, Until};
use super::duties;
use super::feed::{ConsumerMode, Feed};
use super::inbox::{Inbox, Races};
use super::source::{Selection, Source};
use crate::base::{Error, Result};
use crate::engine::Engine;

/// When a consumer ends by itself, and how fast it takes messages.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ending {
    /// The most messages to hand out.
    pub limit: Option<u64>,
    pub until: Option<Until>,
    /// Whether the consumer pauses between messages. If it does, nothing is prefetched, however quickly messages are
    /// handled.
    pub is_paced: bool,
}

/// The handle on a running consumer. Dropping it stops the claiming, and releases the prefetched claims.
pub(crate) struct Consumer {
    inbox: Arc<Inbox>,
    _stop_on_drop: DropGuard,
}

impl Consumer {
    pub(crate) fn start(engine: &Arc<Engine>, selections: Vec<Selection>, mode: ConsumerMode, ending: Ending) -> Self {
        let inbox = Arc::new(Inbox::new(ending.limit, !ending.is_paced));
        let stop = engine.closing.child_token();
        let sources: Vec<_> = selections.into_iter().map(|selection| Source::new(engine, selection)).collect();
        if let Some(until) = ending.until.filter(|_| mode != ConsumerMode::Poll) {
            let watch = drained::end_when(until, sources.clone(), inbox.clone(), engine.orphan_monitor());
            engine.tasks.spawn(stop.clone().run_until_cancelled_owned(watch));
        }
        let has_other_queues = sources.len() > 1;
        for source in sources {
            if mode != ConsumerMode::Poll {
                engine.tasks.spawn(stop.clone().run_until_cancelled_owned(duties::run(source.clone())));
            }
            engine.tasks.spawn(Feed::new(source, inbox.clone(), mode, has_other_queues).run(stop.clone()));
        }
        Self { inbox, _stop_on_drop: stop.drop_guard() }
    }

    /// `free` is how many messages the caller could start now. `None` means that the consumer has ended.
    pub(crate) fn poll_next(&self, cx: &std::task::Context<'_>, free: usize) -> Poll<Option<Result<ClaimGuard>>> {
        loop {
            let Some(claim) = ready!(self.inbox.poll_take(cx, free)?) else { return Poll::Ready(None) };
            if let Some(claim) = claim.hand_out() {
                return Poll::Ready(Some(Ok(claim)));
            }
        }
    }

    pub(crate) async fn next(&self, free: usize) -> Option<Result<ClaimGuard>> {
        std::future::poll_fn(|cx| self.poll_next(cx, free)).await
    }

    /// Whether the consumer has handed out as many messages as its limit allows.
    pub(crate) fn is_spent(&self) -> bool {
        self.inbox.is_spent()
    }

    /// Stops claiming. The returned value can wait for the settles that are on their way to the store.
    pub(crate) fn stop(self) -> Stopped {
        Stopped(self.inbox.clone())
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.inbox.end(Err(Error::closed()));
    }
}

/// A consumer that has stopped claiming, and whose settles may still be in flight.
pub(crate) struct Stopped(Arc<Inbox>);

impl Stopped {
    /// Completes when the only locks left are those of claims that were handed out and not settled.
    pub(crate) async fn flushed(&self) {
        self.0.flushed().await;
    }

    pub(crate) fn races(&self) -> Races {
        self.0.races()
    }
}
