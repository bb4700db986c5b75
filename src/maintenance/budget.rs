//! Keeps the whole root within one budget, without counting every queue for each publish.
//!
//! Each queue has an *allowance*, and the root's `budget` node holds their sum. A publisher works within its queue's
//! allowance, and raises the allowance in steps. Only when the sum would pass the budget are all queues counted, and
//! their allowances cut back to what they use. Every change of an allowance is conditional on the `budget` node.

use std::sync::atomic::Ordering::Relaxed;

use super::completed::evict;
use crate::base::{Error, Result};
use crate::commit::sizing;
use crate::context::Context;
use crate::counts::budget::{
    BudgetRecord, EMPTY_QUEUE_BYTES, RootBudget, footprint, footprints, refusal, total, write_budget,
};
use crate::counts::{QueueCounts, add_to_totals};
use crate::schema::layout::{self, Log};
use crate::schema::{QueueId, codec};
use crate::store::{Freshness, Node, Op};

/// An allowance is raised by this many times what the queue's messages use, but by at most `1 / RAISE` of the free room.
const RAISE: u64 = 8;

#[derive(Clone, PartialEq, prost::Message)]
struct AllowanceRecord {
    #[prost(uint64, tag = "1")]
    bytes: u64,
}

/// The answer to a request for room in the budget.
pub(crate) enum AllowanceShare {
    /// A publisher may add this many bytes before it asks again.
    Granted(u64),
    /// The root has no budget.
    Unlimited,
    /// The root is full, and `shortfall` bytes would have to be freed.
    Refused { shortfall: u64, error: Error },
    /// Another client changed the allowances first, or they have been cut back. The queue must be counted again.
    Outdated,
}

impl AllowanceShare {
    /// `None` if `need` more bytes are within the limit.
    fn refusal(limit: u64, used: u64, need: u64) -> Option<Self> {
        let shortfall = used.saturating_add(need).saturating_sub(limit);
        (shortfall > 0).then(|| Self::Refused { shortfall, error: refusal(limit, used, need) })
    }
}

/// The step that writes a queue's allowance. It has no condition of its own, so its transaction must be conditional on
/// the `budget` node.
fn allot(queue: QueueId, node: Option<&Node>, bytes: u64) -> Op {
    Op::WriteOwned { path: queue.allowance(), data: codec::encode(&AllowanceRecord { bytes }), is_new: node.is_none() }
}

/// The allowance in bytes, which is 0 if there is no node. `None` if the node cannot be read.
fn allowance_in(queue: QueueId, node: Option<&Node>) -> Option<u64> {
    let Some(node) = node else { return Some(0) };
    codec::or_report(codec::decode::<AllowanceRecord>(&queue.allowance(), node)).map(|record| record.bytes)
}

/// One queue's allowance and the root's budget, as they were read.
pub(crate) struct Account {
    queue: QueueId,
    root: RootBudget,
    allowance: Option<Node>,
    /// How many children each of the queue's uncounted directories has.
    children: Vec<usize>,
}

impl Account {
    /// `None` means that the queue was destroyed.
    pub(crate) async fn with_queue_counts(ctx: &Context, queue: QueueId) -> Result<Option<(QueueCounts, Self)>> {
        let (queue_counts, account) = tokio::try_join!(biased; QueueCounts::take(ctx, queue), Self::read(ctx, queue))?;
        Ok(queue_counts.map(|queue_counts| (queue_counts, account)))
    }

    async fn read(ctx: &Context, queue: QueueId) -> Result<Self> {
        let ([root, allowance], []) =
            ctx.store.view([layout::budget(), queue.allowance()], [], Freshness::Monotonic).await?;
        let root = RootBudget::decode(ctx, root).await?;
        let children = if root.limit.is_some() { ctx.store.count(&queue.uncounted_dirs()).await? } else { Vec::new() };
        Ok(Self { queue, root, allowance, children })
    }

    /// Asks for room for `need` bytes, and raises the allowance if necessary. `pending` is the size of writes that
    /// `queue_counts` may not include yet.
    pub(crate) async fn draw(
        &self,
        ctx: &Context,
        queue_counts: &QueueCounts,
        need: u64,
        pending: u64,
    ) -> Result<AllowanceShare> {
        let Some(limit) = self.root.limit else { return Ok(AllowanceShare::Unlimited) };
        if let Some(correction) = queue_counts.tally.stray_overhead().filter(|_| queue_counts.is_exact) {
            ctx.store.try_commit(&[add_to_totals(self.queue.totals(), &queue_counts.totals, correction)?]).await?;
        }
        let taken = footprint(&queue_counts.tally, &self.children).saturating_add(pending);
        let shares = 2 * queue_counts.writers as u64;
        let Some(mut allowance) =
            allowance_in(self.queue, self.allowance.as_ref()).filter(|_| !self.root.is_unreadable)
        else {
            // With no allowance to go by, all queues are counted each time.
            let used = total(&footprints(ctx).await?);
            let granted = || AllowanceShare::Granted(need + (limit - used - need - pending) / RAISE / shares);
            return Ok(AllowanceShare::refusal(limit, used, need + pending).unwrap_or_else(granted));
        };
        let (others, wanted) = (self.root.record.allowances.saturating_sub(allowance), taken.saturating_add(need));
        let Some(free) = limit.checked_sub(others.saturating_add(wanted)).filter(|_| self.root.record.is_counted)
        else {
            return self.cut_back(ctx, limit, need + pending).await;
        };
        let raise =
            queue_counts.tally.footprint().saturating_add(pending + need).saturating_mul(RAISE).min(free / RAISE);
        if allowance < wanted + raise / RAISE {
            allowance = wanted + raise;
            let sum = self.root.with_allowances(others + allowance);
            if !ctx
                .store
                .try_commit(&[sum, allot(self.queue, self.allowance.as_ref(), allowance)])
                .await?
                .is_committed()
            {
                return Ok(AllowanceShare::Outdated);
            }
        }
        // Other publishers may be drawing on the same allowance, and what they use beyond it is counted only later.
        Ok(AllowanceShare::Granted(need + (allowance - wanted).min(free / shares)))
    }

    /// Counts all queues. If the count leaves room for `need` bytes, sets each allowance to what its queue uses.
    async fn cut_back(&self, ctx: &Context, limit: u64, need: u64) -> Result<AllowanceShare> {
        let footprints = footprints(ctx).await?;
        let used = total(&footprints);
        if let Some(refused) = AllowanceShare::refusal(limit, used, need) {
            return Ok(refused);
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
            (piece, rest) = rest.split_at(rest.len().min(sizing::items_at_once(&*ctx.store, sizing::CONDITIONAL_STEP)));
            let record = BudgetRecord { allowances: used, is_counted: rest.is_empty(), ..self.root.record.clone() };
            let allotments = piece.iter().map(|&(queue, node, bytes)| allot(queue, node, bytes));
            let ops = Vec::from_iter([write_budget(root.as_ref(), &record)].into_iter().chain(allotments));
            if !ctx.store.try_commit(&ops).await?.is_committed() || rest.is_empty() {
                return Ok(AllowanceShare::Outdated);
            }
            root = ctx.store.read(&layout::budget(), Freshness::Monotonic).await?;
            if root.as_ref().is_none_or(|node| node.data != codec::encode(&record)) {
                return Ok(AllowanceShare::Outdated);
            }
        }
    }
}

/// The steps that give a new queue its first allowance. Fails unless the root has room for an empty queue.
pub(crate) async fn admit_queue(ctx: &Context, queue: QueueId) -> Result<Vec<Op>> {
    let root = RootBudget::read(ctx).await?;
    let Some(limit) = root.limit else { return Ok(Vec::new()) };
    let allowances = root.record.allowances.saturating_add(EMPTY_QUEUE_BYTES);
    if root.record.is_counted && allowances <= limit {
        return Ok(vec![root.with_allowances(allowances), allot(queue, None, EMPTY_QUEUE_BYTES)]);
    }
    // The stored sum is incomplete or would pass the budget, so the next publish counts all queues, including this new
    // queue.
    match AllowanceShare::refusal(limit, total(&footprints(ctx).await?), EMPTY_QUEUE_BYTES) {
        Some(AllowanceShare::Refused { error, .. }) => Err(error),
        _ if root.record.is_counted => Ok(vec![root.with_allowances(allowances)]),
        _ => Ok(Vec::new()),
    }
}

/// Fails unless the root has room for `need` more bytes in the queue. Passing fresh `queue_counts` saves a count.
pub(crate) async fn check_budget(
    ctx: &Context,
    queue: QueueId,
    queue_counts: Option<&QueueCounts>,
    need: u64,
) -> Result<()> {
    let mut share = AllowanceShare::Outdated;
    if let Some(queue_counts) = queue_counts {
        share = Account::read(ctx, queue).await?.draw(ctx, queue_counts, need, 0).await?;
    }
    loop {
        match share {
            AllowanceShare::Granted(_) | AllowanceShare::Unlimited => return Ok(()),
            AllowanceShare::Refused { error, .. } => return Err(error),
            AllowanceShare::Outdated => {
                let Some((queue_counts, account)) = Account::with_queue_counts(ctx, queue).await? else {
                    return Ok(());
                };
                share = account.draw(ctx, &queue_counts, need, 0).await?;
            }
        }
    }
}

/// Checks the budget after settles have stored errors or results, which take room that no publisher has asked for. If the
/// root is over its budget, the queue's completed messages are evicted. If eviction is not enough, this client stores
/// less of each failure's error.
pub(super) async fn account_for_growth(ctx: &Context, queue: QueueId) -> Result<()> {
    loop {
        let Some((queue_counts, account)) = Account::with_queue_counts(ctx, queue).await? else { return Ok(()) };
        let refusal = match account.draw(ctx, &queue_counts, 0, 0).await? {
            AllowanceShare::Outdated => continue,
            AllowanceShare::Refused { .. } if evict_some(ctx, queue, &queue_counts).await? > 0 => continue,
            AllowanceShare::Refused { error, .. } => Some(error),
            AllowanceShare::Granted(_) | AllowanceShare::Unlimited => None,
        };
        let was_over = ctx.is_over_budget.swap(refusal.is_some(), Relaxed);
        if let Some(error) = refusal.filter(|_| !was_over) {
            tracing::warn!(
                %error,
                "the root is over its budget, so a message that fails keeps only the start and the end of its last error"
            );
        }
        return Ok(());
    }
}

/// Evicts a batch of completed messages, so that a queue at a limit is not counted again for every publish. Returns how
/// many were evicted.
pub(crate) async fn evict_some(ctx: &Context, queue: QueueId, queue_counts: &QueueCounts) -> Result<u64> {
    let kept = queue_counts.tally.of(Log::Completed).0;
    let evicted = if kept > 0 { evict(ctx, queue, (kept / 16).clamp(1, 1000)).await? } else { 0 };
    if evicted > 0 {
        tracing::info!(evicted, "evicted completed messages to make room");
    }
    Ok(evicted)
}
