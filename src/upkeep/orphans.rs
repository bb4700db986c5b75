//! Watches the owners: waits out the grace of those that have lost their session, and then recovers their messages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Setbacks;
use super::lookout::Lookout;
use super::suspects::{Absentees, Suspect, TAKE_OVER_AFTER, look, look_for_stamped, recover_stamped, remove_all};
use crate::context::{Context, LOOK_ANYWAY};
use crate::error::Result;
use crate::layout;
use crate::owner::{GraceTimer, Presence};
use crate::store::Target;
use crate::token::OwnerId;

/// Dead publishers are removed this many at a time, so that they do not hold up the recovery of messages.
const SURPLUS_AT_ONCE: usize = 256;

/// An owner at one revision of its record. A record that changes is a new suspect, or none.
type SuspectKey = (OwnerId, u64);

/// Observes for as long as it is held. The consumers of one client share one.
pub(crate) struct Observer {
    has_begun: CancellationToken,
    _task: AbortOnDropHandle<Option<()>>,
}

impl Observer {
    pub(crate) fn start(ctx: Arc<Context>, presence: Arc<Presence>, stop: CancellationToken) -> Self {
        let (has_begun, lookout) = (CancellationToken::new(), Lookout::new(ctx.clone(), presence));
        let task = Task { ctx, lookout, timer: GraceTimer::new(), suspects: BTreeMap::new() };
        let task = stop.run_until_cancelled_owned(task.run(has_begun.clone()));
        Self { has_begun, _task: AbortOnDropHandle::new(tokio::spawn(task)) }
    }

    /// Completes once it has recovered the owners whose grace ran out before it began.
    pub(crate) async fn begun(&self) {
        self.has_begun.cancelled().await;
    }
}

struct Task {
    ctx: Arc<Context>,
    lookout: Lookout,
    timer: GraceTimer<SuspectKey>,
    suspects: BTreeMap<SuspectKey, Suspect>,
}

impl Task {
    async fn run(mut self, has_begun: CancellationToken) {
        let has_begun = has_begun.drop_guard();
        // Stamps count only at the start. After an outage they would deny everyone the time to return.
        if let Err(error) = recover_stamped(&self.ctx).await {
            tracing::debug!(%error, "could not look for stamped owners");
        }
        drop(has_begun);
        let (mut link, ctx) = (self.link(), self.ctx.clone());
        let mut setbacks = Setbacks::new(&ctx, "look for dead workers", None);
        loop {
            setbacks.note(self.observe(&mut link).await).await;
        }
    }

    fn link(&self) -> u64 {
        self.ctx.store.session().borrow().link
    }

    /// Looks, acts on what is due, and waits for the next reason to look.
    async fn observe(&mut self, link: &mut u64) -> Result<()> {
        // A new lookout may not stay for as long as a grace, so it too goes by the stamps of those before it.
        if self.lookout.take_turn().await? && *link == self.link() {
            look_for_stamped(&self.ctx).await?;
        }
        let changed = self.ctx.store.watch(Target::Children(layout::alive())).await?;
        let Absentees { suspects, surplus, alive } = look(&self.ctx, usize::MAX).await?;

        // What kept this client from the store may have kept the suspects from it too.
        let has_reconnected = std::mem::replace(link, self.link()) != *link;
        // More would overflow the timer at every look, and then none would ever be recovered.
        let suspects = BTreeMap::from_iter(suspects.into_iter().map(|s| ((s.owner, s.record.revision), s)));
        let earlier = std::mem::replace(
            &mut self.suspects,
            suspects.into_iter().take(GraceTimer::<SuspectKey>::CAPACITY).collect(),
        );
        for key in earlier.keys().filter(|key| has_reconnected || !self.suspects.contains_key(key)) {
            self.timer.forget(key);
        }
        for (&key, suspect) in &self.suspects {
            if self.timer.is_waiting(key, suspect.wait(), Instant::now()) && !earlier.contains_key(&key) {
                tracing::debug!(owner = %suspect.owner, grace = ?suspect.wait(), "an owner has lost its session");
                suspect.stamp(&self.ctx).await?;
            }
        }
        let over = self.timer.take_over(Instant::now());
        for (&key, suspect) in over.iter().filter_map(|key| self.suspects.get_key_value(key)) {
            if let Err(error) = suspect.recover(&self.ctx).await {
                tracing::warn!(%error, owner = %suspect.owner, "could not recover an owner; trying again");
                self.timer.is_waiting(key, TAKE_OVER_AFTER, Instant::now());
            }
        }
        remove_all(&self.ctx, &surplus[..surplus.len().min(SURPLUS_AT_ONCE)]).await?;
        if over.is_empty() && surplus.is_empty() {
            let wait = self.timer.time_to_next(Instant::now()).map_or(LOOK_ANYWAY, |next| next.min(LOOK_ANYWAY));
            let _ =
                timeout(wait, async { tokio::join!(biased; changed, sleep(pause_in_crowd(&self.ctx, alive))) }).await;
        }
        Ok(())
    }
}

/// The least time between two listings of so many `clients`, which in a crowd may come and go without a break.
pub(super) fn pause_in_crowd(ctx: &Context, clients: usize) -> Duration {
    const PER_CLIENT: Duration = Duration::from_micros(500);
    const LONGEST: Duration = Duration::from_millis(500);
    PER_CLIENT.saturating_mul(clients.saturating_sub(ctx.crowd.owners).try_into().unwrap_or(u32::MAX)).min(LONGEST)
}
