//! The counts that a lane carries. A queue's counts are its totals plus its entry in every lane.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::base::Result;
use crate::message::{Change, Tally, TallyRecord};
use crate::schema::{QueueId, codec};
use crate::store::{Freshness, Node, Op, Path, Store};

/// A lane is written whole in every transaction, and folding it must fit in one, so it counts for few queues.
pub(crate) const MAX_QUEUES: usize = 64;

#[derive(Clone, Debug, Default)]
pub(crate) struct LaneCounts(BTreeMap<QueueId, Tally>);

/// What a lane's node holds.
#[derive(Clone, PartialEq, prost::Message)]
struct LaneRecord {
    /// Names the try that wrote this, so that its sender can recognise it after a lost reply.
    #[prost(uint64, tag = "1")]
    turn: u64,
    #[prost(message, repeated, tag = "2")]
    lines: Vec<QueueTallyRecord>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct QueueTallyRecord {
    #[prost(fixed64, tag = "1")]
    queue: u64,
    #[prost(message, required, tag = "2")]
    tally: TallyRecord,
}

impl LaneCounts {
    /// The turn and the ledger in a lane's node.
    pub(crate) fn decode(path: &Path, node: &Node) -> Result<(u64, Self)> {
        let LaneRecord { turn, lines } = codec::decode(path, node)?;
        Ok((turn, Self(lines.into_iter().map(|line| (QueueId(line.queue), line.tally.into())).collect())))
    }

    pub(crate) fn encode(&self, turn: u64) -> Bytes {
        let lines =
            self.0.iter().map(|(queue, &tally)| QueueTallyRecord { queue: queue.0, tally: tally.into() }).collect();
        codec::encode(&LaneRecord { turn, lines })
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

    /// The steps that add this ledger to the queues' totals, leaving out queues that were destroyed.
    pub(crate) async fn fold(&self, store: &(dyn Store + 'static)) -> Result<Vec<Op>> {
        let lines: Vec<_> = self.0.iter().filter(|&(_, &tally)| tally != Tally::default()).collect();
        let paths: Vec<Path> = lines.iter().map(|(queue, _)| queue.totals()).collect();
        let nodes = store.read_all(&paths, Freshness::Monotonic).await?;
        let update = |((path, node), (_, &tally)): ((Path, Option<Node>), (_, &Tally))| {
            let node = node?;
            codec::or_report(add_to_totals(path, &node, tally))
        };
        Ok(paths.into_iter().zip(nodes).zip(lines).filter_map(update).collect())
    }
}

/// The step that adds `tally` to a queue's totals, if those are still as in `node`.
pub(crate) fn add_to_totals(path: Path, node: &Node, tally: Tally) -> Result<Op> {
    let mut totals = Tally::from(codec::decode::<TallyRecord>(&path, node)?);
    totals += tally;
    Ok(Op::Update { path, data: codec::encode(&TallyRecord::from(totals)), version: Some(node.version) })
}
