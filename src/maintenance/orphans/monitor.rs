//! The orphan monitor, which waits out the grace of each owner that has lost its session, and then recovers the owner's
//! messages.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::absent::{
    AbsentOwner, Absentees, TAKE_OVER_AFTER, find_absent, look_for_stamped, recover_stamped, remove_all,
};
use super::grace::GraceTimer;
use super::lookout::{Lookout, LookoutStatus};
use crate::base::Result;
use crate::context::{Context, LOOK_ANYWAY};
use crate::maintenance::retry::Retrier;
use crate::owner::Presence;
use crate::schema::{OwnerId, layout};
use crate::store::Target;

/// Dead publishers are removed this many at a time, so that they do not hold up the recovery of messages.
const SURPLUS_AT_ONCE: usize = 256;

/// An owner at one revision of its record. A change of the record ends the wait, and a new wait starts if the owner is
/// still absent.
type OwnerRevision = (OwnerId, u64);

/// A handle to the monitor's task, which runs until the handle is dropped. All consumers of one client share one monitor.
pub(crate) struct OrphanMonitor {
    has_begun: CancellationToken,
    _task: AbortOnDropHandle<Option<()>>,
}

impl OrphanMonitor {
    pub(crate) fn start(ctx: Arc<Context>, presence: Arc<Presence>, stop: CancellationToken) -> Self {
        let (has_begun, lookout) = (CancellationToken::new(), Lookout::new(ctx.clone(), presence));
        let task = MonitorTask { ctx, lookout, timer: GraceTimer::new(), absent_owners: BTreeMap::new() };
        let task = stop.run_until_cancelled_owned(task.run(has_begun.clone()));
        Self { has_begun, _task: AbortOnDropHandle::new(tokio::spawn(task)) }
    }

    /// Completes once the monitor has recovered the owners whose grace ran out before it started.
    pub(crate) async fn begun(&self) {
        self.has_begun.cancelled().await;
    }
}

pub(crate) struct MonitorTask {
    ctx: Arc<Context>,
    lookout: Lookout,
    timer: GraceTimer<OwnerRevision>,
    absent_owners: BTreeMap<OwnerRevision, AbsentOwner>,
}

impl MonitorTask {
    async fn run(mut self, has_begun: CancellationToken) {
        let has_begun = has_begun.drop_guard();
        // Stamps are trusted only at the start. After an outage, old stamps would leave the owners no time to reconnect.
        if let Err(error) = recover_stamped(&self.ctx).await {
            tracing::debug!(%error, "could not look for stamped owners");
        }
        drop(has_begun);
        let (mut link, ctx) = (self.ctx.link(), self.ctx.clone());
        let mut retrier = Retrier::new(&ctx, "look for dead workers", None);
        loop {
            retrier.note(self.recover_and_wait(&mut link).await).await;
        }
    }

    /// Lists the absent owners, recovers those whose grace is over, and waits for a reason to list them again.
    async fn recover_and_wait(&mut self, link: &mut u64) -> Result<()> {
        // A new lookout may not live as long as a grace, so it also trusts the stamps that earlier lookouts left.
        if self.lookout.wait_until_on_duty().await? == LookoutStatus::New && *link == self.ctx.link() {
            look_for_stamped(&self.ctx).await?;
        }
        let changed = self.ctx.store.watch(Target::Children(layout::alive())).await?;
        let Absentees { absent_owners, surplus, alive } = find_absent(&self.ctx, usize::MAX).await?;

        // Whatever cut this client off from the store may have cut off the absent owners too, so their waits start again.
        let has_reconnected = std::mem::replace(link, self.ctx.link()) != *link;
        // More owners than the timer's capacity would reset the timer at every listing, and then none would ever be
        // recovered.
        let absent_owners = BTreeMap::from_iter(
            absent_owners.into_iter().map(|absent| ((absent.owner, absent.record.revision), absent)),
        );
        let earlier = std::mem::replace(
            &mut self.absent_owners,
            absent_owners.into_iter().take(GraceTimer::<OwnerRevision>::CAPACITY).collect(),
        );
        for key in earlier.keys().filter(|key| has_reconnected || !self.absent_owners.contains_key(key)) {
            self.timer.forget(key);
        }
        for (&key, absent) in &self.absent_owners {
            if self.timer.keep_waiting(key, absent.wait(), Instant::now()) && !earlier.contains_key(&key) {
                tracing::debug!(owner = %absent.owner, grace = ?absent.wait(), "an owner has lost its session");
                absent.stamp_and_check_grace(&self.ctx).await?;
            }
        }
        let expired = self.timer.take_expired(Instant::now());
        for (&key, absent) in expired.iter().filter_map(|key| self.absent_owners.get_key_value(key)) {
            if let Err(error) = absent.recover(&self.ctx).await {
                tracing::warn!(%error, owner = %absent.owner, "could not clean up after a dead client; trying again");
                self.timer.keep_waiting(key, TAKE_OVER_AFTER, Instant::now());
            }
        }
        remove_all(&self.ctx, &surplus[..surplus.len().min(SURPLUS_AT_ONCE)]).await?;
        if expired.is_empty() && surplus.is_empty() {
            let wait = self.timer.time_to_next(Instant::now()).map_or(LOOK_ANYWAY, |next| next.min(LOOK_ANYWAY));
            let _ = timeout(wait, async {
                tokio::join!(biased; changed, sleep(self.ctx.crowd.pause_between_listings(alive)))
            })
            .await;
        }
        Ok(())
    }
}
