//! Lets a transaction detect that a user's key was deleted and created again, on a store whose versions then restart.
//!
//! A commit can only be conditional on versions, and the new key may have the same version as the old key. So each key
//! belongs to one of a few *guard* nodes under the root, which are never deleted, and a transaction that deletes a key
//! changes that key's guard. Just before it commits, a transaction reads its keys again together with their guards, compares
//! the keys' commit numbers, which never repeat, and makes the commit conditional on the guards. Unrelated keys share
//! guards, so a changed guard is not a conflict: it only makes the transaction read its keys again.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures::future::Either;
use tokio::sync::RwLock;

use crate::base::{Error, ErrorKind, Result};
use crate::context::Context;
use crate::schema::{create_top_dirs, layout};
use crate::store::{Freshness, Node, Op, Path, Store};

/// A lock that holds back a client's own key deletions while one of the client's transactions is retried. The deletions
/// queue in the same lane as the retry, so in a busy client a deletion would otherwise always change a guard between the
/// retry's read and its commit.
#[derive(Default)]
pub(super) struct DeletionGate(RwLock<()>);

impl DeletionGate {
    /// Waits until an attempt at a transaction may go ahead. The attempt holds the lock until the result is dropped.
    pub(super) async fn enter(
        &self,
        ctx: &Context,
        has_read_keys: bool,
        deletes_keys: bool,
        is_retry: bool,
    ) -> Option<impl Sized> {
        if !ctx.store.reuses_versions() {
            None
        } else if is_retry && has_read_keys {
            Some(Either::Left(self.0.write().await))
        } else if deletes_keys {
            Some(Either::Right(self.0.read().await))
        } else {
            None
        }
    }
}

pub(super) fn conflict(key: &Path) -> Error {
    Error::new(ErrorKind::Conflict, format_args!("{key:?} has changed since it was read"))
}

/// Returns the checks and updates of the guards, for a transaction that read `reads` and will commit `key_ops`. Fails with
/// `Conflict` if a key that was read has changed already, whoever changed it.
pub(super) async fn ops(ctx: &Context, reads: &BTreeMap<Path, Option<Node>>, key_ops: &[Op]) -> Result<Vec<Op>> {
    if !ctx.store.reuses_versions() {
        return Ok(Vec::new());
    }
    // A key that was missing when it was read has no version that could be reused, so it needs no guard.
    let found = Vec::from_iter(reads.iter().filter_map(|(key, node)| Some((key, node.as_ref()?))));
    let deleted = key_ops.iter().filter(|op| matches!(op, Op::Delete { .. })).map(Op::path);
    let to_check = BTreeSet::from_iter(found.iter().map(|(key, _)| layout::key_guard(key)));
    let to_change = BTreeSet::from_iter(deleted.map(layout::key_guard));
    let guards = Vec::from_iter(to_check.union(&to_change));
    if guards.is_empty() {
        return Ok(Vec::new());
    }

    let paths = Vec::from_iter(guards.iter().copied().chain(found.iter().map(|&(key, _)| key)).cloned());
    let mut nodes = ctx.store.read_all(&paths, Freshness::Latest).await?;
    if nodes.iter().take(guards.len()).any(Option::is_none) {
        create_guards(&*ctx.store).await?;
        nodes = ctx.store.read_all(&paths, Freshness::Latest).await?;
    }
    for ((key, first_read), now) in found.iter().zip(nodes.iter().skip(guards.len())) {
        if now.as_ref().is_none_or(|now| now.commit != first_read.commit) {
            return Err(conflict(key));
        }
    }

    let step = |(path, node): (&Path, Option<Node>)| {
        let node = node.ok_or_else(|| Error::unavailable(format_args!("{path:?} could not be created")))?;
        let version = to_check.contains(path).then_some(node.version);
        Ok(match to_change.contains(path) {
            true => Op::Update { path: path.clone(), data: Bytes::new(), version },
            false => Op::Check { path: path.clone(), version },
        })
    };
    guards.into_iter().zip(nodes).map(step).collect()
}

/// Creates all the missing guards together, so that this happens only once for each root.
async fn create_guards(store: &(dyn Store + 'static)) -> Result<()> {
    create_top_dirs(store).await?;
    let paths = Vec::from_iter(layout::key_guard_nodes());
    let nodes = store.read_all(&paths, Freshness::Monotonic).await?;
    let missing = paths.into_iter().zip(nodes).filter(|(_, node)| node.is_none());
    let creates = Vec::from_iter(missing.map(|(path, _)| Op::create_dir(path)));
    if !creates.is_empty() {
        // A conflict means that another client created the guards first.
        store.try_commit(&creates).await?;
    }
    Ok(())
}
