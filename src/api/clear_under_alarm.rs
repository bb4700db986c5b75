//! Deleting messages while etcd's NOSPACE alarm is raised, when a transaction commits only if it does nothing but delete.
//!
//! These transactions cannot go through a lane, and cannot write counts, tombstones or finished events. Each deletes the
//! queue's [seal](QueueId::seal) instead, to record those omissions. Until a repair has made up for them, the queue is
//! counted by reading it, and an absent parent is not taken to have completed.

use crate::base::{Error, ErrorKind, Result};
use crate::commit::sizing::TxnSize;
use crate::context::Context;
use crate::engine::Engine;
use crate::message::{Change, MessageId, Stored};
use crate::schema::QueueId;
use crate::schema::layout::Log;
use crate::store::{Freshness, Op};

pub(super) async fn is_alarmed(ctx: &Context) -> Result<bool> {
    Ok(ctx.retry_transient(|| ctx.store.space(Freshness::Monotonic)).await?.is_some_and(|space| space.is_alarmed))
}

/// Commits the deletions in `changes`, one for each of `messages`, which are all in the same log. Returns the ids of the
/// messages that were deleted.
pub(super) async fn delete(engine: &Engine, messages: &[&Stored], changes: Vec<Change>) -> Result<Vec<MessageId>> {
    let (ctx, Some(first)) = (&*engine.ctx, messages.first()) else { return Ok(Vec::new()) };
    let queue = first.queue();
    if first.log() != Log::Waiting && ctx.retry_transient(|| has_children(ctx, queue)).await? {
        let cause = "under etcd's NOSPACE alarm, a child cannot be told that its parent was deleted. Clear the waiting \
                     messages first, or destroy the queue";
        return Err(Error::new(ErrorKind::StoreFull, cause));
    }
    let (mut deleted, mut rest, mut most) = (Vec::new(), 0..changes.len(), changes.len());
    while !rest.is_empty() {
        let mut ops = vec![Op::DeleteOwned { path: queue.seal() }];
        let mut size = TxnSize::new(&*ctx.store);
        let fits = |change: &&Change| {
            size.add_change(change);
            size.fits()
        };
        let piece = rest.start..rest.start + changes[rest.clone()].iter().take(most).take_while(fits).count().max(1);
        ops.extend(changes[piece.clone()].iter().flat_map(|change| change.ops().iter().cloned()));
        if ctx.store.try_commit(&ops).await.map_err(Error::in_doubt)?.is_committed() {
            deleted.extend(messages[piece.clone()].iter().map(|message| message.id()));
        } else if piece.len() > 1 {
            // A message in this piece was claimed or removed first. Try again with smaller pieces, to find which.
            most = piece.len() / 2;
            continue;
        }
        rest.start = piece.end;
    }
    messages.iter().for_each(|message| engine.chores.note_vacated(&message.address.bucket));
    Ok(deleted)
}

/// Whether a message may still be waiting for its parents.
async fn has_children(ctx: &Context, queue: QueueId) -> Result<bool> {
    let dirs = [queue.result_refs(), queue.log(Log::Waiting)];
    let ([], [shards, buckets]) = ctx.store.view([], dirs.clone(), Freshness::Monotonic).await?;
    let mut has_both = true;
    for (dir, children) in dirs.iter().zip([shards, buckets]) {
        let children = Vec::from_iter(children.iter().map(|child| dir.join(&child.name)));
        has_both &= !children.is_empty() && ctx.store.count(&children).await?.iter().any(|&count| count > 0);
    }
    Ok(has_both)
}
