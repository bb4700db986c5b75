//! What a consumer does for its queue besides consuming.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::source::Source;
use crate::engine::Engine;
use crate::error::Result;
use crate::sync::Lock;
use crate::token::Generation;
use crate::upkeep::{ReapLimits, Reaper, Timetable};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// While a pass finds something to remove, the next follows soon, or digests could be made faster than they go.
const SWEEP_AGAIN: Duration = Duration::from_millis(100);
/// One poll in this many does a little of the sweeping, for queues that have no other consumers.
const POLLS_PER_SWEEP: u64 = 16;

pub(super) async fn run(source: Arc<Source>) {
    let (Engine { ctx, trimmer, .. }, queue) = (&*source.engine, source.queue());
    let mut timetable = timetable(&source.engine, queue);
    let sweep = async {
        // The first comes at once, for workers that never live for a minute.
        let (mut reaper, mut pause) = (Reaper::new(ctx, queue), Duration::ZERO);
        loop {
            let (is_first, is_routine) = (pause.is_zero(), pause == SWEEP_EVERY);
            sleep(std::mem::replace(&mut pause, SWEEP_EVERY)).await;
            if is_routine && source.rank() > 0 {
                continue;
            }
            trimmer.note_completions(queue);
            let _ = trimmer.note_some_unread(queue).await;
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
    tokio::join!(biased; timetable.run(|| source.rank()), sweep);
}

/// The same duties for a consumer that only glances. Returns whether more messages may be due.
pub(crate) async fn run_once(engine: &Engine, queue: Generation) -> Result<bool> {
    if engine.ctx.env.random().is_multiple_of(POLLS_PER_SWEEP) {
        engine.trimmer.note_completions(queue);
        engine.trimmer.note_some_unread(queue).await?;
        let limits = ReapLimits { max_time: Duration::from_millis(10), ..ReapLimits::default() };
        Reaper::new(&engine.ctx, queue).run_once(&engine.ctx, &limits).await?;
    }
    timetable(engine, queue).run_once().await
}

/// Returns whether more messages may be due.
pub(super) async fn promote_due(source: &Source) -> Result<bool> {
    let mut timetable = timetable(&source.engine, source.queue());
    let is_more_due = timetable.run_once().await?;
    source.selection.set_aside.locked().append(&mut timetable.unreadable);
    Ok(is_more_due)
}

fn timetable(engine: &Engine, queue: Generation) -> Timetable<'_> {
    Timetable::new(&engine.ctx, &engine.presence, &engine.trimmer, queue)
}
