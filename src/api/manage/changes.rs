//! What the operator's changes to stored messages have in common.

use crate::base::Result;
use crate::commit::WriteOutcome;
use crate::context::Context;
use crate::engine::Engine;
use crate::maintenance::FollowUp;
use crate::message::transition::{self, Grip, Occasion, Verdict};
use crate::message::{Change, Stored};
use crate::owner::Owner;
use crate::schema::{Name, Settings};

pub(super) fn settled(message: &Stored, ctx: &Context, settings: &Settings, verdict: Verdict) -> Change {
    transition::settle(message, Grip::None, verdict, Occasion::new(&*ctx.env, settings, &ctx.host))
}

/// In a store that is nearly full, only deletions go ahead.
pub(super) async fn take_space_for(ctx: &Context, changes: impl IntoIterator<Item = &Change>) -> Result<()> {
    let sizes: Vec<usize> = changes.into_iter().map(Change::stored_bytes).filter(|&bytes| bytes > 0).collect();
    if sizes.is_empty() {
        Ok(())
    } else {
        ctx.retry_transient(|| ctx.take_space_to_move(sizes.len(), sizes.iter().sum())).await
    }
}

/// Sends a change to a message of the queue `name` at once. The future waits for the answer, and does what follows from it.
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
