//! The background duties that a consumer performs for its queue.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::features::Features;
use super::source::Source;
use crate::audit::reseal;
use crate::base::{MutexExt, Result};
use crate::context::LOOK_ANYWAY;
use crate::engine::Engine;
use crate::maintenance::{
    DueScheduler, Duty, DutyPass, Expirer, QueueContext, ReapLimits, Reaper, Retrier, WaitScheduler,
};
use crate::publish::Ticker;
use crate::schema::{QueueControl, QueueId, Uid};
use crate::store::{Freshness, Session};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// While a pass finds digests to remove, the next pass follows this soon. Otherwise digests could be made faster than they
/// are removed.
const SWEEP_AGAIN: Duration = Duration::from_millis(100);
/// One poll in this many does a little of the sweeping, for queues that have no other consumers.
const POLLS_PER_SWEEP: u64 = 16;

/// Runs all the duties. They start over on each new connection, because a restore from a backup may have undone what they
/// remember.
pub(super) async fn run(source: Arc<Source>) {
    let mut session = source.store().session();
    while let Ok(link) = session.wait_for(|session| session.trouble.is_none()).await.map(|session| session.link) {
        tokio::select! {
            biased;
            () = Session::link_changed(session.clone(), link) => {}
            () = run_all(&source) => {}
        }
    }
}

async fn run_all(source: &Source) {
    let queue_ctx = source.engine.queue_ctx(source.queue());
    tokio::join!(
        biased;
        run_once_needed(source, |features| features.has_timed, DueScheduler::new(queue_ctx)),
        run_once_needed(source, |features| features.has_waiting, WaitScheduler::new(queue_ctx)),
        run_once_needed(source, |features| features.has_cron, Ticker::new(queue_ctx)),
        run_once_needed(source, |features| features.has_expiring_turns, Expirer::new(queue_ctx)),
        keep_repairing(source),
        keep_tidying(source),
    );
}

/// Starts `duty` when the queue first uses the feature that needs it.
async fn run_once_needed(source: &Source, is_needed: fn(&Features) -> bool, duty: impl Duty) {
    let _ = source.features.subscribe().wait_for(is_needed).await;
    source.rank.perform(duty, &source.engine.ctx, &source.selection.name).await;
}

async fn keep_repairing(source: &Source) {
    let mut retrier =
        Retrier::new(&source.engine.ctx, "repair the queue after etcd's alarm", Some(&source.selection.name));
    while source.features.subscribe().wait_for(|features| features.is_unsealed).await.is_ok() {
        retrier.note(repair_if_unsealed(source).await).await;
        sleep(LOOK_ANYWAY).await;
    }
}

/// Removes stale digests, and has the janitor do any chores that a dead client may have left undone. Only the consumer of
/// the first rank does this. Its first pass comes as soon as it has that rank, for the sake of workers that live for less
/// than a minute.
async fn keep_tidying(source: &Source) {
    let (Engine { ctx, chores, .. }, queue) = (&*source.engine, source.queue());
    let (mut reaper, mut pause) = (Reaper::new(ctx, queue), Duration::ZERO);
    let mut retrier = Retrier::new(ctx, "tidy the queue", Some(&source.selection.name));

    loop {
        let (is_first_pass, is_unfinished) = (pause.is_zero(), pause == SWEEP_AGAIN);
        sleep(std::mem::replace(&mut pause, SWEEP_EVERY)).await;
        if !is_unfinished {
            source.rank.until_first().await;
        }
        let (chores_added, reaped) = (chores.add_all(queue).await, reaper.run_once(ctx, &ReapLimits::default()).await);
        match retrier.note(chores_added.and(reaped)).await {
            Some(reaped) if reaped.expired + reaped.orphaned > 0 => {
                tracing::debug!(queue = ?source.selection.name, ?reaped, "reaped digests");
                pause = SWEEP_AGAIN;
            }
            // The first pass began at a random shard, so it has not seen the shards before that one.
            Some(reaped) if is_first_pass && reaped.is_finished => pause = SWEEP_AGAIN,
            _ => {}
        }
    }
}

/// Repairs a queue that was cleared under etcd's alarm. Until then, messages that waited for the cleared messages stay
/// waiting.
async fn repair_if_unsealed(source: &Source) -> Result<()> {
    let (ctx, queue) = (&source.engine.ctx, source.queue());
    let ([Some(_), None], []) = ctx.store.view([queue.wake(), queue.seal()], [], Freshness::Monotonic).await? else {
        return Ok(());
    };
    ctx.space_to_claim.open(&*ctx.store).await?;
    reseal(ctx, &source.selection.name, queue).await
}

/// A single pass of the duties, for a consumer that only polls or is about to end.
pub(crate) struct SinglePass<'a> {
    queue_ctx: QueueContext<'a>,
    features: Features,
    is_more_coming: bool,
    /// Due messages that cannot be read.
    unreadable: BTreeSet<Uid>,
}

impl<'a> SinglePass<'a> {
    pub(crate) async fn with_sweeping(engine: &'a Engine, queue: QueueId) -> Result<Self> {
        if engine.ctx.env.random().is_multiple_of(POLLS_PER_SWEEP) {
            engine.chores.add_all(queue).await?;
            let limits = ReapLimits { max_time: Duration::from_millis(10), ..ReapLimits::default() };
            Reaper::new(&engine.ctx, queue).run_once(&engine.ctx, &limits).await?;
        }
        Self::make_ready(engine.queue_ctx(queue)).await
    }

    async fn make_ready(queue_ctx: QueueContext<'a>) -> Result<Self> {
        let QueueContext { ctx, queue, .. } = queue_ctx;
        let ([settings], [listing]) = ctx.store.view([queue.settings()], [queue.dir()], Freshness::Monotonic).await?;
        let control = settings.and_then(|node| QueueControl::decode(queue, &node).ok()).unwrap_or_default();
        let (features, mut due_scheduler) =
            (Features::of(queue, &listing, &control.notices), DueScheduler::new(queue_ctx));
        if features.has_cron {
            Ticker::new(queue_ctx).run_once().await?;
        }
        let has_moved_waiting =
            features.has_waiting && WaitScheduler::new(queue_ctx).run_once().await? == DutyPass::FoundWork;
        let is_more_due = features.has_timed && due_scheduler.run_once().await? == DutyPass::FoundWork;
        Ok(Self {
            queue_ctx,
            features,
            is_more_coming: has_moved_waiting || is_more_due,
            unreadable: due_scheduler.unreadable,
        })
    }

    /// Whether another pass may make more messages ready. Call this when nothing is ready: it looks for expired messages,
    /// which lists the backlog.
    pub(crate) async fn is_worth_repeating(&self) -> Result<bool> {
        Ok(self.is_more_coming
            || self.features.has_expiring_turns
                && Expirer::new(self.queue_ctx).run_once().await? == DutyPass::FoundWork)
    }
}

/// Makes one pass of each duty. `FoundWork` means that more messages may be about to be ready.
pub(super) async fn catch_up(source: &Source) -> Result<DutyPass> {
    if source.features.borrow().is_unsealed {
        repair_if_unsealed(source).await?;
    }
    let mut single_pass = SinglePass::make_ready(source.engine.queue_ctx(source.queue())).await?;
    source.selection.set_aside.locked().append(&mut single_pass.unreadable);
    single_pass.is_worth_repeating().await.map(DutyPass::found_work_if)
}
