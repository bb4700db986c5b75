//! The counts that a lane carries. A queue's counts are its totals plus its entry in every lane.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::base::Result;
use crate::message::{Change, Tally, TallyRecord};
use crate::schema::{QueueId, codec};
use crate::store::{Freshness, Node, Op, Path, Store};

/// The most queues that one lane keeps counts for. The lane's node is written whole in every transaction, and folding the
/// lane must fit in one transaction.
pub(crate) const MAX_QUEUES: usize = 64;

/// The net effect of one lane's transactions on the counts of each queue, since the lane was last folded.
#[derive(Clone, Debug, Default)]
pub(crate) struct LaneCounts(BTreeMap<QueueId, Tally>);

/// What a lane's node holds.
#[derive(Clone, PartialEq, prost::Message)]
struct LaneRecord {
    /// Identifies the attempt that wrote this record, so that its sender can recognise the write after a lost reply.
    #[prost(uint64, tag = "1")]
    serial: u64,
    #[prost(message, repeated, tag = "2")]
    tallies: Vec<QueueTallyRecord>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct QueueTallyRecord {
    #[prost(fixed64, tag = "1")]
    queue: u64,
    #[prost(message, required, tag = "2")]
    tally: TallyRecord,
}

impl LaneCounts {
    /// Decodes a lane's node into the number of the attempt that wrote it, and the lane counts.
    pub(crate) fn decode(path: &Path, node: &Node) -> Result<(u64, Self)> {
        let LaneRecord { serial, tallies } = codec::decode(path, node)?;
        Ok((serial, Self(tallies.into_iter().map(|entry| (QueueId(entry.queue), entry.tally.into())).collect())))
    }

    pub(crate) fn encode(&self, serial: u64) -> Bytes {
        let tallies =
            self.0.iter().map(|(queue, &tally)| QueueTallyRecord { queue: queue.0, tally: tally.into() }).collect();
        codec::encode(&LaneRecord { serial, tallies })
    }

    pub(crate) fn add(&mut self, queue: QueueId, tally: Tally) {
        *self.0.entry(queue).or_default() += tally;
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(&queue, &tally)| self.add(queue, tally));
    }

    pub(crate) fn get(&self, queue: QueueId) -> Tally {
        self.0.get(&queue).copied().unwrap_or_default()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn has_room_for(&self, changes: &[Change]) -> bool {
        let new = changes.iter().map(Change::queue).filter(|queue| !self.0.contains_key(queue));
        self.len() + changes.len() <= MAX_QUEUES || self.len() + BTreeSet::from_iter(new).len() <= MAX_QUEUES
    }

    /// The steps that add these counts to the queues' totals, leaving out queues that were destroyed.
    pub(crate) async fn fold(&self, store: &(dyn Store + 'static)) -> Result<Vec<Op>> {
        let tallies: Vec<_> = self.0.iter().filter(|&(_, &tally)| tally != Tally::default()).collect();
        let paths: Vec<Path> = tallies.iter().map(|(queue, _)| queue.totals()).collect();
        let nodes = store.read_all(&paths, Freshness::Monotonic).await?;
        let update = |((path, node), (_, &tally)): ((Path, Option<Node>), (_, &Tally))| {
            let node = node?;
            codec::or_report(add_to_totals(path, &node, tally))
        };
        Ok(paths.into_iter().zip(nodes).zip(tallies).filter_map(update).collect())
    }
}

/// The step that adds `tally` to a queue's totals, on condition that the totals are still as in `node`.
pub(crate) fn add_to_totals(path: Path, node: &Node, tally: Tally) -> Result<Op> {
    let mut totals = Tally::from(codec::decode::<TallyRecord>(&path, node)?);
    totals += tally;
    Ok(Op::Update { path, data: codec::encode(&TallyRecord::from(totals)), version: Some(node.version) })
}
