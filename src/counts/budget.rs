//! The root's budget, and how much of it the queues use.

use std::collections::BTreeMap;

use bytesize::ByteSize;

use super::queue_counts::all_tallies;
use crate::base::{Error, ErrorKind, Result};
use crate::context::Context;
use crate::message::{NODE_BYTES, Tally};
use crate::schema::{QueueId, codec, create_top_dirs, layout};
use crate::store::{Freshness, Node, Op, Space};

/// The size of the nodes that an empty queue has, not counting its shards.
pub(crate) const EMPTY_QUEUE_BYTES: u64 = 24 * NODE_BYTES;
/// Schedules are counted and not read, so each is taken to be as large as it may be.
pub(crate) const SCHEDULE_BYTES: u64 = 17 << 10;
const QUEUES_COUNTED_AT_ONCE: usize = 400;

/// What the root's `budget` node holds.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct BudgetRecord {
    /// If this is absent, the store's default applies.
    #[prost(uint64, optional, tag = "1")]
    pub max_bytes: Option<u64>,
    /// The sum of the queues' allowances.
    #[prost(uint64, tag = "2")]
    pub allowances: u64,
    /// Whether every queue has been given an allowance. A queue that an earlier release made starts without one.
    #[prost(bool, tag = "3")]
    pub is_counted: bool,
}

/// The root's `budget` node, as it was read.
pub(crate) struct RootBudget {
    pub record: BudgetRecord,
    pub node: Option<Node>,
    /// Whether the node cannot be read. If so, the store's default applies, and the node is left alone.
    pub is_unreadable: bool,
    /// `None` if the root has no budget.
    pub limit: Option<u64>,
}

impl RootBudget {
    pub(crate) async fn read(ctx: &Context) -> Result<Self> {
        Self::decode(ctx, ctx.store.read(&layout::budget(), Freshness::Monotonic).await?).await
    }

    pub(crate) async fn decode(ctx: &Context, node: Option<Node>) -> Result<Self> {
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

    /// Sets the budget. `None` restores the store's default. A node that cannot be read is replaced.
    pub(crate) async fn set(ctx: &Context, max_bytes: Option<u64>) -> Result<()> {
        loop {
            create_top_dirs(&*ctx.store).await?;
            let node = ctx.store.read(&layout::budget(), Freshness::Latest).await?;
            // While the root had no budget, nobody kept the allowances.
            let record = BudgetRecord { max_bytes, allowances: 0, is_counted: false };
            if ctx.store.try_commit(&[write_budget(node.as_ref(), &record)]).await?.is_committed() {
                return Ok(());
            }
        }
    }

    /// The step that stores a new sum of the allowances, on condition that the node is still as it was read.
    pub(crate) fn with_allowances(&self, allowances: u64) -> Op {
        write_budget(self.node.as_ref(), &BudgetRecord { allowances, ..self.record.clone() })
    }
}

/// The error for a write of `need` bytes that the budget has no room for.
pub(crate) fn refusal(limit: u64, used: u64, need: u64) -> Error {
    let enough_mib = limit.max(used.saturating_add(need)).saturating_mul(2).div_ceil(1 << 20);
    let lack = if need > 0 && used < limit {
        format!(", which leaves no room for {} more", ByteSize(need))
    } else {
        String::new()
    };
    let cause = format!(
        "the root is full: all its queues together take {} of the store, and its budget is {}{lack}. Consume or clear some \
         messages, or destroy unused queues. If the servers have the room, raise the budget, as with `coordq config \
         max_bytes={enough_mib}MiB`; on ZooKeeper, keep it to 30% of the heap",
        ByteSize(used),
        ByteSize(limit)
    );
    Error::new(ErrorKind::StoreFull, cause)
}

/// The budget and its use as a [`Space`], so that a space limit can be applied to them.
pub(crate) async fn as_space(ctx: &Context) -> Result<Option<Space>> {
    let Some(limit) = RootBudget::read(ctx).await?.limit else { return Ok(None) };
    Ok(Some(Space::known(total(&footprints(ctx).await?), limit)))
}

pub(crate) fn write_budget(as_read: Option<&Node>, record: &BudgetRecord) -> Op {
    Op::replace(layout::budget(), as_read, codec::encode(record))
}

/// How many bytes of the budget one queue uses. `children` has the number of children in each of the queue's [uncounted
/// directories](QueueId::uncounted_dirs).
pub(crate) fn footprint(tally: &Tally, children: &[usize]) -> u64 {
    let (&schedules, shards) = children.split_first().unwrap_or((&0, &[]));
    let nodes =
        EMPTY_QUEUE_BYTES + SCHEDULE_BYTES * schedules as u64 + NODE_BYTES * shards.iter().sum::<usize>() as u64;
    tally.footprint().saturating_add(nodes)
}

/// How many bytes of the budget each queue uses.
pub(crate) async fn footprints(ctx: &Context) -> Result<BTreeMap<QueueId, u64>> {
    let (tallies, mut footprints) = (Vec::from_iter(all_tallies(ctx).await?), BTreeMap::new());
    for tallies in tallies.chunks(QUEUES_COUNTED_AT_ONCE) {
        let dirs = Vec::from_iter(tallies.iter().flat_map(|(queue, _)| queue.uncounted_dirs()));
        let counts = ctx.store.count(&dirs).await?;
        let with_children = tallies.iter().zip(counts.chunks(dirs.len() / tallies.len()));
        footprints.extend(with_children.map(|((queue, tally), children)| (*queue, footprint(tally, children))));
    }
    Ok(footprints)
}

pub(crate) fn total(footprints: &BTreeMap<QueueId, u64>) -> u64 {
    footprints.values().copied().fold(0, u64::saturating_add)
}
