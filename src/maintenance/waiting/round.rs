//! One round of the wait scheduler, which builds up a single transaction.

use crate::base::{Error, Result};
use crate::commit::WriteRequest;
use crate::commit::sizing::{self, TxnSize};
use crate::context::Context;
use crate::maintenance::duty::QueueContext;
use crate::message::{Change, FinishedEvents, MessageId, Stored, transition};
use crate::schema::{Notices, QueueControl};
use crate::store::{Load, Op};

/// About the most finished events and children that one round handles.
pub(super) const EVENTS_AT_ONCE: usize = 1024;
/// The margin that a round keeps free. A round learns an item's size only after adding it, and the item may be a large
/// message for a log that the round has not written to yet.
const ONE_MORE_ITEM: Load = Load { steps: 64, conditions: 0, bytes: 208 * 1024, appended_dirs: 0 };

pub(super) struct WaitRound<'a> {
    /// The steps on the scheduler's own nodes.
    pub ops: Vec<Op>,
    /// The changes that end messages' waits.
    pub moves: WriteRequest,
    pub size: RoundSize<'a>,
    /// The finished events and children that are still to be handled. Any that are left at the end are stored for the
    /// next round.
    pub work: FinishedEvents,
    /// The messages that the round makes dead, each with the reason.
    pub buried: Vec<(MessageId, String)>,
    pub now_ms: u64,
}

/// The size of a round's transaction so far.
pub(super) struct RoundSize<'a>(pub TxnSize<'a>);

impl RoundSize<'_> {
    pub(super) fn has_room(&self) -> bool {
        self.0.fits_with(ONE_MORE_ITEM + sizing::ONE_LOG)
    }

    /// New arrivals may take half of a round, which leaves the rest for the messages whose wait is over.
    pub(super) fn is_under_half(&self) -> bool {
        self.0.fits_with(self.0.load() + ONE_MORE_ITEM + sizing::ONE_LOG)
    }
}

impl<'a> WaitRound<'a> {
    pub(super) fn new(ctx: &'a Context) -> Self {
        Self {
            ops: Vec::new(),
            moves: WriteRequest::default(),
            size: RoundSize(TxnSize::new(&*ctx.store)),
            work: FinishedEvents::default(),
            buried: Vec::new(),
            now_ms: ctx.env.now_ms(),
        }
    }

    pub(super) fn has_enough_work(&self) -> bool {
        self.work.events.len() + self.work.dependents.len() >= EVENTS_AT_ONCE
    }

    /// Lets a message leave the waiting log and go on. `turn` is its position in its key's wait list, if it has a key.
    pub(super) fn admit(&mut self, queue_ctx: QueueContext<'_>, message: &Stored, turn: Option<u64>) {
        self.end_wait(queue_ctx, message, transition::admit(message, turn, self.now_ms));
    }

    /// Makes a waiting message dead.
    pub(super) fn bury(&mut self, queue_ctx: QueueContext<'_>, message: &Stored, reason: String) {
        self.end_wait(queue_ctx, message, transition::bury_waiting(message, &reason, &queue_ctx.ctx.host, self.now_ms));
        self.buried.push((message.id(), reason));
    }

    fn end_wait(&mut self, queue_ctx: QueueContext<'_>, message: &Stored, change: Change) {
        self.size.0.add_change(&change);
        self.moves.merge(change);
        queue_ctx.chores.note_vacated(&message.address.bucket);
    }
}

/// Sets a flag among the notices in the queue's control, unless it is set already, and makes the consumers read the
/// control again.
pub(super) async fn give_notice(
    QueueContext { ctx, queue, .. }: QueueContext<'_>,
    notice: fn(&mut Notices) -> &mut bool,
) -> Result<()> {
    loop {
        let mut control =
            QueueControl::read(&*ctx.store, queue).await?.ok_or_else(|| Error::unavailable("the queue is gone"))?;
        if std::mem::replace(notice(&mut control.notices), true)
            || ctx.store.try_commit(&[control.update(queue), Op::touch(queue.wake())]).await?.is_committed()
        {
            return Ok(());
        }
    }
}
