//! A child's parents: the limits on them, and how their list is stored.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::id::MessageId;
use super::tombstone::Loss;
use crate::base::{Error, ErrorKind, Result};
use crate::schema::layout::Place;
use crate::schema::{QueueId, Uid, codec};
use crate::store::{Node, Path};

/// The most parents that a message can wait for: 20,000.
// The list of parents must fit one transaction, together with the largest payload and a result reference for each of the
// parents' buckets.
pub const MAX_PARENTS: usize = 20_000;
const MAX_PLACES: usize = 300;

/// The parents, or parents' results, that a child has lost. One example of each kind of loss is enough to stop the child,
/// and to say why.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Losses {
    /// A parent that is gone and is not known to have completed.
    pub removed: Option<MessageId>,
    /// A parent that has completed, and whose result is or may be gone.
    pub without_result: Option<MessageId>,
}

/// A child's list of parents, as it was read from the store.
#[derive(Default)]
pub(crate) struct Parents {
    pub ids: Vec<MessageId>,
    /// The losses that were known when the child was stored. Tombstones record later losses.
    pub losses: Losses,
}

impl Losses {
    pub(crate) fn note(&mut self, parent: MessageId, loss: Loss) {
        match loss {
            Loss::Message => self.removed.get_or_insert(parent),
            Loss::Result => self.without_result.get_or_insert(parent),
        };
    }
}

/// What a child's own record says about its parents. The list of parents is in a separate node.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Dependency {
    #[prost(uint32, tag = "1")]
    pub list_bytes: u32,
    /// The buckets that the parents' ids name. A result reference for each bucket keeps the parents' results and
    /// tombstones.
    #[prost(string, repeated, tag = "2")]
    places: Vec<String>,
    /// Whether the child has finished waiting for its parents.
    #[prost(bool, tag = "3")]
    pub is_met: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
struct ParentsRecord {
    #[prost(message, repeated, tag = "1")]
    runs: Vec<ParentsInBucket>,
    /// This field and the next hold the ids in the child's [`Losses`].
    #[prost(string, optional, tag = "2")]
    removed: Option<String>,
    #[prost(string, optional, tag = "3")]
    without_result: Option<String>,
}

/// Consecutive parents whose ids name the same bucket.
#[derive(Clone, PartialEq, prost::Message)]
struct ParentsInBucket {
    #[prost(string, tag = "1")]
    place: String,
    #[prost(bytes = "vec", tag = "2")]
    uids: Vec<u8>,
}

pub(super) fn check(parents: &[MessageId], has_key: bool) -> Result<()> {
    check_count(parents.len(), has_key)?;
    if places(parents).len() <= MAX_PLACES { Ok(()) } else { Err(too_many()) }
}

pub(crate) fn check_count(parents: usize, has_key: bool) -> Result<()> {
    match parents {
        1.. if has_key => Err(Error::invalid("a message can have a key or wait for parents, but not both")),
        ..=MAX_PARENTS => Ok(()),
        _ => Err(too_many()),
    }
}

fn too_many() -> Error {
    let cause = format!(
        "a message can wait for at most {MAX_PARENTS} parents, whose ids may have at most {MAX_PLACES} different \
         prefixes (the part before the last hyphen)"
    );
    Error::new(ErrorKind::TooLarge, cause)
}

fn places(parents: &[MessageId]) -> BTreeSet<Place> {
    parents.iter().map(|parent| parent.origin).collect()
}

/// The child's [`Dependency`] and its encoded list of parents. `None` if there are no parents.
pub(super) fn describe(parents: &[MessageId], losses: Losses) -> Option<(Dependency, Bytes)> {
    let run = |ids: &[MessageId]| ParentsInBucket {
        place: ids[0].origin.to_string(),
        uids: Uid::pack(ids.iter().map(|id| id.uid)),
    };
    (!parents.is_empty()).then(|| {
        let list = codec::encode(&ParentsRecord {
            runs: parents.chunk_by(|a, b| a.origin == b.origin).map(run).collect(),
            removed: losses.removed.map(|id| id.to_string()),
            without_result: losses.without_result.map(|id| id.to_string()),
        });
        let places = places(parents).iter().map(Place::to_string).collect();
        (Dependency { list_bytes: list.len() as u32, places, is_met: false }, list)
    })
}

pub(crate) fn decode(path: &Path, node: Option<&Node>) -> Result<Parents> {
    let node = node.ok_or_else(|| codec::unreadable(path, "it is missing"))?;
    let ParentsRecord { runs, removed, without_result } = codec::decode(path, node)?;
    let (mut ids, damaged) = (Vec::new(), || codec::unreadable(path, "it does not name messages"));
    for ParentsInBucket { place, uids } in runs {
        let origin = Place::parse(&place).ok_or_else(damaged)?;
        ids.extend(Uid::unpack(&uids).map(|uid| MessageId { origin, uid }));
    }
    let parse = |id: Option<String>| id.map(|id| id.parse().map_err(|_| damaged())).transpose();
    Ok(Parents { ids, losses: Losses { removed: parse(removed)?, without_result: parse(without_result)? } })
}

impl Dependency {
    /// How many extra nodes the child counts for: its list of parents, its result references, and its entry in a parent's
    /// wait list.
    pub(super) fn nodes(&self) -> usize {
        self.places.len() + 2
    }

    pub(super) fn result_refs(&self, queue: QueueId, child: Uid) -> impl Iterator<Item = Path> {
        self.places.iter().filter_map(move |place| Some(queue.result_ref(Place::parse(place)?, child)))
    }
}
