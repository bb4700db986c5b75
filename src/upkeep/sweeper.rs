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
const LONGEST_PAUSE: Duration = Duration::from_secs(30 * 60);
const CLIENTS_PER_PAUSE: usize = 16;
/// A pass lists every client. Where there are more than this, it is left to chance whether a pass is made, so that on
/// average it lists no more.
const LISTED_ON_AVERAGE: usize = 256;
/// The pause after a first pass that was left out.
const SOON: Duration = Duration::from_secs(2);

/// Makes a short first pass as soon as the client has registered, and then goes on until `stop`.
pub(crate) async fn sweep(ctx: &Context, presence: &Presence, stop: &CancellationToken) {
    if stop.run_until_cancelled(presence.is_registered()).await != Some(true) {
        return;
    }
    let passes = async |is_first| {
        let pause = pass(ctx, is_first).await;
        pause.inspect_err(|error| tracing::debug!(%error, "could not remove dead publishers")).unwrap_or(LOOK_ANYWAY)
    };
    let mut pause = passes(true).await;
    let later_passes = async {
        loop {
            sleep(pause).await;
            pause = passes(false).await;
        }
    };
    stop.run_until_cancelled(later_passes).await;
}

/// Returns how long to wait before the next.
async fn pass(ctx: &Context, is_first: bool) -> Result<Duration> {
    let roll = ctx.env.random() as usize;
    let odds = |owners: usize| owners.div_ceil(LISTED_ON_AVERAGE).max(1);
    // On etcd even counting grows with the clients, and this client may be about to end.
    if is_first && !roll.is_multiple_of(odds(ctx.store.counts([layout::owners()]).await?[0])) {
        return Ok(SOON);
    }
    let [owners, alive, indexed] =
        ctx.store.counts([layout::owners(), layout::alive(), layout::indexed_owners()]).await?;
    let usual_pause = (LOOK_ANYWAY * (alive / CLIENTS_PER_PAUSE).clamp(1, 1000) as u32).min(LONGEST_PAUSE);
    let dead = owners.saturating_sub(alive);
    if !roll.is_multiple_of(odds(owners)) && dead <= alive {
        return Ok(usual_pause);
    }
    let most = if is_first { IN_PASSING * odds(owners) } else { AT_ONCE };
    // In a crowd, a census takes equal numbers to mean that every owner has its mark, which a stale mark can belie.
    let is_in_doubt = owners > ctx.crowd.owners && (!is_first || ctx.env.random().is_multiple_of(16));
    if indexed != owners || is_in_doubt {
        remove_stale_marks(ctx, most).await?;
    }
    if dead == 0 {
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
    let deletes = Vec::from_iter(marks.take(most.clamp(64, AT_ONCE)).map(|path| Op::DeleteOwned { path }));
    if !deletes.is_empty() {
        ctx.store.try_commit(&deletes).await?;
    }
    Ok(())
}
