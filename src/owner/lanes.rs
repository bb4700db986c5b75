//! An owner's set of lanes, and which kind of change goes through which lane.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::commit::{
    CommitCallback, Lane, OrderedGroup, PendingWrite, Rejection, RollbackDetector, Ticket, WriteRequest, Writer,
};
use crate::context::Context;
use crate::schema::OwnerId;
use crate::store::Version;

const PUBLISH_LANE: usize = 0;
const SETTLE_LANE: usize = 1;
const FIRST_CLAIM_LANE: usize = 2;
/// etcd takes few locks in one transaction, so claims keep several in flight.
pub(crate) const CLAIM_LANES: usize = 3;
/// The publishing lane has a second node, for a second transaction in flight.
pub(super) const LANE_NODES: usize = FIRST_CLAIM_LANE + CLAIM_LANES + 1;

/// The handle through which a registered owner sends changes to its lanes.
pub(crate) struct Owner {
    pub id: OwnerId,
    lanes: Vec<mpsc::UnboundedSender<PendingWrite>>,
    claims: AtomicUsize,
    /// How many locks the owner holds, as of the last commit.
    locks: Arc<AtomicI64>,
    /// Cancelled when the lanes are known to be gone.
    pub(super) fenced: CancellationToken,
    pub(super) rollback_detector: Arc<RollbackDetector>,
    draining: CancellationToken,
    tasks: TaskTracker,
}

impl Owner {
    /// Starts the lanes' tasks. Cancelling `abort` stops them at once, whatever they are doing.
    pub(super) fn start(ctx: &Arc<Context>, id: OwnerId, versions: &[Version], abort: &CancellationToken) -> Self {
        let (fenced, draining, tasks) = (CancellationToken::new(), CancellationToken::new(), TaskTracker::new());
        let (locks, rollback_detector) = (Arc::new(AtomicI64::new(0)), Arc::<RollbackDetector>::default());
        let mut writers = (0..)
            .zip(versions)
            .map(|(number, &version)| Writer::new(ctx.clone(), id.lane(number), version, rollback_detector.clone()));
        let start = |lane| {
            let writers = writers.by_ref().take(if lane == PUBLISH_LANE { 2 } else { 1 }).collect();
            let (sender, lane) = Lane::new(ctx.clone(), writers, locks.clone(), fenced.clone());
            tasks.spawn(abort.clone().run_until_cancelled_owned(lane.run(draining.clone())));
            sender
        };
        let lanes = (0..FIRST_CLAIM_LANE + CLAIM_LANES).map(start).collect();
        tasks.close();
        Self { id, lanes, claims: AtomicUsize::new(0), locks, fenced, rollback_detector, draining, tasks }
    }

    /// Sends a change through the publishing lane, which commits changes in the order of the calls.
    pub(crate) fn publish(&self, request: impl Into<WriteRequest>, ordered_group: Option<OrderedGroup>) -> Ticket {
        self.with_ticket(PUBLISH_LANE, request.into(), ordered_group)
    }

    /// Sends a change that is not a publish, a claim or a settle, such as an edit of a message that this owner does not
    /// hold.
    pub(crate) fn amend(&self, request: impl Into<WriteRequest>) -> Ticket {
        self.with_ticket(SETTLE_LANE, request.into(), None)
    }

    /// Sends a change that cannot be withdrawn. The lane tries until the change commits or cannot commit, and then calls
    /// `then`.
    pub(crate) fn settle(&self, request: impl Into<WriteRequest>, then: impl CommitCallback + 'static) {
        self.send(SETTLE_LANE, PendingWrite::insistent(request.into(), then));
    }

    pub(crate) fn claim(&self, request: impl Into<WriteRequest>) -> Ticket {
        self.with_ticket(
            FIRST_CLAIM_LANE + self.claims.fetch_add(1, Ordering::Relaxed) % CLAIM_LANES,
            request.into(),
            None,
        )
    }

    fn with_ticket(&self, lane: usize, request: WriteRequest, ordered_group: Option<OrderedGroup>) -> Ticket {
        let (write, ticket) = PendingWrite::with_ticket(request, ordered_group);
        self.send(lane, write);
        ticket
    }

    fn send(&self, lane: usize, write: PendingWrite) {
        if let Err(refused) = self.lanes[lane].send(write) {
            refused.0.finish(Err(Rejection::Fenced));
        }
    }

    /// Returns `false` once the owner is fenced or closing.
    pub(crate) fn is_taking_changes(&self) -> bool {
        !self.lanes[PUBLISH_LANE].is_closed()
    }

    pub(crate) fn is_fenced(&self) -> bool {
        self.fenced.is_cancelled()
    }

    /// Refuses further changes, and waits for the changes that were accepted. Returns whether any locks may be left.
    pub(super) async fn drain(&self) -> bool {
        self.draining.cancel();
        self.tasks.wait().await;
        self.is_fenced() || self.locks.load(Ordering::SeqCst) != 0
    }
}
