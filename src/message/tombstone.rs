//! Tombstones: the record of which messages were removed before they completed, and which results are gone.
//!
//! A message that completes leaves nothing behind, so a child takes an absent parent to have completed unless the parent
//! has a tombstone.

use std::collections::BTreeMap;
use std::fmt;

use super::id::MessageId;
use crate::base::Result;
use crate::base::env::Env;
use crate::schema::layout::{Log, Place, parse_bucket};
use crate::schema::{QueueId, Token, Uid, codec};
use crate::store::{Node, Op, Path};

/// What a tombstone says has been lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Loss {
    /// The message was removed before it had completed.
    Message,
    /// The message completed, and its result was evicted or deleted.
    Result,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tombstone {
    pub id: MessageId,
    pub loss: Loss,
}

/// A class of tombstones whose bucket numbers are in order of age, so that the oldest tombstones can be forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Series {
    pub loss: Loss,
    /// Whether this queue issued the ids. An imported id names a bucket of another queue, so it is in a separate series.
    is_own: bool,
    log: Log,
}

/// The tombstones that can share a node: those of one series whose ids name one bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TombstoneGroup {
    pub series: Series,
    pub bucket: u64,
}

/// A node of tombstones, as a listing shows it.
#[derive(Clone, Debug)]
pub(crate) struct ListedTombstones {
    pub path: Path,
    pub group: TombstoneGroup,
    /// How many tombstones the node holds.
    pub count: usize,
    pub written_at_ms: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
struct TombstonesRecord {
    #[prost(bytes = "vec", tag = "1")]
    uids: Vec<u8>,
}

/// A record of which tombstones have been forgotten. For each series, it holds the last bucket that has lost any.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Horizon {
    #[prost(btree_map = "string, uint64", tag = "1")]
    buckets: BTreeMap<String, u64>,
}

/// The tombstones that one transaction is to write in one queue.
#[derive(Default)]
pub(crate) struct NewTombstones(BTreeMap<TombstoneGroup, Vec<Uid>>);

impl Tombstone {
    pub(crate) fn group(self, queue: QueueId) -> TombstoneGroup {
        let Self { id, loss } = self;
        TombstoneGroup {
            series: Series { loss, is_own: id.was_issued_by(queue), log: id.origin.log },
            bucket: id.origin.bucket,
        }
    }
}

impl TombstoneGroup {
    /// The last possible group in each series of `log`, if `bucket` is the log's last bucket. Imported ids can name any
    /// bucket, so their series run to the highest number.
    pub(crate) fn all_up_to(Place { log, bucket }: Place) -> impl Iterator<Item = Self> {
        let of_loss = move |loss| {
            [(true, bucket), (false, u64::MAX)]
                .map(|(is_own, bucket)| Self { series: Series { loss, is_own, log }, bucket })
        };
        [Loss::Message, Loss::Result].into_iter().flat_map(of_loss)
    }

    pub(crate) fn place(self) -> Place {
        Place { log: self.series.log, bucket: self.bucket }
    }

    /// The step that stores `uids` in a node named `LOSS-own|other-LOG-BUCKET-COUNT-TIME-RANDOM`.
    pub(crate) fn write(self, queue: QueueId, uids: &[Uid], env: &dyn Env) -> Op {
        let data = codec::encode(&TombstonesRecord { uids: Uid::pack(uids.iter().copied()) });
        let name =
            format!("{}-{}-{}-{}-{}", self.series, self.bucket, uids.len(), env.now_ms(), Token::<10>::random(env));
        Op::WriteOwned { path: queue.tombstones().join(&name), data, is_new: true }
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let loss = if self.loss == Loss::Message { "message" } else { "result" };
        write!(f, "{loss}-{}-{}", if self.is_own { "own" } else { "other" }, self.log)
    }
}

impl ListedTombstones {
    pub(crate) fn parse(queue: QueueId, name: &str) -> Option<Self> {
        let [loss, issuer, log, bucket, count, time, _] = Vec::from_iter(name.split('-'))[..] else { return None };
        let loss = match loss {
            "message" => Loss::Message,
            "result" => Loss::Result,
            _ => return None,
        };
        let series = Series { loss, is_own: issuer == "own", log: Log::parse(log)? };
        let group = TombstoneGroup { series, bucket: parse_bucket(bucket)? };
        Some(Self {
            path: queue.tombstones().join(name),
            group,
            count: count.parse::<u16>().ok()?.into(),
            written_at_ms: time.parse().ok()?,
        })
    }

    pub(crate) fn decode(&self, node: &Node) -> Result<Vec<Uid>> {
        Ok(Uid::unpack(&codec::decode::<TombstonesRecord>(&self.path, node)?.uids).collect())
    }
}

impl Horizon {
    pub(crate) fn covers(&self, group: TombstoneGroup) -> bool {
        !self.buckets.is_empty()
            && self.buckets.get(&group.series.to_string()).is_some_and(|&last| group.bucket <= last)
    }

    pub(crate) fn extend_to(&mut self, group: TombstoneGroup) {
        let last = self.buckets.entry(group.series.to_string()).or_default();
        *last = group.bucket.max(*last);
    }
}

impl NewTombstones {
    pub(crate) fn add(&mut self, queue: QueueId, tombstone: Tombstone) {
        self.0.entry(tombstone.group(queue)).or_default().push(tombstone.id.uid);
    }

    pub(crate) fn has(&self, group: TombstoneGroup) -> bool {
        self.0.contains_key(&group)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn write(&self, queue: QueueId, env: &dyn Env) -> impl Iterator<Item = Op> {
        self.0.iter().map(move |(group, uids)| group.write(queue, uids, env))
    }
}
