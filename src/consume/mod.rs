//! Finding messages, claiming them, and handing them to whoever consumes.
//!
//! Each queue has a [`feed`] task. It reads candidates from a [`cursor`] per log, takes those that its [`share`]
//! allows, and puts the [`claim`]s in the consumer's [`inbox`].

mod claim;
mod claiming;
mod cursor;
mod drained;
pub(crate) mod duties;
mod feed;
mod gate;
mod inbox;
mod leaving;
mod loan;
mod lock;
mod prefetch;
mod roster;
mod rulebook;
mod share;
mod source;
mod start;
mod task;

use std::sync::Arc;
use std::task::Poll;

use tokio_util::sync::DropGuard;

pub(crate) use self::claim::{Claim, Settling};
pub(crate) use self::drained::Until;
use self::feed::Feed;
use self::inbox::Inbox;
pub(crate) use self::inbox::Races;
pub(crate) use self::loan::Loan;
use self::source::Source;
pub(crate) use self::source::{Selection, SetAside};
pub(crate) use self::start::{Start, Starting};
pub(crate) use self::task::{Task, Tenure};
use crate::engine::Engine;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stay {
    /// Ends as soon as nothing is ready.
    Glance,
    /// Waits for messages, but is not around for long enough to be given a share of them.
    Visit,
    /// Takes a seat among the queue's consumers.
    Seated,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ending {
    /// The most messages to hand out.
    pub limit: Option<u64>,
    pub until: Option<Until>,
    /// The taker pauses between messages, so however quick they are, none is to be claimed ahead.
    pub is_paced: bool,
}

/// One `poll`, subscription or worker. Dropping it stops the claiming and releases what was only prefetched.
pub(crate) struct Consumer {
    inbox: Arc<Inbox>,
    _stop_on_drop: DropGuard,
}

impl Consumer {
    pub(crate) fn start(engine: &Arc<Engine>, selections: Vec<Selection>, stay: Stay, ending: Ending) -> Self {
        let inbox = Arc::new(Inbox::new(ending.limit, !ending.is_paced));
        let stop = engine.closing.child_token();
        let sources: Vec<_> = selections.into_iter().map(|selection| Source::new(engine, selection, &inbox)).collect();
        let observer = (stay != Stay::Glance).then(|| engine.observer());
        if let Some((until, observer)) = ending.until.zip(observer.clone()) {
            let watch = drained::end_when(until, sources.clone(), inbox.clone(), observer);
            engine.tasks.spawn(stop.clone().run_until_cancelled_owned(watch));
        }
        let has_siblings = sources.len() > 1;
        for source in sources {
            if stay != Stay::Glance {
                engine.tasks.spawn(stop.clone().run_until_cancelled_owned(duties::run(source.clone())));
            }
            engine.tasks.spawn(Feed::new(source, stay, observer.clone(), has_siblings).run(stop.clone()));
        }
        Self { inbox, _stop_on_drop: stop.drop_guard() }
    }

    /// `free` is how many messages the caller could start now. `None` is the end.
    pub(crate) fn poll_next(&self, cx: &std::task::Context<'_>, free: usize) -> Poll<Option<Result<Claim>>> {
        self.inbox.poll_take(cx, free)
    }

    pub(crate) async fn next(&self, free: usize) -> Option<Result<Claim>> {
        std::future::poll_fn(|cx| self.poll_next(cx, free)).await
    }

    /// Whether it has handed out as many as its limit.
    pub(crate) fn is_spent(&self) -> bool {
        self.inbox.is_spent()
    }

    /// Stops claiming. The result can wait for what is on its way to the store.
    pub(crate) fn stop(self) -> Stopped {
        Stopped(self.inbox.clone())
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.inbox.end(Err(Error::closed()));
    }
}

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
