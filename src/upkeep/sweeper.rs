//! Removes dead publishers, so that they do not pile up where no consumer runs. Every client that writes takes part.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::suspects::{Absentees, IN_PASSING, look, remove_all};
use crate::context::{Context, LOOK_ANYWAY};
use crate::error::Result;
use crate::layout;
use crate::owner::Presence;
use crate::store::{Freshness, Op};
use crate::token::OwnerId;

/// What a client that stays takes on in one pass.
const AT_ONCE: usize = 512;
/// The more clients there are, the less often each sweeps, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
const CLIENTS_PER_PAUSE: usize = 16;
/// A pass lists every client, which is worth it for one dead among so many.
const LIVING_PER_DEAD: usize = 64;

/// Makes a short first pass as soon as the client has registered, and then goes on until `stop`.
pub(crate) async fn sweep(ctx: &Context, presence: &Presence, stop: &CancellationToken) {
    if stop.run_until_cancelled(presence.is_registered()).await != Some(true) {
        return;
    }
    let passes = async |most| {
        let pause = pass(ctx, most).await;
        pause.inspect_err(|error| tracing::debug!(%error, "could not remove dead publishers")).unwrap_or(LOOK_ANYWAY)
    };
    let mut pause = passes(IN_PASSING).await;
    let later_passes = async {
        loop {
            sleep(pause).await;
            pause = passes(AT_ONCE).await;
        }
    };
    stop.run_until_cancelled(later_passes).await;
}

/// Returns how long to wait before the next.
async fn pass(ctx: &Context, most: usize) -> Result<Duration> {
    let [owners, alive, indexed] =
        ctx.store.counts([layout::owners(), layout::alive(), layout::indexed_owners()]).await?;
    let usual_pause = (LOOK_ANYWAY * (alive / CLIENTS_PER_PAUSE).clamp(1, 1000) as u32).min(LONGEST_PAUSE);
    let is_worth_listing = |dead: usize| dead * LIVING_PER_DEAD > ctx.env.random() as usize % alive.max(1);
    if is_worth_listing(indexed.abs_diff(owners)) {
        remove_stale_marks(ctx, most).await?;
    }
    if !is_worth_listing(owners.saturating_sub(alive)) {
        return Ok(usual_pause);
    }
    let Absentees { suspects, surplus, .. } = look(ctx, most).await?;
    // A worker's messages are for a consumer to recover, which then runs them.
    for suspect in suspects.iter().filter(|suspect| suspect.record.queues.is_empty()) {
        suspect.recover_if_stamped(ctx).await?;
    }
    remove_all(ctx, &surplus).await?;
    Ok(if surplus.is_empty() { usual_pause } else { Duration::from_millis(100) })
}

/// A release that does not know of the marks leaves them when it recovers an owner.
async fn remove_stale_marks(ctx: &Context, most: usize) -> Result<()> {
    let dirs = [layout::owners(), layout::indexed_owners(), layout::open_lanes()];
    let ([], [owners, indexed, open]) = ctx.store.view([], dirs.clone(), Freshness::Monotonic).await?;
    let owners = BTreeSet::from_iter(owners.iter().filter_map(|owner| OwnerId::parse(&owner.name)));
    let is_stale =
        |name: &&String| name.split('-').next().and_then(OwnerId::parse).is_some_and(|id| !owners.contains(&id));
    // The lanes' marks go first, since only an owner's own mark brings a client here.
    let marks = [(&dirs[2], &open), (&dirs[1], &indexed)]
        .into_iter()
        .flat_map(|(dir, marks)| marks.iter().map(|mark| &mark.name).filter(is_stale).map(|name| dir.join(name)));
    let deletes = Vec::from_iter(marks.take(most.max(64)).map(|path| Op::DeleteOwned { path }));
    if !deletes.is_empty() {
        ctx.store.try_commit(&deletes).await?;
    }
    Ok(())
}
