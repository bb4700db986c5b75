//! An owner's set of lanes, and which change goes through which.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::lane::Lane;
use super::ticket::{Convoy, Errand, Member, Rejection, Ticket};
use super::witness::Witness;
use super::writer::Writer;
use crate::context::Context;
use crate::message::Change;
use crate::store::Version;
use crate::token::OwnerId;

const PUBLISH_LANE: usize = 0;
const SETTLE_LANE: usize = 1;
const FIRST_CLAIM_LANE: usize = 2;
/// etcd takes few locks in one transaction, so claims keep several in flight.
pub(crate) const CLAIM_LANES: usize = 3;
/// The publishing lane has a second node, for a second transaction in flight.
pub(super) const LANE_NODES: usize = FIRST_CLAIM_LANE + CLAIM_LANES + 1;

/// A registered owner's way in to its lanes.
pub(crate) struct Owner {
    pub id: OwnerId,
    lanes: Vec<mpsc::UnboundedSender<Member>>,
    claims: AtomicUsize,
    /// Locks taken less locks given up, as of the last commit.
    locks: Arc<AtomicI64>,
    /// Cancelled when the lanes are known to be gone.
    pub(super) fenced: CancellationToken,
    pub(super) witness: Arc<Witness>,
    draining: CancellationToken,
    tasks: TaskTracker,
}

impl Owner {
    /// `abort` drops the lanes wherever they are.
    pub(super) fn start(ctx: &Arc<Context>, id: OwnerId, versions: &[Version], abort: &CancellationToken) -> Self {
        let (fenced, draining, tasks) = (CancellationToken::new(), CancellationToken::new(), TaskTracker::new());
        let (locks, witness) = (Arc::new(AtomicI64::new(0)), Arc::<Witness>::default());
        let mut writers = (0..)
            .zip(versions)
            .map(|(number, &version)| Writer::new(ctx.clone(), id.lane(number), version, witness.clone()));
        let start = |lane| {
            let writers = writers.by_ref().take(if lane == PUBLISH_LANE { 2 } else { 1 }).collect();
            let (sender, lane) = Lane::new(ctx.clone(), writers, locks.clone(), fenced.clone());
            tasks.spawn(abort.clone().run_until_cancelled_owned(lane.run(draining.clone())));
            sender
        };
        let lanes = (0..FIRST_CLAIM_LANE + CLAIM_LANES).map(start).collect();
        tasks.close();
        Self { id, lanes, claims: AtomicUsize::new(0), locks, fenced, witness, draining, tasks }
    }

    /// Changes given to this commit in the order of the calls.
    pub(crate) fn publish(&self, change: Change, convoy: Option<Convoy>) -> Ticket {
        self.with_ticket(PUBLISH_LANE, change, convoy)
    }

    /// A change made on request to a message that this owner does not hold.
    pub(crate) fn amend(&self, change: Change) -> Ticket {
        self.with_ticket(SETTLE_LANE, change, None)
    }

    /// The lane tries until the change commits or cannot, and then tells `then`.
    pub(crate) fn settle(&self, change: Change, then: impl Errand + 'static) {
        self.send(SETTLE_LANE, Member::insistent(change, then));
    }

    pub(crate) fn claim(&self, change: Change) -> Ticket {
        self.with_ticket(FIRST_CLAIM_LANE + self.claims.fetch_add(1, Ordering::Relaxed) % CLAIM_LANES, change, None)
    }

    fn with_ticket(&self, lane: usize, change: Change, convoy: Option<Convoy>) -> Ticket {
        let (member, ticket) = Member::with_ticket(change, convoy);
        self.send(lane, member);
        ticket
    }

    fn send(&self, lane: usize, member: Member) {
        if let Err(refused) = self.lanes[lane].send(member) {
            refused.0.finish(Err(Rejection::Fenced));
        }
    }

    /// `false` once it is fenced or closing.
    pub(crate) fn is_taking_changes(&self) -> bool {
        !self.lanes[PUBLISH_LANE].is_closed()
    }

    pub(crate) fn is_fenced(&self) -> bool {
        self.fenced.is_cancelled()
    }

    /// Refuses further changes, and waits for those that were accepted. Returns whether any locks may be left.
    pub(super) async fn drain(&self) -> bool {
        self.draining.cancel();
        self.tasks.wait().await;
        self.is_fenced() || self.locks.load(Ordering::SeqCst) != 0
    }
}
