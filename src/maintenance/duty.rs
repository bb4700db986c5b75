//! What the background duties of a queue have in common. Every consumer runs each duty, and any number may do so at once.
//! The consumers that are ranked earlier get a head start, so that usually only one of them does the work.

use std::time::Duration;

use tokio::sync::watch;

use super::chores::Chores;
use super::retry::Retrier;
use crate::base::Result;
use crate::context::Context;
use crate::owner::Presence;
use crate::schema::{Name, QueueId};

/// The parts of a client that background work needs, and the queue to work on.
#[derive(Clone, Copy)]
pub(crate) struct QueueContext<'a> {
    pub ctx: &'a Context,
    pub presence: &'a Presence,
    pub chores: &'a Chores,
    pub queue: QueueId,
}

/// Background work for one queue, which each consumer repeats for as long as it runs.
pub(crate) trait Duty: Send {
    /// What the duty does, worded to follow "cannot" in a warning.
    const WHAT: &'static str;

    /// Does the work that is due, and then waits until there may be more.
    fn work_and_wait(&mut self, rank: &Rank) -> impl Future<Output = Result<()>> + Send;
}

/// The outcome of one pass of a duty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DutyPass {
    /// Another pass may find more.
    FoundWork,
    Idle,
}

/// A consumer's rank: how many of the queue's consumers come before it.
pub(crate) struct Rank {
    ahead: watch::Sender<usize>,
}

impl DutyPass {
    pub(crate) fn found_work_if(condition: bool) -> Self {
        if condition { Self::FoundWork } else { Self::Idle }
    }
}

impl Default for Rank {
    /// A consumer that is not registered comes second.
    fn default() -> Self {
        Self { ahead: watch::Sender::new(1) }
    }
}

impl Rank {
    pub(crate) fn set(&self, ahead: usize) {
        self.ahead.send_replace(ahead);
    }

    /// Completes once no other consumer comes before this consumer.
    pub(crate) async fn until_first(&self) {
        let _ = self.ahead.subscribe().wait_for(|&ahead| ahead == 0).await;
    }

    pub(crate) fn is_first(&self) -> bool {
        *self.ahead.borrow() == 0
    }

    /// How long to leave work to the consumers that are ranked earlier: `each` per consumer, for at most three consumers.
    pub(crate) fn lag(&self, each: Duration) -> Duration {
        each * (*self.ahead.borrow()).min(3) as u32
    }

    /// Performs `duty` for ever, retrying after any error.
    pub(crate) async fn perform<D: Duty>(&self, mut duty: D, ctx: &Context, queue: &Name) {
        let mut retrier = Retrier::new(ctx, D::WHAT, Some(queue));
        loop {
            retrier.note(duty.work_and_wait(self).await).await;
        }
    }
}
