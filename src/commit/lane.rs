//! A lane's loop. A lane has one transaction in flight on each of its nodes, and whatever is waiting when that transaction
//! ends goes in the next. So a lone request is sent at once, and the batches grow with the load.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::future::{BoxFuture, OptionFuture};
use futures::stream::FuturesOrdered;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::batch::BatchPlan;
use super::conflict::{self, Evidence};
use super::large_settles;
use super::state::{LaneState, LaneStep, Remedy, Resume, Tails};
use super::ticket::{PendingWrite, Rejection};
use super::writer::{Conclusion, Reply, Writer};
use crate::base::{ErrorKind, Result};
use crate::context::Context;
use crate::log::Tail;
use crate::message::Row;
use crate::store::Op;

/// How long a few acks may wait, after the last transaction, for more to join them.
const LINGER: Duration = Duration::from_millis(8);
/// How long a lane waits for more work before it counts as quiet.
const QUIET_AFTER: Duration = Duration::from_millis(100);
/// The longest pause between a quiet lane's attempts to fold its counts.
const LONGEST_FOLD_PAUSE: Duration = Duration::from_secs(4);

type Replies = FuturesOrdered<BoxFuture<'static, Reply>>;

/// The task that commits the write requests sent to one lane.
pub(crate) struct Lane {
    ctx: Arc<Context>,
    state: LaneState,
    /// One writer for each of the lane's nodes.
    writers: Vec<Writer>,
    incoming: mpsc::UnboundedReceiver<PendingWrite>,
    /// How many locks the owner holds, as of the last commit of any of its lanes.
    locks: Arc<AtomicI64>,
    fenced: CancellationToken,
    /// The connection on which the store was last known not to have been rolled back.
    trusted_link: u64,
    /// Whether the lane has warned, since it was last idle, that a large settle is waiting for space.
    has_warned_of_space: bool,
}

/// A transaction that has been sent and not yet concluded.
struct InFlight {
    writer: usize,
    plan: BatchPlan,
}

impl Lane {
    /// The lane cancels `fenced` when it finds its node gone, and stops when anything else cancels `fenced`.
    pub(crate) fn new(
        ctx: Arc<Context>,
        writers: Vec<Writer>,
        locks: Arc<AtomicI64>,
        fenced: CancellationToken,
    ) -> (mpsc::UnboundedSender<PendingWrite>, Self) {
        let (sender, incoming) = mpsc::unbounded_channel();
        let (state, trusted_link) = (LaneState::new(ctx.clone()), ctx.link());
        (sender, Self { ctx, state, writers, incoming, locks, fenced, trusted_link, has_warned_of_space: false })
    }

    /// Once `draining` is cancelled, the lane takes no more requests, and ends when it has answered the requests that it
    /// holds.
    pub(crate) async fn run(mut self, draining: CancellationToken) {
        let mut backoff = None;
        while self.wait_for_requests(&draining).await.is_continue() {
            let Err(error) = self.step().await else {
                backoff = None;
                self.linger().await;
                continue;
            };
            if self.state.failed(&error, draining.is_cancelled()) == Resume::AfterBackoff {
                let is_stuck =
                    !error.is_transient() && error.kind() != ErrorKind::StoreFull && self.state.first().is_some();
                if is_stuck && backoff.is_none() {
                    tracing::error!(%error, "cannot settle a message; trying again");
                }
                backoff.get_or_insert_with(|| self.ctx.env.backoff()).wait().await;
            }
        }
        self.incoming.close();
        self.receive();
        self.state.refuse_all(&Rejection::Fenced);
    }

    /// Commits waiting requests for as long as all goes well, or does one thing that must come before the next commit.
    async fn step(&mut self) -> Result<()> {
        if self.ctx.link() != self.trusted_link {
            return self.look_for_rollback().await;
        }
        match self.state.next_step(self.writers.iter().map(|writer| &writer.lane_counts)) {
            LaneStep::Idle => Ok(()),
            LaneStep::Fold(writer) => self.fold(writer).await,
            LaneStep::OpenTail(key @ (queue, log)) => {
                self.state.tail_opened(key, Tail::open(&*self.ctx.store, queue, log).await)
            }
            LaneStep::Send => {
                self.await_space().await?;
                self.send_batches().await
            }
        }
    }

    /// Sends a batch, and keeps a second batch (the *follower*) in flight behind it for as long as the load calls for
    /// that.
    async fn send_batches(&mut self) -> Result<()> {
        let mut replies = Replies::new();
        let mut next = self.send(0, None, &Tails::new(), &mut replies);
        while let Some(first) = next {
            next = self.send_follower(&first, &mut replies);
            let Some(reply) = replies.next().await else { break };
            // If the first transaction has failed, the follower is concluded first. Resolving a lost reply changes the
            // version of the first transaction's node, which would let the follower commit.
            if let Some(follower) = next.take_if(|_| reply.is_err()) {
                let Some(reply) = replies.next().await else { break };
                match self.conclude(&follower, reply).await {
                    Conclusion::Conflict | Conclusion::NotApplied(_) => _ = self.state.put_back(follower.plan.writes),
                    conclusion => self.act_on(conclusion, follower, true).await?,
                }
            }
            let conclusion = self.conclude(&first, reply).await;
            self.act_on(conclusion, first, next.is_some()).await?;
            self.receive();
        }
        Ok(())
    }

    /// Sends as many waiting requests as fit one transaction. For a follower, `condition` checks that the transaction
    /// ahead has committed.
    fn send(&mut self, writer: usize, condition: Option<Op>, ahead: &Tails, replies: &mut Replies) -> Option<InFlight> {
        let has_space = |write: &PendingWrite| large_settles::take_space(&self.ctx, write);
        let (mut ops, plan) = self.state.next_batch(&self.writers[writer].lane_counts, ahead, has_space)?;
        self.ctx.meters.batch_size.record(plan.writes.len() as f64);
        ops.splice(..0, condition);
        let then_read = plan.writes.iter().flat_map(|(write, _)| &write.request.then_read).cloned().collect();
        replies.push_back(self.writers[writer].send(ops, then_read, &plan.lane_counts));
        Some(InFlight { writer, plan })
    }

    /// Sends a follower, which can commit only after `ahead`. This needs a second lane node, and a store whose versions
    /// can be predicted.
    fn send_follower(&mut self, ahead: &InFlight, replies: &mut Replies) -> Option<InFlight> {
        let other = (0..self.writers.len()).find(|&writer| writer != ahead.writer)?;
        let condition = self.writers[ahead.writer].sent_has_committed()?;
        let tails = self.state.tails_for_follower(&ahead.plan)?;
        self.send(other, Some(condition), &tails, replies)
            .inspect(|_| tracing::trace!("sent a second transaction behind the first"))
    }

    async fn conclude(&mut self, sent: &InFlight, reply: Reply) -> Conclusion {
        self.writers[sent.writer].conclude(reply, sent.plan.lane_counts.clone()).await
    }

    async fn act_on(
        &mut self,
        conclusion: Conclusion,
        InFlight { writer, plan }: InFlight,
        is_followed: bool,
    ) -> Result<()> {
        match conclusion {
            Conclusion::Committed { number, details } => {
                let changes = plan.writes.iter().flat_map(|(write, _)| &write.request.changes);
                self.locks.fetch_add(changes.map(|change| change.tally().count(Row::Locks)).sum(), Ordering::SeqCst);
                self.receive();
                for full in self.state.committed(plan, number, details, is_followed) {
                    let ops = Vec::from_iter(full.roll().0.into_iter().chain([Op::exists(full.bucket.queue.wake())]));
                    // If this fails, whoever appends next sees that the bucket is full.
                    let _ = self.ctx.store.commit(&ops).await;
                }
                Ok(())
            }
            Conclusion::Conflict => self.resolve_conflict(writer, plan).await,
            Conclusion::NotApplied(error) => self.state.not_applied(plan, error),
            Conclusion::FencedInDoubt => {
                self.fenced.cancel();
                let rejection =
                    Rejection::unknown("the store's reply was lost, and this client was then given up for dead");
                plan.writes.into_iter().for_each(|(write, _)| write.finish(Err(rejection.clone())));
                Ok(())
            }
        }
    }

    async fn resolve_conflict(&mut self, writer: usize, plan: BatchPlan) -> Result<()> {
        let (conflicted, mut paths) = self.state.conflicted(plan);
        let (store, writer) = (&*self.ctx.store, &self.writers[writer]);
        paths.insert(writer.path.clone());
        let evidence = Evidence::read(store, paths).await?;
        if !writer.owns(evidence.node(&writer.path)) {
            self.fenced.cancel();
            return Ok(());
        }
        let Remedy { missing_dirs, is_explained } = self.state.diagnose(&conflicted, &evidence);
        if !conflict::make_dirs(store, missing_dirs).await?.is_committed() || !is_explained {
            self.state.strike(&conflicted);
        }
        Ok(())
    }

    /// If the first request is a large settle, checks that the store has space for it, or lets other requests go first.
    async fn await_space(&mut self) -> Result<()> {
        let Some(first) = self.state.first() else { return Ok(()) };
        match large_settles::await_space(&self.ctx, first).await {
            Err(error) if error.kind() == ErrorKind::StoreFull => {
                if !std::mem::replace(&mut self.has_warned_of_space, true) {
                    tracing::warn!(%error, "a message with a large result or error cannot be settled until the store has space");
                }
                if self.state.let_small_requests_pass() { Ok(()) } else { Err(error) }
            }
            outcome => outcome,
        }
    }

    /// Checks whether the store has been restored from a backup. This must come before any commit on a new connection. A
    /// restore may have left this lane's node as it was, and undone the claim that one of the lane's settles relies on. A
    /// commit would also overwrite the evidence of the restore.
    async fn look_for_rollback(&mut self) -> Result<()> {
        let link = self.ctx.link();
        if self.writers[0].rollback_detector.finds_lane_undone(&*self.ctx.store).await? {
            self.fenced.cancel();
        }
        self.trusted_link = link;
        Ok(())
    }

    fn receive(&mut self) {
        while let Ok(write) = self.incoming.try_recv() {
            self.state.push(write);
        }
    }

    async fn linger(&mut self) {
        let mut time_is_up = std::pin::pin!(sleep(LINGER));
        while self.state.should_linger() {
            tokio::select! {
                biased;
                () = &mut time_is_up => return,
                Some(write) = self.incoming.recv() => self.state.push(write),
            }
        }
    }

    /// Waits until there is something to commit, and breaks if there never will be.
    async fn wait_for_requests(&mut self, draining: &CancellationToken) -> ControlFlow<()> {
        let mut fold_pause = self.has_counts().then_some(QUIET_AFTER);
        while !self.fenced.is_cancelled() {
            if draining.is_cancelled() {
                self.incoming.close();
            }
            self.receive();
            if self.state.first().is_some() {
                return ControlFlow::Continue(());
            }
            self.has_warned_of_space = false;
            tokio::select! {
                biased;
                write = self.incoming.recv() => match write {
                    Some(write) => self.state.push(write),
                    None => break,
                },
                () = self.fenced.cancelled() => {}
                () = draining.cancelled(), if !self.incoming.is_closed() => {}
                Some(()) = OptionFuture::from(fold_pause.map(sleep)) => {
                    let is_done = self.fold_if_crowded().await.is_ok_and(|flow| flow.is_break());
                    // Lanes that fold at the same time conflict over the totals, so each pause grows by a random factor.
                    let growth = 1.0 + (self.ctx.env.random() % 100) as f64 / 50.0;
                    fold_pause = fold_pause.filter(|_| !is_done).map(|pause| pause.min(LONGEST_FOLD_PAUSE / 3).mul_f64(growth));
                }
            }
        }
        ControlFlow::Break(())
    }

    fn has_counts(&self) -> bool {
        self.writers.iter().any(|writer| !writer.lane_counts.is_empty())
    }

    /// Counting a queue reads every lane that has counts. So when there are many such lanes, a lane that has gone quiet
    /// folds its counts into the totals. Breaks if there is no need to try again.
    async fn fold_if_crowded(&mut self) -> Result<ControlFlow<()>> {
        if !self.has_counts() || !self.ctx.crowd.has_many_open_lanes(&*self.ctx.store).await? {
            return Ok(ControlFlow::Break(()));
        }
        if self.ctx.link() != self.trusted_link {
            return self.look_for_rollback().await.map(ControlFlow::Continue);
        }
        tracing::trace!("a quiet lane folds its counts");
        for writer in 0..self.writers.len() {
            if !self.writers[writer].lane_counts.is_empty() {
                self.fold(writer).await?;
            }
        }
        Ok(if self.has_counts() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    }

    /// Moves a writer's counts into the queues' totals.
    async fn fold(&mut self, writer: usize) -> Result<()> {
        match self.writers[writer].fold().await? {
            Conclusion::Committed { .. } => {}
            Conclusion::Conflict => self.resolve_conflict(writer, BatchPlan::default()).await?,
            Conclusion::NotApplied(error) => return Err(error),
            Conclusion::FencedInDoubt => self.fenced.cancel(),
        }
        Ok(())
    }
}
