//! What the operator's changes to stored messages have in common.

use crate::base::Result;
use crate::commit::WriteOutcome;
use crate::context::Context;
use crate::engine::Engine;
use crate::maintenance::FollowUp;
use crate::message::transition::{self, Authority, SettleContext, Verdict};
use crate::message::{Change, Stored};
use crate::owner::Owner;
use crate::schema::{Name, Settings};

/// Plans the change that settles a message which nobody has claimed.
pub(super) fn settled(message: &Stored, ctx: &Context, settings: &Settings, verdict: Verdict) -> Change {
    transition::settle(message, Authority::None, verdict, SettleContext::new(&*ctx.env, settings, &ctx.host))
}

/// Takes the store's space for what `changes` write. Deletions write nothing, so they go ahead even in a nearly full store.
pub(super) async fn take_space_for(ctx: &Context, changes: impl IntoIterator<Item = &Change>) -> Result<()> {
    let sizes: Vec<usize> = changes.into_iter().map(Change::stored_bytes).filter(|&bytes| bytes > 0).collect();
    if sizes.is_empty() {
        Ok(())
    } else {
        ctx.retry_transient(|| ctx.take_space_to_move(sizes.len(), sizes.iter().sum())).await
    }
}

/// Sends a change to a message of the queue `name` at once. The future waits for the answer, then queues the janitor's
/// chores and updates the metrics.
pub(super) fn send<'a>(
    engine: &'a Engine,
    owner: &Owner,
    name: &'a Name,
    change: Change,
) -> impl Future<Output = WriteOutcome> + use<'a> {
    let (follow_up, ticket) = (FollowUp::of(&change), owner.amend(change));
    async move {
        let outcome = ticket.answer(&engine.ctx).await;
        engine.chores.follow_up(&follow_up);
        outcome.inspect(|_| follow_up.count_in(&engine.ctx.meters.of(name)))
    }
}
