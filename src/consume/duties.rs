//! What a consumer does for its queue besides consuming.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::source::Source;
use crate::engine::Engine;
use crate::error::Result;
use crate::layout::Log;
use crate::store::{Child, Freshness};
use crate::sync::Lock;
use crate::token::{Generation, Uid};
use crate::upkeep::{ReapLimits, Reaper, Ticker, Timetable, Usher};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// While a pass finds something to remove, the next follows soon, or digests could be made faster than they go.
const SWEEP_AGAIN: Duration = Duration::from_millis(100);
/// One poll in this many does a little of the sweeping, for queues that have no other consumers.
const POLLS_PER_SWEEP: u64 = 16;

/// What a queue has ever used. Whatever first uses one of these touches `wake`, so the others cost a consumer nothing.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Features {
    has_timed: bool,
    has_waiting: bool,
    has_cron: bool,
}

impl Features {
    /// From a listing of its directory.
    pub(super) fn of(queue: Generation, listing: &[Child]) -> Self {
        let has = |path: crate::store::Path| listing.iter().any(|child| child.name == path.split().1);
        Self {
            has_timed: Log::TIMED.into_iter().any(|log| has(queue.log(log))),
            has_waiting: has(queue.log(Log::Waiting)),
            has_cron: has(queue.crons()),
        }
    }
}

pub(super) async fn run(source: Arc<Source>) {
    let (Engine { ctx, trimmer, .. }, queue) = (&*source.engine, source.queue());
    let (helper, rank) = (source.engine.helper(queue), || source.rank());
    let once = async |has: fn(&Features) -> bool| source.features.subscribe().wait_for(has).await.is_ok();
    let promote = async {
        once(|features| features.has_timed).await;
        Timetable::new(helper).run(rank).await
    };
    let usher = async {
        once(|features| features.has_waiting).await;
        Usher::new(helper).run(rank).await
    };
    let tick = async {
        once(|features| features.has_cron).await;
        Ticker::new(helper).run(rank).await
    };
    let sweep = async {
        // The first comes at once, for workers that never live for a minute.
        let (mut reaper, mut pause) = (Reaper::new(ctx, queue), Duration::ZERO);
        loop {
            let (is_first, is_routine) = (pause.is_zero(), pause == SWEEP_EVERY);
            sleep(std::mem::replace(&mut pause, SWEEP_EVERY)).await;
            if is_routine && source.rank() > 0 {
                continue;
            }
            let _ = trimmer.note_sweep(queue).await;
            match reaper.run_once(ctx, &ReapLimits::default()).await {
                Ok(reaped) if reaped.expired + reaped.orphaned > 0 => {
                    tracing::debug!(queue = ?source.selection.name, ?reaped, "reaped digests");
                    pause = SWEEP_AGAIN;
                }
                // It began part of the way through.
                Ok(reaped) if is_first && reaped.is_finished => pause = SWEEP_AGAIN,
                Ok(_) => {}
                Err(error) => tracing::debug!(%error, "could not reap digests"),
            }
        }
    };
    tokio::join!(biased; promote, usher, tick, sweep);
}

/// The same duties for a consumer that only glances. Returns whether more messages may be due.
pub(crate) async fn run_once(engine: &Engine, queue: Generation) -> Result<bool> {
    if engine.ctx.env.random().is_multiple_of(POLLS_PER_SWEEP) {
        engine.trimmer.note_sweep(queue).await?;
        let limits = ReapLimits { max_time: Duration::from_millis(10), ..ReapLimits::default() };
        Reaper::new(&engine.ctx, queue).run_once(&engine.ctx, &limits).await?;
    }
    Ok(make_ready(engine, queue).await?.0)
}

/// Returns whether more messages may be about to be ready.
pub(super) async fn catch_up(source: &Source) -> Result<bool> {
    let (is_more, mut unreadable) = make_ready(&source.engine, source.queue()).await?;
    source.selection.set_aside.locked().append(&mut unreadable);
    Ok(is_more)
}

/// Also returns the due messages that cannot be read.
async fn make_ready(engine: &Engine, queue: Generation) -> Result<(bool, BTreeSet<Uid>)> {
    let features = Features::of(queue, &engine.ctx.store.list(&queue.dir(), Freshness::Monotonic).await?);
    let (helper, mut timetable) = (engine.helper(queue), Timetable::new(engine.helper(queue)));
    if features.has_cron {
        Ticker::new(helper).run_once().await?;
    }
    let has_ushered = features.has_waiting && Usher::new(helper).run_once().await?;
    let is_more_due = features.has_timed && timetable.run_once().await?;
    Ok((has_ushered || is_more_due, timetable.unreadable))
}
