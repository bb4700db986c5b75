//! What the claims that were made in one transaction have in common.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::commit::{CommitCallback, WriteOutcome, WriteRequest};
use crate::consume::control_cache::ControlCache;
use crate::consume::source::Source;
use crate::maintenance::FollowUp;
use crate::message::{Address, Change, LockRecord};
use crate::owner::{Owner, SafePeriod};
use crate::schema::QueueControl;
use crate::store::QuorumProofGuard;

/// The state shared by all the claims whose locks one transaction created.
pub(super) struct Grant {
    pub source: Arc<Source>,
    pub counter: Arc<dyn ClaimCounter>,
    pub owner: Arc<Owner>,
    pub validity: Arc<ClaimValidity>,
    /// The settings under which the locks were taken.
    pub control: Arc<QueueControl>,
    /// The fencing token, which is the number of the commit.
    pub token: u64,
    /// What each of the locks holds.
    pub lock: LockRecord,
    pub _quorum_proofs: QuorumProofGuard,
}

/// For how long a claim can be relied on.
pub(crate) struct ClaimValidity {
    pub since: Instant,
    pub safe_period: Arc<SafePeriod>,
    /// Cancelled when the queue is found to be destroyed.
    pub destroyed: CancellationToken,
    /// `None` for a job that a test has built.
    pub control_cache: Option<Arc<ControlCache>>,
}

/// Keeps count of a consumer's claims, so that the consumer knows how many more to make.
pub(crate) trait ClaimCounter: Send + Sync {
    /// A transaction has tried to take some locks.
    fn attempted(&self, has_lost_race: bool);
    fn locked(&self, locks: usize);
    /// The consumer is done with a message that was handed out at `since`. Returns how long ago that was.
    fn returned(&self, since: Instant, was_used: bool) -> Duration;
    /// The write that removes one lock has been answered.
    fn unlocked(&self);
}

impl ClaimValidity {
    pub(crate) fn holds(&self) -> bool {
        self.safe_period.holds() && !self.destroyed.is_cancelled()
    }

    pub(crate) async fn ended(&self) {
        self.destroyed.run_until_cancelled(self.safe_period.ended()).await;
    }
}

impl Grant {
    /// Sends a change to a message that stays locked. The future gives whether the change has committed.
    pub(super) fn write(&self, change: Change) -> impl Future<Output = bool> + use<> {
        let (sender, is_committed) = oneshot::channel();
        self.owner.settle(change, move |outcome: WriteOutcome| _ = sender.send(outcome.is_ok()));
        async { is_committed.await.unwrap_or(false) }
    }

    /// Removes a lock that never became a claim. `transition` is `release` if the message exists, and `unlock` if it does
    /// not.
    pub(super) fn give_back(self: &Arc<Self>, address: Address, transition: fn(&Address) -> Change) {
        let change = transition(&address).under(&self.source.control_cache.current());
        let follow_up = FollowUp::of(&change);
        self.owner.settle(change, GiveBack { grant: self.clone(), address, transition, follow_up });
    }

    pub(super) fn follow_up(&self, follow_up: &FollowUp) {
        if follow_up.wakes {
            self.source.ask_for_restart();
        }
        self.source.engine.chores.follow_up(follow_up);
    }
}

/// The callback of a write that removes a lock which never became a claim.
struct GiveBack {
    grant: Arc<Grant>,
    address: Address,
    transition: fn(&Address) -> Change,
    follow_up: FollowUp,
}

impl CommitCallback for GiveBack {
    fn replan(&mut self, control: &QueueControl) -> Option<WriteRequest> {
        self.grant.source.control_cache.learn(control);
        Some((self.transition)(&self.address).under(control).into())
    }

    fn finish(self: Box<Self>, _: WriteOutcome) {
        self.grant.follow_up(&self.follow_up);
        self.grant.counter.unlocked();
    }
}
