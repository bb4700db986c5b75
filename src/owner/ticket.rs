//! A change on its way through a lane, as its sender and as the lane hold it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};

use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::error::{Error, ErrorKind};
use crate::layout::Log;
use crate::message::Change;
use crate::rules::Rules;
use crate::space::LARGE_BYTES;
use crate::store::{Node, Path};
use crate::token::Generation;

pub(crate) type Outcome = Result<Applied, Rejection>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Applied {
    pub commit: u64,
    pub buckets: Buckets,
    /// What it asked to be read, unless that was lost on the way.
    pub read: Option<Vec<Option<Node>>>,
}

/// Where a change's appends went.
#[derive(Clone, Debug, Default)]
pub(crate) struct Buckets {
    pub own: u64,
    /// For a change that has other parts, those of all.
    pub all: Vec<((Generation, Log), u64)>,
}

impl Buckets {
    pub(crate) fn of(&self, log: (Generation, Log)) -> u64 {
        self.all.iter().find(|(known, _)| *known == log).map_or(self.own, |&(_, bucket)| bucket)
    }
}

/// Who sends a change that is never withdrawn.
pub(crate) trait Errand: Send + Sync {
    /// The change that it comes to under newer rules, if it depends on those.
    fn replan(&mut self, _: &Rules) -> Option<Change> {
        None
    }

    fn finish(self: Box<Self>, outcome: Outcome);
}

impl<F: FnOnce(Outcome) + Send + Sync> Errand for F {
    fn finish(self: Box<Self>, outcome: Outcome) {
        self(outcome);
    }
}

/// Why a change was not applied. Only `Failed` with [`ErrorKind::OutcomeUnknown`] leaves that open.
#[derive(Clone, Debug)]
pub(crate) enum Rejection {
    /// Its condition on `path` does not hold.
    Conflict {
        path: Path,
        found: Option<Node>,
    },
    QueueGone,
    /// The queue's settings have changed since it was planned, or its convoy has halted.
    Outdated,
    /// The owner's lanes are gone or closed.
    Fenced,
    Failed(Error),
}

impl Rejection {
    pub(crate) fn unknown(cause: impl std::fmt::Display) -> Self {
        Self::Failed(Error::new(ErrorKind::OutcomeUnknown, format_args!("it may or may not have happened: {cause}")))
    }
}

/// Changes that must commit in their order. Once one is turned back for anything but a conflict of its own, the rest
/// are `Outdated`, so that none overtakes it while it is planned again.
#[derive(Clone, Default)]
pub(crate) struct Convoy {
    has_halted: Arc<AtomicBool>,
}

const WAITING: u8 = 0;
const SENT: u8 = 1;
const WITHDRAWN: u8 = 2;

/// The sender's end. Dropping it withdraws the change if that is not on the wire.
pub(crate) struct Ticket {
    outcome: oneshot::Receiver<Outcome>,
    progress: Arc<AtomicU8>,
}

impl Ticket {
    /// Safe to cancel. Must not be called again once it has returned.
    pub(crate) async fn outcome(&mut self) -> Outcome {
        (&mut self.outcome).await.unwrap_or_else(|_| Err(self.withdraw(Error::closed())))
    }

    /// The outcome, if the lane has given it or has stopped.
    pub(crate) fn try_outcome(&mut self) -> Option<Outcome> {
        match self.outcome.try_recv() {
            Ok(outcome) => Some(outcome),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Closed) => Some(Err(self.withdraw(Error::closed()))),
        }
    }

    /// Stops waiting. The change fails with `cause` if it can still be held back.
    pub(crate) fn give_up(&mut self, cause: Error) -> Outcome {
        self.try_outcome().unwrap_or_else(|| Err(self.withdraw(cause)))
    }

    /// Completes when the lane no longer holds the change.
    pub(crate) async fn let_go(&mut self) {
        if !self.outcome.is_terminated() {
            let _ = (&mut self.outcome).await;
        }
    }

    /// Leaves a ticket for nothing in its place.
    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, Self { outcome: oneshot::channel().1, progress: Arc::default() })
    }

    fn withdraw(&self, cause: Error) -> Rejection {
        match self.progress.swap(WITHDRAWN, SeqCst) {
            SENT => Rejection::unknown(cause),
            _ => Rejection::Failed(cause),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.progress.store(WITHDRAWN, SeqCst);
    }
}

/// The lane's end.
pub(super) struct Member {
    /// Boxed, because a member is moved from queue to queue.
    pub change: Box<Change>,
    reply: Reply,
    convoy: Option<Convoy>,
    /// How many conflicts it has been part of for which no cause was found.
    pub strikes: u8,
}

enum Reply {
    Ticket(oneshot::Sender<Outcome>, Arc<AtomicU8>),
    /// A settle is never withdrawn, or a healthy owner would sit on a forgotten lock.
    Always(Callback),
}

/// Is called even if the lane is dropped.
struct Callback(Option<Box<dyn Errand>>);

impl Callback {
    fn call(&mut self, outcome: impl FnOnce() -> Outcome) {
        if let Some(then) = self.0.take() {
            then.finish(outcome());
        }
    }
}

impl Drop for Callback {
    fn drop(&mut self) {
        self.call(|| Err(Rejection::unknown(Error::closed())));
    }
}

impl Member {
    /// What a settle stores, if that is more than its claim has set room aside for, as a large result is.
    pub(super) fn large_settle_bytes(&self) -> Option<usize> {
        let bytes = self.is_insistent().then(|| self.change.parts().map(Change::stored_bytes).sum());
        bytes.filter(|&bytes| bytes > LARGE_BYTES)
    }

    pub(super) fn with_ticket(change: Change, convoy: Option<Convoy>) -> (Self, Ticket) {
        let (sender, outcome) = oneshot::channel();
        let progress = Arc::new(AtomicU8::new(WAITING));
        (
            Self { change: Box::new(change), reply: Reply::Ticket(sender, progress.clone()), convoy, strikes: 0 },
            Ticket { outcome, progress },
        )
    }

    pub(super) fn insistent(change: Change, then: impl Errand + 'static) -> Self {
        Self {
            change: Box::new(change),
            reply: Reply::Always(Callback(Some(Box::new(then)))),
            convoy: None,
            strikes: 0,
        }
    }

    pub(super) fn is_insistent(&self) -> bool {
        matches!(self.reply, Reply::Always(_))
    }

    /// `false` if its sender must do that.
    pub(super) fn replan(&mut self, rules: &Rules) -> bool {
        let Reply::Always(Callback(Some(errand))) = &mut self.reply else { return false };
        let Some(change) = errand.replan(rules) else { return false };
        *self.change = change;
        true
    }

    pub(super) fn is_withdrawn(&self) -> bool {
        matches!(&self.reply, Reply::Ticket(_, progress) if progress.load(SeqCst) == WITHDRAWN)
    }

    pub(super) fn would_overtake(&self) -> bool {
        self.convoy.as_ref().is_some_and(|convoy| convoy.has_halted.load(SeqCst))
    }

    /// From here on the sender cannot hold it back. `false` if it already has.
    pub(super) fn mark_sent(&self) -> bool {
        self.step(WAITING, SENT)
    }

    /// The try that it was sent in is known never to commit.
    pub(super) fn mark_waiting(&self) {
        self.step(SENT, WAITING);
    }

    fn step(&self, from: u8, to: u8) -> bool {
        match &self.reply {
            Reply::Ticket(_, progress) => progress.compare_exchange(from, to, SeqCst, SeqCst).is_ok(),
            Reply::Always(_) => true,
        }
    }

    pub(super) fn finish(self, outcome: Outcome) {
        if let Some(convoy) = self.convoy.filter(|_| !matches!(outcome, Ok(_) | Err(Rejection::Conflict { .. }))) {
            convoy.has_halted.store(true, SeqCst);
        }
        match self.reply {
            Reply::Ticket(sender, _) => drop(sender.send(outcome)),
            Reply::Always(mut then) => then.call(|| outcome),
        }
    }
}
