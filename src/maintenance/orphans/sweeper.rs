//! Removes dead publishers, so that they do not pile up where no consumer runs. Every client that writes takes part.

use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::absent::{Absentees, SHORT_PASS_REMOVALS, find_absent, remove_all};
use super::marks::{self, CrowdNotice};
use crate::base::Result;
use crate::context::{Context, LOOK_ANYWAY};
use crate::owner::Presence;
use crate::schema::layout;

/// How many absent owners a client examines in each pass after its first.
const OWNERS_PER_PASS: usize = 512;
/// The more clients there are, the less often each sweeps. This is the longest pause between a client's passes.
const LONGEST_PAUSE: Duration = Duration::from_secs(30 * 60);
const CLIENTS_PER_PAUSE: usize = 16;
/// A pass lists every client. With more clients than this, a pass is made only by chance, so that on average it lists no
/// more than this many.
const LISTED_ON_AVERAGE: usize = 256;
/// The pause after a first pass that was skipped.
const PAUSE_AFTER_SKIPPING: Duration = Duration::from_secs(2);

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

/// Makes one pass, and returns how long to wait before the next.
async fn pass(ctx: &Context, is_first: bool) -> Result<Duration> {
    let (notice, roll) = (CrowdNotice::read(ctx).await?, ctx.env.random() as usize);
    let odds = |owners: usize| owners.div_ceil(LISTED_ON_AVERAGE).max(1);
    // On etcd even the cost of counting grows with the number of clients, and this client may be about to exit.
    if is_first && !roll.is_multiple_of(odds(notice.owners())) {
        return Ok(PAUSE_AFTER_SKIPPING);
    }
    let [owners, alive, indexed] =
        ctx.store.counts([layout::owners(), layout::alive(), layout::indexed_owners()]).await?;
    let usual_pause = (LOOK_ANYWAY * (alive / CLIENTS_PER_PAUSE).clamp(1, 1000) as u32).min(LONGEST_PAUSE);
    let (dead, is_chosen) = (owners.saturating_sub(alive), roll.is_multiple_of(odds(owners)));
    // Equal numbers do not prove that every owner has its mark, since another's mark may be stale.
    let is_in_doubt = notice.owners() > 0 && is_chosen && (!is_first || ctx.env.random().is_multiple_of(16));
    let needs_review = if indexed == owners {
        is_in_doubt || notice.is_outdated(ctx, owners)
    } else {
        // A notice that may be wrong must be reviewed at once. With no notice, the review is left to chance, so that one
        // owner of version 0.1.0 does not make every client list all the others.
        notice.owners() > 0 || is_chosen
    };
    if needs_review {
        marks::review(ctx, &notice).await?;
    }
    if dead == 0 || !is_first && !is_chosen && dead <= alive {
        return Ok(usual_pause);
    }
    let most = if is_first { SHORT_PASS_REMOVALS * odds(owners) } else { OWNERS_PER_PASS };
    let Absentees { absent_owners, surplus, .. } = find_absent(ctx, most).await?;
    // A dead worker is left for a consumer to recover, since a consumer can then run its messages.
    for absent in absent_owners.iter().filter(|absent| absent.record.queues.is_empty()) {
        absent.recover_if_stamped(ctx).await?;
    }
    remove_all(ctx, &surplus).await?;
    Ok(if surplus.is_empty() { usual_pause } else { Duration::from_millis(100) })
}
