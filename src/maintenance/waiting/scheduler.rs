//! The wait scheduler, which ends the wait of messages whose turn on their key has come, or whose parents have ended.
//!
//! Publishers only append to the waiting log, and settles only add finished events, so neither can conflict. The
//! scheduler puts [new arrivals](super::arrivals) in [wait lists](super::lists), and advances those lists as it reads the
//! finished events.
//!
//! Each round is one transaction. It is conditional on the `ends` node, called the *guard* here, which every other change
//! to a waiting message touches. So any client may run the scheduler, and several may try at once.

use std::time::Duration;

use bytes::Bytes;
use futures::future::select_all;
use tokio::time::{sleep, timeout};

use super::arrivals::Arrivals;
use super::lists::WaitLists;
use super::round::WaitRound;
use super::{children, turns};
use crate::base::Result;
use crate::commit::Rejection;
use crate::context::LOOK_ANYWAY;
use crate::log::open_bucket;
use crate::maintenance::duty::{Duty, DutyPass, QueueContext, Rank};
use crate::message::{Change, FinishedEvents};
use crate::schema::codec;
use crate::schema::layout::{Log, Place};
use crate::store::{Child, Freshness, Node, Op, Path, Target, Watch};

/// How much longer each consumer waits than the consumer ranked before it, for at most three ranks.
const RANK_LAG: Duration = Duration::from_millis(100);
const EVENT_NODES_PER_READ: usize = 32;
const EVENT_NODES_AT_ONCE: usize = 256;

pub(crate) struct WaitScheduler<'a> {
    queue_ctx: QueueContext<'a>,
    /// The guard's commit number for which `wait_lists` and `arrivals` are valid. `None` if they must be read again.
    known_at: Option<u64>,
    wait_lists: WaitLists,
    arrivals: Arrivals,
    /// About how many messages a round can admit, and so should read.
    batch_size: usize,
    /// Whether the last round only skipped messages that were removed, and has more of them to skip.
    pub is_skipping: bool,
}

impl Duty for WaitScheduler<'_> {
    const WHAT: &'static str = "let waiting messages move on";

    /// A consumer that is not ranked first steps in only if no other consumer has made a round during its lag.
    async fn work_and_wait(&mut self, rank: &Rank) -> Result<()> {
        let QueueContext { ctx, queue, .. } = self.queue_ctx;
        if !rank.is_first() {
            let before = ctx.store.read(&queue.finished_events(), Freshness::Monotonic).await?;
            sleep(rank.lag(RANK_LAG)).await;
            if ctx.store.read(&queue.finished_events(), Freshness::Monotonic).await? != before {
                return Ok(());
            }
        }
        if self.catch_up(rank).await? == DutyPass::Idle {
            let watches = self.watch_for_work().await?;
            if self.catch_up(rank).await? == DutyPass::Idle {
                let _ = timeout(LOOK_ANYWAY, select_all(watches)).await;
            }
        }
        Ok(())
    }
}

impl<'a> WaitScheduler<'a> {
    pub(crate) fn new(queue_ctx: QueueContext<'a>) -> Self {
        Self {
            queue_ctx,
            known_at: None,
            wait_lists: WaitLists::new(queue_ctx.queue),
            arrivals: Arrivals::default(),
            batch_size: 256,
            is_skipping: false,
        }
    }

    /// Makes rounds until there is nothing to do. It stops early if it loses a race to a consumer that is ranked before it.
    async fn catch_up(&mut self, rank: &Rank) -> Result<DutyPass> {
        while self.run_once().await? == DutyPass::FoundWork {
            if self.known_at.is_none() && !rank.is_first() {
                return Ok(DutyPass::FoundWork);
            }
        }
        Ok(DutyPass::Idle)
    }

    /// Watches for new finished events, for new messages in the waiting log, and for that log's open bucket to close.
    async fn watch_for_work(&self) -> Result<Vec<Watch>> {
        let QueueContext { ctx, queue, .. } = self.queue_ctx;
        let (store, log) = (&ctx.store, queue.log(Log::Waiting));
        let (new_events, roll) = tokio::try_join!(
            biased;
            store.watch(Target::Additions(queue.finished_events())),
            store.watch(Target::Node(log.clone()))
        )?;
        let mut watches = vec![new_events, roll];
        if let Some(Ok(bucket)) = store.read(&log, Freshness::Monotonic).await?.map(|head| open_bucket(&log, &head)) {
            watches.push(
                store.watch(Target::Additions(queue.bucket(Place { log: Log::Waiting, bucket }).messages)).await?,
            );
        }
        Ok(watches)
    }

    /// Makes one round.
    pub(crate) async fn run_once(&mut self) -> Result<DutyPass> {
        let QueueContext { ctx, queue, .. } = self.queue_ctx;
        let nodes = [queue.finished_events(), queue.wait_lists(), queue.wake()];
        let ([Some(guard), Some(cursor), Some(_)], [event_nodes]) =
            ctx.store.view(nodes, [queue.finished_events()], Freshness::Monotonic).await?
        else {
            return Ok(DutyPass::Idle);
        };
        if self.known_at.take() != Some(guard.commit) {
            (self.wait_lists, self.arrivals) = (WaitLists::new(queue), Arrivals::from(&queue.wait_lists(), &cursor));
        }
        let mut round = WaitRound::new(ctx);
        self.take_finished_events(&event_nodes, &mut round).await?;
        let cursor = self.arrivals.enlist(self.queue_ctx, &mut self.wait_lists, &mut round).await?;
        if round.ops.is_empty() && cursor.is_none() {
            self.known_at = Some(guard.commit);
            return Ok(DutyPass::Idle);
        }
        self.wait_lists.load_for(&*ctx.store, &round.work.events).await?;
        children::take_from_finished_parents(&mut self.wait_lists, &mut round);
        children::review(self.queue_ctx, &mut self.wait_lists, &mut round).await?;
        turns::give_turns(self.queue_ctx, &mut self.wait_lists, &mut round, &mut self.batch_size).await?;

        self.commit(round, guard, cursor).await.map(|()| DutyPass::FoundWork)
    }

    /// Commits the round, on condition that `guard` is still as it was read. `cursor` says how far the waiting log has
    /// been sorted into wait lists.
    async fn commit(&mut self, round: WaitRound<'_>, guard: Node, cursor: Option<Bytes>) -> Result<()> {
        let (QueueContext { ctx, queue, presence, .. }, WaitRound { mut ops, moves: mut request, work, buried, .. }) =
            (self.queue_ctx, round);
        self.is_skipping = request.changes().is_empty() && !work.events.is_empty();
        ops.push(Op::Update { path: queue.finished_events(), data: guard.data, version: Some(guard.version) });
        ops.extend(cursor.map(|data| Op::WriteOwned { path: queue.wait_lists(), data, is_new: false }));
        ops.extend(self.wait_lists.flush().into_iter().chain(work.write(queue, &*ctx.env)));
        request.merge(Change::of_ops(queue, ops).making_dirs());
        let steps: usize = request.changes().iter().map(|change| change.ops().len()).sum();
        ctx.take_space_to_move(steps / 2, request.changes().iter().map(Change::stored_bytes).sum()).await?;
        match presence.owner().await?.publish(request, None).outcome().await {
            Ok(applied) => {
                self.known_at = Some(applied.commit);
                buried.iter().for_each(|(id, reason)| tracing::warn!(%id, reason, "a message is dead"));
            }
            Err(Rejection::Failed(error)) => return Err(error),
            Err(_) => tracing::trace!("lost a race to run the wait scheduler"),
        }
        Ok(())
    }

    /// Reads the listed nodes of finished events into the round, which will delete them. A node that cannot be read
    /// stays, and does not hold up the others.
    async fn take_finished_events(&self, listing: &[Child], round: &mut WaitRound<'_>) -> Result<()> {
        let QueueContext { ctx, queue, .. } = self.queue_ctx;
        for children in listing.chunks(EVENT_NODES_PER_READ) {
            let paths: Vec<Path> = children.iter().map(|child| queue.finished_events().join(&child.name)).collect();
            for (path, node) in paths.iter().zip(ctx.store.read_all(&paths, Freshness::Monotonic).await?) {
                let finished = node
                    .filter(|_| !round.has_enough_work())
                    .and_then(|node| codec::or_report(codec::decode::<FinishedEvents>(path, &node)));
                let Some(FinishedEvents { events, dependents }) = finished else { continue };
                round.work.events.extend(events);
                round.work.dependents.extend(dependents);
                let delete = Op::DeleteOwned { path: path.clone() };
                round.size.0.add_op(&delete);
                round.ops.push(delete);
            }
            if round.has_enough_work() || round.ops.len() >= EVENT_NODES_AT_ONCE {
                break;
            }
        }
        Ok(())
    }
}
