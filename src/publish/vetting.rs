//! Vetting: the checks of parents and of older digests that some drafts need before they can be published. The queue is
//! read once for many drafts.

use std::sync::Arc;

use super::parent_check::ParentCheck;
use crate::base::Result;
use crate::context::Context;
use crate::lookup::locate;
use crate::message::{Draft, MessageRecord, Options, Pointer};
use crate::schema::{Digest, QueueId};
use crate::store::{Freshness, Path};

/// `has_unchecked_ids` says whether the queue may hold digests that leave out their messages' keys.
pub(super) fn needs_vetting(draft: &Draft, has_unchecked_ids: bool) -> bool {
    !draft.options.parents.is_empty() || has_unchecked_ids && draft.is_unique_by_payload()
}

/// Gives each draft as it is to be stored, or the reason to refuse it.
pub(super) async fn vet(ctx: &Context, queue: QueueId, drafts: &[&Draft]) -> Result<Vec<Result<Draft>>> {
    let mut vetted: Vec<Result<Draft>> = Vec::with_capacity(drafts.len());
    // The messages of one call share their options.
    let calls = || drafts.chunk_by(|a, b| Arc::ptr_eq(&a.options, &b.options));
    let parents = Vec::from_iter(calls().flat_map(|call| call[0].options.parents.iter().copied()));
    let check = if parents.is_empty() { None } else { Some(ParentCheck::of(ctx, queue, &parents).await?) };
    for call in calls() {
        let given = &call[0].options;
        let options = match check.as_ref().filter(|_| !given.parents.is_empty()) {
            Some(check) => {
                check.losses_of(&given.parents).map(|losses| Arc::new(Options { losses, ..(**given).clone() }))
            }
            None => Ok(given.clone()),
        };
        vetted.extend(call.iter().map(|draft| Ok(Draft { payload: draft.payload.clone(), options: options.clone()? })));
    }
    allow_for_keyless_digests(ctx, queue, vetted.iter_mut().flatten().filter(|draft| draft.is_unique_by_payload()))
        .await?;
    Ok(vetted)
}

/// Chooses each draft's digest, allowing for stored digests that are not [scoped](Pointer::is_scoped). Such a digest is a
/// hash of the kind and the payload alone, without the key. It must still keep out an equal message that has the same key
/// as the digest's own message, and must not keep out a message with any other key.
async fn allow_for_keyless_digests(
    ctx: &Context,
    queue: QueueId,
    drafts: impl Iterator<Item = &mut Draft>,
) -> Result<()> {
    let drafts: Vec<(Digest, &mut Draft)> = drafts.map(|draft| (draft.payload_digest(), draft)).collect();
    let paths: Vec<Path> = drafts.iter().map(|&(digest, _)| queue.digest(digest)).collect();
    let nodes = ctx.store.read_all(&paths, Freshness::Monotonic).await?;
    for (((digest, draft), path), node) in drafts.into_iter().zip(&paths).zip(nodes) {
        let stored = node.and_then(|node| Pointer::decode(path, &node).ok());
        let Some((id, _)) = stored.filter(|(_, stored)| !stored.is_scoped && !stored.has_expired(ctx.env.now_ms()))
        else {
            continue;
        };
        let key = draft.options.key.as_ref().map(|key| key.as_str());
        let is_alike = |MessageRecord { key: stored_key, dependency, .. }: &MessageRecord| {
            stored_key.as_deref() == key && dependency.is_none()
        };
        let found = locate(&*ctx.store, queue, id).await?;
        let is_equal = draft.options.parents.is_empty() && found.is_none_or(|found| is_alike(&found.message.record));
        let digest = if is_equal { digest } else { draft.scoped_digest() };
        draft.options = Arc::new(Options { digest: Some(digest), ..(*draft.options).clone() });
    }
    Ok(())
}
