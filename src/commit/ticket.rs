//! The two handles on a write request in a lane: the sender's `Ticket` and the lane's `PendingWrite`. Also the request's
//! outcome.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};

use smallvec::SmallVec;
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;

use super::request::{LogKey, WriteRequest};
use crate::base::{Error, ErrorKind};
use crate::context::{Context, LARGE_BYTES};
use crate::message::{Change, MessageId};
use crate::schema::{QueueControl, QueueId};
use crate::store::{Node, Path};

pub(crate) type WriteOutcome = Result<Applied, Rejection>;

/// What a sender learns about a request that has committed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Applied {
    pub commit: u64,
    pub buckets: Buckets,
    /// The nodes that the request asked to have read, or `None` if the reply did not bring them.
    pub read: Option<Vec<Option<Node>>>,
}

/// For each log that a request has appended to, the bucket that the appends went to.
#[derive(Clone, Debug, Default)]
pub(crate) struct Buckets(pub(super) SmallVec<(LogKey, u64), 1>);

impl Buckets {
    /// Fills in the bucket in the id of a message that the request has published. The bucket is not known until the
    /// commit.
    pub(crate) fn complete_id(&self, queue: QueueId, mut id: MessageId) -> MessageId {
        id.origin.bucket =
            self.0.iter().find(|(log, _)| *log == (queue, id.origin.log)).map_or(0, |&(_, bucket)| bucket);
        id
    }
}

/// Receives the outcome of a request that is never withdrawn, such as a settle.
pub(crate) trait CommitCallback: Send + Sync {
    /// Plans the request again under newer settings. Returns `None` if the callback cannot do so.
    fn replan(&mut self, _: &QueueControl) -> Option<WriteRequest> {
        None
    }

    fn finish(self: Box<Self>, outcome: WriteOutcome);
}

impl<F: FnOnce(WriteOutcome) + Send + Sync> CommitCallback for F {
    fn finish(self: Box<Self>, outcome: WriteOutcome) {
        self(outcome);
    }
}

/// Why a request was not applied. Only after `Failed` with [`ErrorKind::OutcomeUnknown`] may it have been applied after
/// all.
#[derive(Clone, Debug)]
pub(crate) enum Rejection {
    /// The request's condition on `path` does not hold.
    Conflict {
        path: Path,
        found: Option<Node>,
    },
    QueueGone,
    /// The queue's settings have changed since the request was planned, or the request's ordered group has halted.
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

/// Requests that must commit in their order. The group halts when one request is rejected for any reason but a conflict of
/// its own. The later requests are then rejected as `Outdated`, so that none overtakes the first while it is planned
/// again.
#[derive(Clone, Default)]
pub(crate) struct OrderedGroup {
    has_halted: Arc<AtomicBool>,
}

const WAITING: u8 = 0;
const SENT: u8 = 1;
const WITHDRAWN: u8 = 2;

/// The sender's handle on a request. Dropping the ticket withdraws the request, unless the lane has sent it.
pub(crate) struct Ticket {
    outcome: oneshot::Receiver<WriteOutcome>,
    progress: Arc<AtomicU8>,
}

impl Ticket {
    /// Safe to cancel. Must not be called again once it has returned.
    pub(crate) async fn outcome(&mut self) -> WriteOutcome {
        (&mut self.outcome).await.unwrap_or_else(|_| Err(self.withdraw(Error::closed())))
    }

    /// The outcome, if the lane has given it or has stopped.
    pub(crate) fn try_outcome(&mut self) -> Option<WriteOutcome> {
        match self.outcome.try_recv() {
            Ok(outcome) => Some(outcome),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Closed) => Some(Err(self.withdraw(Error::closed()))),
        }
    }

    /// Stops waiting. The request fails with `cause` if it can still be withdrawn, and has an unknown outcome if it is in
    /// flight.
    pub(crate) fn give_up(&mut self, cause: Error) -> WriteOutcome {
        self.try_outcome().unwrap_or_else(|| Err(self.withdraw(cause)))
    }

    /// Waits for the outcome, up to the request timeout.
    pub(crate) async fn answer(mut self, ctx: &Context) -> WriteOutcome {
        ctx.in_time(self.outcome()).await.unwrap_or_else(|timed_out| self.give_up(timed_out))
    }

    /// Completes when the lane no longer holds the request.
    pub(crate) async fn let_go(&mut self) {
        if !self.outcome.is_terminated() {
            let _ = (&mut self.outcome).await;
        }
    }

    /// Moves the ticket out, and leaves in its place a ticket that belongs to no request.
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

/// The lane's handle on a request, with the means to answer the sender.
pub(crate) struct PendingWrite {
    /// Boxed, because a pending write is moved from list to list.
    pub request: Box<WriteRequest>,
    reply: ReplyTo,
    ordered_group: Option<OrderedGroup>,
    /// How many of the request's transactions have conflicted with no cause found.
    pub strikes: u8,
}

enum ReplyTo {
    Ticket(oneshot::Sender<WriteOutcome>, Arc<AtomicU8>),
    /// A settle is never withdrawn, or a healthy owner would sit on a forgotten lock.
    Always(CallOnce),
}

/// A callback that is called exactly once, even if the lane is dropped.
struct CallOnce(Option<Box<dyn CommitCallback>>);

impl CallOnce {
    fn call(&mut self, outcome: impl FnOnce() -> WriteOutcome) {
        if let Some(then) = self.0.take() {
            then.finish(outcome());
        }
    }
}

impl Drop for CallOnce {
    fn drop(&mut self) {
        self.call(|| Err(Rejection::unknown(Error::closed())));
    }
}

impl PendingWrite {
    /// How many bytes a settle stores, if that is more than its claim set space aside for, as with a large result.
    pub(super) fn large_settle_bytes(&self) -> Option<usize> {
        let bytes = self.is_insistent().then(|| self.request.changes.iter().map(Change::stored_bytes).sum());
        bytes.filter(|&bytes| bytes > LARGE_BYTES)
    }

    pub(crate) fn with_ticket(request: WriteRequest, ordered_group: Option<OrderedGroup>) -> (Self, Ticket) {
        let (sender, outcome) = oneshot::channel();
        let progress = Arc::new(AtomicU8::new(WAITING));
        (
            Self {
                request: Box::new(request),
                reply: ReplyTo::Ticket(sender, progress.clone()),
                ordered_group,
                strikes: 0,
            },
            Ticket { outcome, progress },
        )
    }

    /// A request that cannot be withdrawn, and that the lane keeps trying. `then` gets the outcome.
    pub(crate) fn insistent(request: WriteRequest, then: impl CommitCallback + 'static) -> Self {
        Self {
            request: Box::new(request),
            reply: ReplyTo::Always(CallOnce(Some(Box::new(then)))),
            ordered_group: None,
            strikes: 0,
        }
    }

    pub(super) fn is_insistent(&self) -> bool {
        matches!(self.reply, ReplyTo::Always(_))
    }

    /// Plans the request again under new settings. Returns `false` if the caller that submitted it has to do so instead.
    pub(super) fn replan(&mut self, control: &QueueControl) -> bool {
        let ReplyTo::Always(CallOnce(Some(callback))) = &mut self.reply else { return false };
        let Some(request) = callback.replan(control) else { return false };
        *self.request = request;
        true
    }

    pub(super) fn is_withdrawn(&self) -> bool {
        matches!(&self.reply, ReplyTo::Ticket(_, progress) if progress.load(SeqCst) == WITHDRAWN)
    }

    pub(super) fn would_overtake(&self) -> bool {
        self.ordered_group.as_ref().is_some_and(|ordered_group| ordered_group.has_halted.load(SeqCst))
    }

    /// Marks the request as sent, after which its sender cannot withdraw it. Returns `false` if the sender already has.
    pub(super) fn mark_sent(&self) -> bool {
        self.step(WAITING, SENT)
    }

    /// Marks the request as waiting again, once the transaction that it was sent in is known never to commit.
    pub(super) fn mark_waiting(&self) {
        self.step(SENT, WAITING);
    }

    fn step(&self, from: u8, to: u8) -> bool {
        match &self.reply {
            ReplyTo::Ticket(_, progress) => progress.compare_exchange(from, to, SeqCst, SeqCst).is_ok(),
            ReplyTo::Always(_) => true,
        }
    }

    pub(crate) fn finish(self, outcome: WriteOutcome) {
        if let Some(ordered_group) =
            self.ordered_group.filter(|_| !matches!(outcome, Ok(_) | Err(Rejection::Conflict { .. })))
        {
            ordered_group.has_halted.store(true, SeqCst);
        }
        match self.reply {
            ReplyTo::Ticket(sender, _) => drop(sender.send(outcome)),
            ReplyTo::Always(mut then) => then.call(|| outcome),
        }
    }
}
