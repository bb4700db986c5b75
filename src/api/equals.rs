//! What a publish does on finding that an equal message has its digest.

use crate::context::Context;
use crate::error::Result;
use crate::layout::Log;
use crate::lookup::{Located, locate};
use crate::message::transition::Supersedes;
use crate::message::{MessageId, Pointer};
use crate::store::{Freshness, Path};
use crate::token::Generation;

pub(super) enum Contest {
    /// The digest has gone since.
    Free,
    Duplicate(MessageId),
    Won(Box<Supersedes>),
}

pub(super) async fn contest(ctx: &Context, queue: Generation, digest: &Path, replaces: bool) -> Result<Contest> {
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
    if !replaces {
        return Ok(Contest::Duplicate(id));
    }
    Ok(match locate(&*ctx.store, queue, id).await? {
        Some(Located { message, is_locked: false })
            if matches!(message.log(), Log::Ready(_) | Log::Scheduled | Log::Held | Log::Waiting)
                && !message.has_ended()
                && message.record.last_run.is_none()
                && message.record.crashes == 0
                && (pointer.expires_at_ms.is_some() || message.digest().is_some()) =>
        {
            won(Some(message))
        }
        // It may have ended, or been replaced, since its digest was read. Then it stands for nothing newer.
        _ if ctx.store.read(digest, Freshness::Monotonic).await?.as_ref() != Some(&node) => Contest::Free,
        _ => Contest::Duplicate(id),
    })
}
