//! Watches the owners: waits out the grace of those that have lost their session, and then recovers their messages.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::absent::{AbsentOwner, Absentees, TAKE_OVER_AFTER, look, look_for_stamped, recover_stamped, remove_all};
use super::grace::GraceTimer;
use super::lookout::{Lookout, Turn};
use crate::base::Result;
use crate::context::{Context, LOOK_ANYWAY};
use crate::maintenance::retry::Retrier;
use crate::owner::Presence;
use crate::schema::{OwnerId, layout};
use crate::store::Target;

/// Dead publishers are removed this many at a time, so that they do not hold up the recovery of messages.
const SURPLUS_AT_ONCE: usize = 256;

/// An owner at one revision of its record. A record that changes is a new suspect, or none.
type OwnerRevision = (OwnerId, u64);

/// Observes for as long as it is held. The consumers of one client share one.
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

    /// Completes once it has recovered the owners whose grace ran out before it began.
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
        // Stamps count only at the start. After an outage they would deny everyone the time to return.
        if let Err(error) = recover_stamped(&self.ctx).await {
            tracing::debug!(%error, "could not look for stamped owners");
        }
        drop(has_begun);
        let (mut link, ctx) = (self.ctx.link(), self.ctx.clone());
        let mut retrier = Retrier::new(&ctx, "look for dead workers", None);
        loop {
            retrier.note(self.observe(&mut link).await).await;
        }
    }

    /// Looks, acts on what is due, and waits for the next reason to look.
    async fn observe(&mut self, link: &mut u64) -> Result<()> {
        // A new lookout may not stay for as long as a grace, so it too goes by the stamps of those before it.
        if self.lookout.take_turn().await? == Turn::New && *link == self.ctx.link() {
            look_for_stamped(&self.ctx).await?;
        }
        let changed = self.ctx.store.watch(Target::Children(layout::alive())).await?;
        let Absentees { absent_owners, surplus, alive } = look(&self.ctx, usize::MAX).await?;

        // What kept this client from the store may have kept the suspects from it too.
        let has_reconnected = std::mem::replace(link, self.ctx.link()) != *link;
        // More would overflow the timer at every look, and then none would ever be recovered.
        let absent_owners = BTreeMap::from_iter(absent_owners.into_iter().map(|s| ((s.owner, s.record.revision), s)));
        let earlier = std::mem::replace(
            &mut self.absent_owners,
            absent_owners.into_iter().take(GraceTimer::<OwnerRevision>::CAPACITY).collect(),
        );
        for key in earlier.keys().filter(|key| has_reconnected || !self.absent_owners.contains_key(key)) {
            self.timer.forget(key);
        }
        for (&key, absent) in &self.absent_owners {
            if self.timer.is_waiting(key, absent.wait(), Instant::now()) && !earlier.contains_key(&key) {
                tracing::debug!(owner = %absent.owner, grace = ?absent.wait(), "an owner has lost its session");
                absent.has_outstayed_grace(&self.ctx).await?;
            }
        }
        let over = self.timer.take_over(Instant::now());
        for (&key, absent) in over.iter().filter_map(|key| self.absent_owners.get_key_value(key)) {
            if let Err(error) = absent.recover(&self.ctx).await {
                tracing::warn!(%error, owner = %absent.owner, "could not recover an owner; trying again");
                self.timer.is_waiting(key, TAKE_OVER_AFTER, Instant::now());
            }
        }
        remove_all(&self.ctx, &surplus[..surplus.len().min(SURPLUS_AT_ONCE)]).await?;
        if over.is_empty() && surplus.is_empty() {
            let wait = self.timer.time_to_next(Instant::now()).map_or(LOOK_ANYWAY, |next| next.min(LOOK_ANYWAY));
            let _ = timeout(wait, async {
                tokio::join!(biased; changed, sleep(self.ctx.crowd.pause_between_listings(alive)))
            })
            .await;
        }
        Ok(())
    }
}
