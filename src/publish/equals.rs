//! What a publish does on finding that an equal message has its digest.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::base::Result;
use crate::context::Context;
use crate::lookup::{Located, Tombstones, locate};
use crate::maintenance::{DigestStatus, QueueContext, free_if_expired};
use crate::message::tombstone::Loss;
use crate::message::transition::Supersedes;
use crate::message::{LockRecord, MessageId, Pointer, Stored};
use crate::schema::layout::Log;
use crate::schema::{QueueId, codec};
use crate::store::{Freshness, Path};

/// A consumer starts or releases a prefetched message within 2 s.
const LONGEST_PREFETCH: Duration = Duration::from_millis(2500);
const LOOK_AGAIN: Duration = Duration::from_millis(50);

/// The result of checking who holds a unique message's digest.
pub(super) enum Contest {
    /// The digest is gone, or has changed since it was read, so the publish can simply be tried.
    Free,
    /// The message with this id holds the digest, so the new message is a duplicate.
    Duplicate(MessageId),
    /// The new message takes over the digest, and may replace the message that held it.
    Won(Box<Supersedes>),
}

pub(super) async fn contest(queue_ctx: QueueContext<'_>, digest: &Path, replaces: bool) -> Result<Contest> {
    contest_until(queue_ctx, digest, replaces, Instant::now() + LONGEST_PREFETCH).await
}

async fn contest_until(
    queue_ctx: QueueContext<'_>,
    digest: &Path,
    replaces: bool,
    deadline: Instant,
) -> Result<Contest> {
    let QueueContext { ctx, queue, .. } = queue_ctx;
    let ([Some(node), Some(shard)], []) =
        ctx.store.view([digest.clone(), digest.parent()], [], Freshness::Monotonic).await?
    else {
        return Ok(Contest::Free);
    };
    let (id, pointer) = Pointer::decode(digest, &node)?;
    let won = |replaced| {
        Contest::Won(Box::new(Supersedes {
            digest: node.version,
            shard: shard.version,
            was_for_a_period: pointer.expires_at_ms.is_some(),
            replaced,
        }))
    };
    if pointer.has_expired(ctx.env.now_ms()) {
        return Ok(won(None));
    }
    if free_if_expired(queue_ctx, id, &pointer).await? == DigestStatus::MayBeFree {
        return Box::pin(contest_until(queue_ctx, digest, replaces, deadline)).await;
    }
    if !replaces && !pointer.has_expired_message(ctx.env.now_ms()) {
        return Ok(Contest::Duplicate(id));
    }
    let has_digest = |message: &Stored| match pointer.expires_at_ms {
        // A digest that lasts for a period is an idempotency key, which must keep completed work from being done again.
        Some(_) => message.log() != Log::Completed,
        None => message.digest().is_some() && !message.has_ended(),
    };
    let is_for_a_period = pointer.expires_at_ms.is_some();
    Ok(match locate(&*ctx.store, queue, id).await? {
        Some(Located { message, .. })
            if is_for_a_period && message.log() == Log::Dead && message.record.has_expired(ctx.env.now_ms()) =>
        {
            won(None)
        }
        None if is_for_a_period && was_removed(ctx, queue, id).await? => won(None),
        _ if !replaces => Contest::Duplicate(id),
        Some(Located { message, is_locked: false }) if has_digest(&message) => won(Some(message)),
        Some(Located { message, is_locked: true })
            if Instant::now() < deadline && may_be_unstarted(ctx, &message).await? =>
        {
            sleep(LOOK_AGAIN).await;
            Box::pin(contest_until(queue_ctx, digest, replaces, deadline)).await?
        }
        // The equal message may have ended, or been replaced, since its digest was read. Then the new message is not a
        // duplicate of it.
        _ if ctx.store.read(digest, Freshness::Monotonic).await?.as_ref() != Some(&node) => Contest::Free,
        _ => Contest::Duplicate(id),
    })
}

async fn was_removed(ctx: &Context, queue: QueueId, id: MessageId) -> Result<bool> {
    Ok(Tombstones::read(&*ctx.store, queue, &[id], Freshness::Monotonic).await?.loss_of(id) == Some(Loss::Message))
}

/// Whether a locked message may only have been prefetched. If so, it will soon start or be released.
async fn may_be_unstarted(ctx: &Context, message: &Stored) -> Result<bool> {
    let path = message.address.lock();
    let Some(node) = ctx.store.read(&path, Freshness::Monotonic).await? else { return Ok(true) };
    let Ok(lock) = codec::decode::<LockRecord>(&path, &node) else { return Ok(false) };
    let is_recent = Duration::from_millis(ctx.env.now_ms().saturating_sub(lock.claimed_at_ms)) < LONGEST_PREFETCH;
    let still_has_digest = message.record.unique.as_ref().is_some_and(|unique| unique.ends_at_start);
    Ok(is_recent && (still_has_digest || !lock.shows_start_of(&message.record)))
}
