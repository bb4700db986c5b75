//! What a consumer does for its queue besides consuming.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::source::Source;
use crate::audit::reseal;
use crate::context::LOOK_ANYWAY;
use crate::engine::Engine;
use crate::error::Result;
use crate::layout::Log;
use crate::rules::{Notices, Rules};
use crate::store::{Child, Freshness, Session};
use crate::sync::Lock;
use crate::token::{Generation, Uid};
use crate::upkeep::{Expirer, Helper, ReapLimits, Reaper, Setbacks, Ticker, Timetable, Usher};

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
    has_expiring_turns: bool,
    /// Whether it has been cleared under etcd's alarm, and not repaired since.
    is_unsealed: bool,
}

impl Features {
    /// From a listing of its directory, and its notices.
    pub(super) fn of(queue: Generation, listing: &[Child], notices: &Notices) -> Self {
        let has = |path: crate::store::Path| listing.iter().any(|child| child.name == path.split().1);
        Self {
            has_timed: Log::TIMED.into_iter().any(|log| has(queue.log(log))),
            has_waiting: has(queue.log(Log::Waiting)),
            has_cron: has(queue.crons()),
            has_expiring_turns: notices.has_expiring_turns,
            is_unsealed: has(queue.wake()) && !has(queue.seal()),
        }
    }
}

/// They start over on each new connection, since what they remember may be from after a backup that has been restored.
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
    let (Engine { ctx, trimmer, .. }, queue) = (&*source.engine, source.queue());
    let (helper, rank) = (source.engine.helper(queue), || source.rank());
    let once = async |has: fn(&Features) -> bool| source.features.subscribe().wait_for(has).await.is_ok();
    let setbacks = |duty| Setbacks::new(ctx, duty, Some(&source.selection.name));
    let promote = async {
        once(|features| features.has_timed).await;
        Timetable::new(helper).run(rank, setbacks("make due messages ready")).await
    };
    let usher = async {
        once(|features| features.has_waiting).await;
        Usher::new(helper).run(rank, setbacks("let waiting messages move on")).await
    };
    let tick = async {
        once(|features| features.has_cron).await;
        Ticker::new(helper).run(rank, setbacks("publish the ticks of schedules")).await
    };
    let expire = async {
        once(|features| features.has_expiring_turns).await;
        Expirer::new(helper).run(rank, setbacks("free the keys of expired messages")).await
    };
    let repair = async {
        let mut setbacks = setbacks("repair the queue after etcd's alarm");
        while once(|features| features.is_unsealed).await {
            setbacks.note(repair_if_unsealed(source).await).await;
            sleep(LOOK_ANYWAY).await;
        }
    };
    let sweep = async {
        // The first comes at once, for workers that never live for a minute.
        let (mut reaper, mut pause) = (Reaper::new(ctx, queue), Duration::ZERO);
        let mut setbacks = setbacks("tidy the queue");
        loop {
            let (is_first, is_routine) = (pause.is_zero(), pause == SWEEP_EVERY);
            sleep(std::mem::replace(&mut pause, SWEEP_EVERY)).await;
            if is_routine && source.rank() > 0 {
                continue;
            }
            let (noted, reaped) = (trimmer.note_sweep(queue).await, reaper.run_once(ctx, &ReapLimits::default()).await);
            match setbacks.note(noted.and(reaped)).await {
                Some(reaped) if reaped.expired + reaped.orphaned > 0 => {
                    tracing::debug!(queue = ?source.selection.name, ?reaped, "reaped digests");
                    pause = SWEEP_AGAIN;
                }
                // It began part of the way through.
                Some(reaped) if is_first && reaped.is_finished => pause = SWEEP_AGAIN,
                _ => {}
            }
        }
    };
    tokio::join!(biased; promote, usher, tick, expire, repair, sweep);
}

/// Messages that were cleared under etcd's alarm have not let those go on that waited for them.
async fn repair_if_unsealed(source: &Source) -> Result<()> {
    let (ctx, queue) = (&source.engine.ctx, source.queue());
    let ([Some(_), None], []) = ctx.store.view([queue.wake(), queue.seal()], [], Freshness::Monotonic).await? else {
        return Ok(());
    };
    ctx.room_to_claim.open(&*ctx.store).await?;
    reseal(ctx, &source.selection.name, queue).await
}

/// The same duties, for a consumer that only glances or is about to end.
pub(crate) struct Glance<'a> {
    helper: Helper<'a>,
    features: Features,
    is_more_coming: bool,
    /// Due messages that cannot be read.
    unreadable: BTreeSet<Uid>,
}

impl<'a> Glance<'a> {
    pub(crate) async fn with_sweeping(engine: &'a Engine, queue: Generation) -> Result<Self> {
        if engine.ctx.env.random().is_multiple_of(POLLS_PER_SWEEP) {
            engine.trimmer.note_sweep(queue).await?;
            let limits = ReapLimits { max_time: Duration::from_millis(10), ..ReapLimits::default() };
            Reaper::new(&engine.ctx, queue).run_once(&engine.ctx, &limits).await?;
        }
        Self::make_ready(engine.helper(queue)).await
    }

    async fn make_ready(helper: Helper<'a>) -> Result<Self> {
        let Helper { ctx, queue, .. } = helper;
        let ([settings], [listing]) = ctx.store.view([queue.settings()], [queue.dir()], Freshness::Monotonic).await?;
        let rules = settings.and_then(|node| Rules::decode(queue, &node).ok()).unwrap_or_default();
        let (features, mut timetable) = (Features::of(queue, &listing, &rules.notices), Timetable::new(helper));
        if features.has_cron {
            Ticker::new(helper).run_once().await?;
        }
        let has_ushered = features.has_waiting && Usher::new(helper).run_once().await?;
        let is_more_due = features.has_timed && timetable.run_once().await?;
        Ok(Self { helper, features, is_more_coming: has_ushered || is_more_due, unreadable: timetable.unreadable })
    }

    /// For when nothing is ready. Looking for expired messages lists the backlog, so it is left until then.
    pub(crate) async fn is_worth_repeating(&self) -> Result<bool> {
        Ok(self.is_more_coming || self.features.has_expiring_turns && Expirer::new(self.helper).run_once().await?)
    }
}

/// Returns whether more messages may be about to be ready.
pub(super) async fn catch_up(source: &Source) -> Result<bool> {
    if source.features.borrow().is_unsealed {
        repair_if_unsealed(source).await?;
    }
    let mut glance = Glance::make_ready(source.engine.helper(source.queue())).await?;
    source.selection.set_aside.locked().append(&mut glance.unreadable);
    glance.is_worth_repeating().await
}
