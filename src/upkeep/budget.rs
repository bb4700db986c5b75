//! Keeps the whole root within one budget, without counting every queue for each publish.
//!
//! Each queue has an *allowance*, and the root's node holds their sum. A publisher works within its queue's allowance, and
//! raises that in steps. Only when the sum would pass the budget are all queues counted, and their allowances cut back to
//! what they take. Every change of an allowance is conditional on the root's node.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use bytesize::ByteSize;

use super::evict;
use crate::codec;
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::{self, Log};
use crate::message::{NODE_BYTES, Tally};
use crate::owner::ledger::add_to_totals;
use crate::owner::{Census, all_tallies, create_top_dirs};
use crate::store::{Freshness, Node, Op, Path};
use crate::token::Generation;

/// The nodes that a queue has with no message in it, but for its shards.
const EMPTY_QUEUE_BYTES: u64 = 24 * NODE_BYTES;
/// A raise is so many times what the queue's messages take, and at most this fraction of what is free.
const RAISE: u64 = 8;
const ALLOWANCES_AT_ONCE: usize = 96;
const QUEUES_COUNTED_AT_ONCE: usize = 400;
/// A consumer looks at the budget about once in so many bytes that its settles add.
const GROWTH_PER_LOOK: u64 = 256 << 10;

#[derive(Clone, PartialEq, prost::Message)]
struct BudgetRecord {
    /// Left out, the store's default applies.
    #[prost(uint64, optional, tag = "1")]
    max_bytes: Option<u64>,
    #[prost(uint64, tag = "2")]
    allowances: u64,
    /// Whether every queue has been given an allowance, which one that an earlier release made has not.
    #[prost(bool, tag = "3")]
    is_counted: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
struct AllowanceRecord {
    #[prost(uint64, tag = "1")]
    bytes: u64,
}

/// The root's node, as it was read.
pub(crate) struct RootBudget {
    record: BudgetRecord,
    node: Option<Node>,
    /// The store's default then applies, and the node is left alone.
    pub is_unreadable: bool,
    /// `None` if the root has no budget.
    pub limit: Option<u64>,
}

pub(crate) enum Share {
    /// A publisher may add so many bytes before it asks again.
    Granted(u64),
    Refused(Error),
    /// Another client changed the allowances first, or they have been cut back. The queue must be counted again.
    Outdated,
}

impl RootBudget {
    pub(crate) async fn read(ctx: &Context) -> Result<Self> {
        Self::decode(ctx, ctx.store.read(&layout::budget(), Freshness::Monotonic).await?).await
    }

    async fn decode(ctx: &Context, node: Option<Node>) -> Result<Self> {
        let record = node.as_ref().map(|node| codec::or_report(codec::decode::<BudgetRecord>(&layout::budget(), node)));
        let (is_unreadable, record) = (matches!(record, Some(None)), record.flatten().unwrap_or_default());
        let limit = match record.max_bytes {
            None => ctx.store.default_budget().await?,
            stated => stated.filter(|&bytes| bytes < u64::MAX),
        };
        Ok(Self { record, node, is_unreadable, limit })
    }

    pub(crate) fn is_default(&self) -> bool {
        self.record.max_bytes.is_none()
    }

    /// `None` goes back to the store's default. A node that cannot be read is replaced.
    pub(crate) async fn set(ctx: &Context, max_bytes: Option<u64>) -> Result<()> {
        loop {
            create_top_dirs(&*ctx.store).await?;
            let node = ctx.store.read(&layout::budget(), Freshness::Latest).await?;
            // While the root had no budget, nobody kept the allowances.
            let record = BudgetRecord { max_bytes, allowances: 0, is_counted: false };
            if ctx.store.try_commit(&[write(layout::budget(), node.as_ref(), &record)]).await? {
                return Ok(());
            }
        }
    }

    fn with_allowances(&self, allowances: u64, is_counted: bool) -> Op {
        write(layout::budget(), self.node.as_ref(), &BudgetRecord { allowances, is_counted, ..self.record.clone() })
    }

    fn refusal(&self, used: u64) -> Error {
        let (limit, used) = (self.limit.unwrap_or_default(), ByteSize(used));
        let doubled = limit.saturating_mul(2).div_ceil(1 << 20);
        let cause = format!(
            "the root is full: all its queues together take {used} of the store, and its budget is {}. Consume or clear \
             some messages, or if the servers have the room, raise the budget once, as with `coordq config \
             max_bytes={doubled}MiB`. On ZooKeeper, keep it to 30% of the heap",
            ByteSize(limit)
        );
        Error::new(ErrorKind::StoreFull, cause)
    }
}

fn write(path: Path, node: Option<&Node>, record: &impl prost::Message) -> Op {
    match (node, codec::encode(record)) {
        (Some(node), data) => Op::Update { path, data, version: Some(node.version) },
        (None, data) => Op::Create { path, data },
    }
}

/// Writes an allowance in a transaction that the root's node guards.
fn allot(queue: Generation, node: Option<&Node>, bytes: u64) -> Op {
    Op::WriteOwned { path: queue.allowance(), data: codec::encode(&AllowanceRecord { bytes }), is_new: node.is_none() }
}

/// `None` if the node cannot be read.
fn allowance_in(queue: Generation, node: Option<&Node>) -> Option<u64> {
    let Some(node) = node else { return Some(0) };
    codec::or_report(codec::decode::<AllowanceRecord>(&queue.allowance(), node)).map(|record| record.bytes)
}

fn footprint(tally: &Tally, shards: &[usize]) -> u64 {
    tally.footprint().saturating_add(EMPTY_QUEUE_BYTES + NODE_BYTES * shards.iter().sum::<usize>() as u64)
}

/// What each queue takes of the budget.
pub(crate) async fn footprints(ctx: &Context) -> Result<BTreeMap<Generation, u64>> {
    let (tallies, mut footprints) = (Vec::from_iter(all_tallies(ctx).await?), BTreeMap::new());
    for tallies in tallies.chunks(QUEUES_COUNTED_AT_ONCE) {
        let dirs = Vec::from_iter(tallies.iter().flat_map(|(queue, _)| queue.sharded_dirs()));
        let shards = ctx.store.count(&dirs).await?;
        let shards = shards.chunks(dirs.len() / tallies.len());
        footprints
            .extend(tallies.iter().zip(shards).map(|((queue, tally), shards)| (*queue, footprint(tally, shards))));
    }
    Ok(footprints)
}

pub(crate) fn total(footprints: &BTreeMap<Generation, u64>) -> u64 {
    footprints.values().copied().fold(0, u64::saturating_add)
}

/// One queue's standing with the budget.
pub(crate) struct Account {
    queue: Generation,
    root: RootBudget,
    allowance: Option<Node>,
    shards: Vec<usize>,
}

impl Account {
    pub(crate) async fn read(ctx: &Context, queue: Generation) -> Result<Self> {
        let ([root, allowance], []) =
            ctx.store.view([layout::budget(), queue.allowance()], [], Freshness::Monotonic).await?;
        let root = RootBudget::decode(ctx, root).await?;
        let shards = if root.limit.is_some() { ctx.store.count(&queue.sharded_dirs()).await? } else { Vec::new() };
        Ok(Self { queue, root, allowance, shards })
    }

    /// Finds `need` bytes, beside `pending` ones that the `census` may not include.
    pub(crate) async fn draw(&self, ctx: &Context, census: &Census, need: u64, pending: u64) -> Result<Share> {
        let Some(limit) = self.root.limit else { return Ok(Share::Granted(u64::MAX)) };
        if let Some(correction) = census.tally.stray_overhead().filter(|_| census.is_exact) {
            ctx.store.try_commit(&[add_to_totals(self.queue.totals(), &census.totals, correction)?]).await?;
        }
        let taken = footprint(&census.tally, &self.shards).saturating_add(pending);
        let shares = 2 * census.writers as u64;
        let Some(mut allowance) =
            allowance_in(self.queue, self.allowance.as_ref()).filter(|_| !self.root.is_unreadable)
        else {
            // With no allowance to go by, all queues are counted each time.
            let used = total(&footprints(ctx).await?);
            let free = limit.checked_sub(used.saturating_add(need).saturating_add(pending));
            return Ok(free.map_or_else(
                || Share::Refused(self.root.refusal(used)),
                |free| Share::Granted(need + free / RAISE / shares),
            ));
        };
        let (others, wanted) = (self.root.record.allowances.saturating_sub(allowance), taken.saturating_add(need));
        let Some(free) = limit.checked_sub(others.saturating_add(wanted)).filter(|_| self.root.record.is_counted)
        else {
            return self.cut_back(ctx, need.saturating_add(pending)).await;
        };
        let raise = (census.tally.footprint() + pending + need).saturating_mul(RAISE).min(free / RAISE);
        if allowance < wanted + raise / RAISE {
            allowance = wanted + raise;
            let sum = self.root.with_allowances(others + allowance, true);
            if !ctx.store.try_commit(&[sum, allot(self.queue, self.allowance.as_ref(), allowance)]).await? {
                return Ok(Share::Outdated);
            }
        }
        // Other publishers may be drawing on the same allowance, and what they take beyond it is counted only later.
        Ok(Share::Granted(need + (allowance - wanted).min(free / shares)))
    }

    /// Counts all queues. If that leaves room for `need`, makes each allowance what its queue takes.
    async fn cut_back(&self, ctx: &Context, need: u64) -> Result<Share> {
        let footprints = footprints(ctx).await?;
        let used = total(&footprints);
        if self.root.limit.is_some_and(|limit| used.saturating_add(need) > limit) {
            return Ok(Share::Refused(self.root.refusal(used)));
        }
        tracing::debug!(used, "cutting the queues' allowances back to what they take");
        let paths = Vec::from_iter(footprints.keys().map(|queue| queue.allowance()));
        let nodes = ctx.store.read_all(&paths, Freshness::Monotonic).await?;
        let allowances = footprints.iter().zip(&nodes).map(|((&queue, &bytes), node)| (queue, node.as_ref(), bytes));
        let has_changed = |queue, node, bytes| allowance_in(queue, node).is_some_and(|allowance| allowance != bytes);
        let changed = Vec::from_iter(allowances.filter(|&(queue, node, bytes)| has_changed(queue, node, bytes)));
        let (mut root, mut rest) = (self.root.node.clone(), &changed[..]);
        loop {
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(ALLOWANCES_AT_ONCE));
            let record = BudgetRecord { allowances: used, is_counted: rest.is_empty(), ..self.root.record.clone() };
            let allotments = piece.iter().map(|&(queue, node, bytes)| allot(queue, node, bytes));
            let ops = Vec::from_iter([write(layout::budget(), root.as_ref(), &record)].into_iter().chain(allotments));
            if !ctx.store.try_commit(&ops).await? || rest.is_empty() {
                return Ok(Share::Outdated);
            }
            root = ctx.store.read(&layout::budget(), Freshness::Monotonic).await?;
            if root.as_ref().is_none_or(|node| node.data != codec::encode(&record)) {
                return Ok(Share::Outdated);
            }
        }
    }
}

/// Fails unless the root has room for one more queue.
pub(crate) async fn check_room_for_a_queue(ctx: &Context) -> Result<()> {
    let root = RootBudget::read(ctx).await?;
    let fits = |used: u64| root.limit.is_none_or(|limit| used.saturating_add(EMPTY_QUEUE_BYTES + NODE_BYTES) <= limit);
    if root.limit.is_none() || root.record.is_counted && fits(root.record.allowances) {
        return Ok(());
    }
    let used = total(&footprints(ctx).await?);
    if fits(used) { Ok(()) } else { Err(root.refusal(used)) }
}

/// Whether a settle that adds `bytes` is one after which to [account for the growth](account_for_growth). It is left to
/// chance, so that clients which settle one message each take their part.
pub(crate) fn is_time_to_account(ctx: &Context, bytes: u64) -> bool {
    bytes > 0 && ctx.env.random() % GROWTH_PER_LOOK < bytes
}

/// Errors and results take room that no publisher has asked for. Over the budget, the queue's kept completions go, and
/// this client's failures keep less of their errors.
pub(super) async fn account_for_growth(ctx: &Context, queue: Generation) -> Result<()> {
    loop {
        let (Some(census), account) = tokio::try_join!(biased; Census::take(ctx, queue), Account::read(ctx, queue))?
        else {
            return Ok(());
        };
        let refusal = match account.draw(ctx, &census, 0, 0).await? {
            Share::Outdated => continue,
            Share::Refused(_) if evict_some(ctx, queue, &census).await? => continue,
            Share::Refused(error) => Some(error),
            Share::Granted(_) => None,
        };
        let was_over = ctx.is_over_budget.swap(refusal.is_some(), Relaxed);
        if let Some(error) = refusal.filter(|_| !was_over) {
            tracing::warn!(%error, "a message that fails now keeps only the start and the end of its last error");
        }
        return Ok(());
    }
}

/// A few at once, so that a queue at a limit is not counted for every message. Returns whether any went.
pub(super) async fn evict_some(ctx: &Context, queue: Generation, census: &Census) -> Result<bool> {
    let kept = census.tally.of(Log::Completed).0;
    let evicted = if kept > 0 { evict(ctx, queue, (kept / 16).clamp(1, 1000)).await? } else { 0 };
    if evicted > 0 {
        tracing::info!(evicted, "removed kept completions to make room in a full queue");
    }
    Ok(evicted > 0)
}
