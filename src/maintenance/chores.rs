//! Chores: the cleanup that a client's own commits make necessary. The [janitor](super::janitor) does them in the
//! background.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;
use tokio::sync::Notify;

use super::result_refs::ResultRefs;
use crate::base::{MutexExt, Result};
use crate::context::{Context, QueueMeters};
use crate::log;
use crate::message::{Change, NODE_BYTES};
use crate::schema::QueueId;
use crate::schema::layout::{Bucket, Log, Place};

/// A consumer checks the root's budget about once each time that its settles have added this many bytes.
const GROWTH_PER_LOOK: u64 = 256 << 10;

/// A piece of cleanup in one queue. The janitor does chores in the order of these variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Chore {
    KeepToBudget,
    EvictCompleted,
    TrimTombstones,
    ForgetCancels,
    /// Delete the bucket if it is closed and empty.
    RemoveBucket(Place),
    /// Run the wait scheduler, if the queue has no consumer to run it.
    MoveWaiting,
}

/// The chores and metrics that follow from a change once it has committed. Make this before the change is sent.
#[derive(Debug)]
pub(crate) struct FollowUp {
    pub queue: QueueId,
    /// The log that the message goes to, if it is stored again.
    pub goes_to: Option<Log>,
    pub wakes: bool,
    completes: bool,
    may_end_a_wait: bool,
    leaves_tombstones: bool,
    vacated: SmallVec<Place, 1>,
}

/// The pending chores of one client. If the client dies before doing them, the queue's first consumer [adds them
/// all](Chores::add_all) within a minute.
pub(crate) struct Chores {
    ctx: Arc<Context>,
    undone: Mutex<BTreeSet<(Chore, QueueId)>>,
    added: Notify,
}

impl FollowUp {
    pub(crate) fn of(change: &Change) -> Self {
        Self {
            queue: change.queue(),
            goes_to: change.log(),
            wakes: change.signals().wakes,
            completes: change.tally().completed > 0,
            may_end_a_wait: change.may_end_a_wait(),
            leaves_tombstones: !change.signals().tombstones.is_empty(),
            vacated: change.vacated().into(),
        }
    }

    pub(crate) fn count_in(&self, meters: &QueueMeters) {
        meters.completed.increment(self.completes.into());
        meters.dead.increment((self.goes_to == Some(Log::Dead)).into());
    }
}

impl Chores {
    pub(crate) fn new(ctx: Arc<Context>) -> Self {
        Self { ctx, undone: Mutex::default(), added: Notify::new() }
    }

    pub(crate) fn add(&self, queue: QueueId, chore: Chore) {
        if self.undone.locked().insert((chore, queue)) {
            self.added.notify_one();
        }
    }

    /// Notes that a message has left this bucket or that the bucket was seen empty, so the bucket may be ready for
    /// removal.
    pub(crate) fn note_vacated(&self, bucket: &Bucket) {
        self.add(bucket.queue, Chore::RemoveBucket(bucket.place));
    }

    /// Adds the chores that follow from a change. They are harmless if the change has not committed, so call this
    /// whenever it may have.
    pub(crate) fn follow_up(&self, follow_up: &FollowUp) {
        let needed = [
            (follow_up.goes_to == Some(Log::Completed)).then_some(Chore::EvictCompleted),
            follow_up.leaves_tombstones.then_some(Chore::TrimTombstones),
            follow_up.may_end_a_wait.then_some(Chore::MoveWaiting),
        ];
        let buckets = follow_up.vacated.iter().copied().map(Chore::RemoveBucket);
        needed.into_iter().flatten().chain(buckets).for_each(|chore| self.add(follow_up.queue, chore));
    }

    /// Notes that a settle has made a message larger by `bytes`. Whether the budget is then checked is left to chance, so
    /// that clients which settle only one message each also do their share of the checks.
    pub(crate) fn note_growth(&self, queue: QueueId, bytes: u64) {
        // Over the budget, a settle that shrinks a message counts too, so that this client learns when the root has room
        // again.
        let bytes = if self.ctx.is_over_budget() { bytes.max(NODE_BYTES) } else { bytes };
        if bytes > 0 && self.ctx.env.random() % GROWTH_PER_LOOK < bytes {
            self.add(queue, Chore::KeepToBudget);
        }
    }

    /// Adds every chore that a dead client may have left undone.
    pub(crate) async fn add_all(&self, queue: QueueId) -> Result<()> {
        const BUCKETS_AT_ONCE: usize = 8;
        for chore in [Chore::EvictCompleted, Chore::TrimTombstones, Chore::ForgetCancels] {
            self.add(queue, chore);
        }
        ResultRefs::new(queue).remove_lapsed_reservations(&self.ctx).await?;
        // No consumer reads these logs, so nobody would otherwise notice a bucket in them that a dead client has emptied.
        for log in [Log::Held, Log::Dead, Log::Waiting] {
            let buckets = log::buckets(&*self.ctx.store, queue, log).await?;
            let (closed, first) = (buckets.iter().rev().skip(1), self.ctx.env.random() as usize % buckets.len().max(1));
            for &bucket in closed.cycle().skip(first).take(BUCKETS_AT_ONCE) {
                self.add(queue, Chore::RemoveBucket(Place { log, bucket }));
            }
        }
        Ok(())
    }

    /// Completes once a chore has been added since the last call.
    pub(super) async fn added(&self) {
        self.added.notified().await;
    }

    /// Removes and returns the chores that `picks` accepts, in the order in which they are to be done.
    pub(super) fn take(&self, picks: impl Fn(Chore) -> bool) -> BTreeSet<(Chore, QueueId)> {
        let mut undone = self.undone.locked();
        let (taken, left) = std::mem::take(&mut *undone).into_iter().partition(|&(chore, _)| picks(chore));
        *undone = left;
        taken
    }
}
