//! Bounds a queue's tombstones: merges the nodes that belong to one bucket, and forgets the tombstones of the oldest
//! buckets.

use super::result_refs::ResultRefs;
use crate::base::Result;
use crate::commit::sizing;
use crate::context::Context;
use crate::log::{Tail, logs_in};
use crate::message::tombstone::{Horizon, ListedTombstones, TombstoneGroup};
use crate::schema::{QueueId, codec};
use crate::store::{Attempt, Freshness, Op, Path};

/// How many buckets' tombstones are kept in each series.
const KEPT_BUCKETS: usize = 64;
/// How many tombstones are kept in each series. Any number of imported ids can name one bucket, so a limit on buckets is
/// not enough.
const KEPT_TOMBSTONES: usize = 64_000;
/// This many tombstones take 20 KiB.
const TOMBSTONES_IN_A_NODE: usize = 2048;
/// Younger tombstones are always kept, because a child that is still being published has no result references yet. This
/// is far longer than a publish may take.
const MIN_AGE_MS: u64 = 120_000;
/// Merging sooner would write a bucket's tombstones again for every message that is removed.
const NODES_TO_MERGE: usize = 16;

/// Merges and forgets tombstones in one queue. Node names are never reused, so a transaction conflicts if another client
/// has already merged or forgotten any of its nodes.
pub(super) async fn run_once(ctx: &Context, queue: QueueId) -> Result<()> {
    let listing = ctx.store.list(&queue.tombstones(), Freshness::Monotonic).await?;
    let mut nodes: Vec<ListedTombstones> =
        listing.iter().filter_map(|child| ListedTombstones::parse(queue, &child.name)).collect();
    nodes.sort_by_key(|node| std::cmp::Reverse((node.group, node.written_at_ms)));
    let is_old = |node: &ListedTombstones| node.written_at_ms.saturating_add(MIN_AGE_MS) < ctx.env.now_ms();
    let (mut result_refs, mut doomed) = (ResultRefs::new(queue), Vec::new());
    for series in nodes.chunk_by(|a, b| a.group.series == b.group.series) {
        let mut newer_tombstones = 0;
        for (newer_buckets, group) in series.chunk_by(|a, b| a.group == b.group).enumerate() {
            let mut small = Vec::new();
            for node in group {
                let is_surplus = newer_buckets >= KEPT_BUCKETS || newer_tombstones >= KEPT_TOMBSTONES;
                newer_tombstones += node.count;
                if is_surplus && is_old(node) && !result_refs.has(ctx, node.group.place()).await? {
                    doomed.push(node.clone());
                } else if node.count <= TOMBSTONES_IN_A_NODE / 2 {
                    small.push(node.clone());
                }
            }
            if small.len() >= NODES_TO_MERGE || small.iter().all(is_old) {
                merge_in_pieces(ctx, queue, &small).await?;
            }
        }
    }
    for nodes in doomed.chunks(sizing::items_at_once(&*ctx.store, sizing::CONDITIONAL_STEP)) {
        forget(ctx, queue, nodes).await?;
    }
    Ok(())
}

fn delete(node: &ListedTombstones) -> Op {
    Op::Delete { path: node.path.clone(), version: None }
}

async fn merge_in_pieces(ctx: &Context, queue: QueueId, mut nodes: &[ListedTombstones]) -> Result<()> {
    while nodes.len() > 1 {
        let mut count = 0;
        let fits = |node: &&ListedTombstones| {
            count += node.count;
            count <= TOMBSTONES_IN_A_NODE
        };
        let (piece, rest) = nodes.split_at(
            nodes.iter().take(sizing::items_at_once(&*ctx.store, sizing::CONDITIONAL_STEP)).take_while(fits).count(),
        );
        merge(ctx, queue, piece).await?;
        nodes = rest;
    }
    Ok(())
}

async fn merge(ctx: &Context, queue: QueueId, listed: &[ListedTombstones]) -> Result<()> {
    let paths: Vec<Path> = listed.iter().map(|node| node.path.clone()).collect();
    let (mut uids, mut ops) = (Vec::new(), Vec::new());
    for (listed, node) in listed.iter().zip(ctx.store.read_all(&paths, Freshness::Monotonic).await?) {
        if let Some(more) = node.and_then(|node| codec::or_report(listed.decode(&node))) {
            uids.extend(more);
            ops.push(delete(listed));
        }
    }
    if ops.len() > 1 {
        ops.extend([Op::exists(queue.wake()), listed[0].group.write(queue, &uids, &*ctx.env)]);
        ctx.store.try_commit(&ops).await?;
    }
    Ok(())
}

async fn forget(ctx: &Context, queue: QueueId, nodes: &[ListedTombstones]) -> Result<()> {
    let groups = Vec::from_iter(nodes.iter().map(|node| node.group));
    extend_horizon(ctx, queue, &groups, nodes.iter().map(delete).collect()).await.map(drop)
}

/// Moves the horizon past every existing bucket, for a queue from which messages were removed without tombstones. No
/// absent message of those buckets is then taken to have completed. The open buckets are closed, so that later messages
/// are not in doubt.
pub(crate) async fn forget_all(ctx: &Context, queue: QueueId) -> Result<Attempt> {
    let (mut groups, mut rolls) = (Vec::new(), Vec::new());
    for log in logs_in(queue, &ctx.store.list(&queue.dir(), Freshness::Monotonic).await?) {
        let Some(tail) = Tail::open(&*ctx.store, queue, log).await? else { continue };
        groups.extend(TombstoneGroup::all_up_to(tail.bucket.place));
        rolls.extend(tail.roll().0);
    }
    extend_horizon(ctx, queue, &groups, rolls).await
}

async fn extend_horizon(ctx: &Context, queue: QueueId, groups: &[TombstoneGroup], mut ops: Vec<Op>) -> Result<Attempt> {
    let path = queue.horizon();
    let stored = ctx.store.read(&path, Freshness::Monotonic).await?;
    let mut horizon: Horizon = stored.as_ref().map(|node| codec::decode(&path, node)).transpose()?.unwrap_or_default();
    groups.iter().for_each(|&group| horizon.extend_to(group));
    let write = Op::replace(path, stored.as_ref(), codec::encode(&horizon));
    ops.extend([Op::exists(queue.wake()), write]);
    ctx.store.try_commit(&ops).await
}
