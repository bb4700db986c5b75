//! The messages that a message waits for.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::MessageId;
use crate::codec;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Place;
use crate::store::{Node, Path};
use crate::token::{Generation, Uid};

/// With the largest payload, their list must fit one transaction, as must a pin for each of their buckets.
const MAX_PARENTS: usize = 20_000;
const MAX_PLACES: usize = 300;

/// What the dependent's record holds. The list itself is in a node of its own.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Dependency {
    #[prost(uint32, tag = "1")]
    pub list_bytes: u32,
    /// The buckets that their ids name. A pin for each keeps their results from being evicted.
    #[prost(string, repeated, tag = "2")]
    places: Vec<String>,
    #[prost(bool, tag = "3")]
    pub is_met: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
struct List {
    #[prost(message, repeated, tag = "1")]
    runs: Vec<Run>,
}

/// Parents in a row whose ids name one bucket.
#[derive(Clone, PartialEq, prost::Message)]
struct Run {
    #[prost(string, tag = "1")]
    place: String,
    #[prost(bytes = "vec", tag = "2")]
    uids: Vec<u8>,
}

pub(super) fn check(parents: &[MessageId]) -> Result<()> {
    if parents.len() <= MAX_PARENTS && places(parents).len() <= MAX_PLACES {
        return Ok(());
    }
    let cause = format!("a message can wait for {MAX_PARENTS} others, whose ids begin in up to {MAX_PLACES} ways");
    Err(Error::new(ErrorKind::TooLarge, cause))
}

fn places(parents: &[MessageId]) -> BTreeSet<Place> {
    parents.iter().map(|parent| parent.origin).collect()
}

/// `None` if there are none.
pub(super) fn describe(parents: &[MessageId]) -> Option<(Dependency, Bytes)> {
    let run =
        |ids: &[MessageId]| Run { place: ids[0].origin.to_string(), uids: Uid::pack(ids.iter().map(|id| id.uid)) };
    (!parents.is_empty()).then(|| {
        let list = codec::encode(&List { runs: parents.chunk_by(|a, b| a.origin == b.origin).map(run).collect() });
        let places = places(parents).iter().map(Place::to_string).collect();
        (Dependency { list_bytes: list.len() as u32, places, is_met: false }, list)
    })
}

pub(crate) fn decode(path: &Path, node: Option<&Node>) -> Result<Vec<MessageId>> {
    let (node, mut parents) = (node.ok_or_else(|| codec::unreadable(path, "it is missing"))?, Vec::new());
    for Run { place, uids } in codec::decode::<List>(path, node)?.runs {
        let origin = Place::parse(&place).ok_or_else(|| codec::unreadable(path, "it does not name messages"))?;
        parents.extend(Uid::unpack(&uids).map(|uid| MessageId { origin, uid }));
    }
    Ok(parents)
}

impl Dependency {
    pub(super) fn pins(&self, queue: Generation, dependent: Uid) -> impl Iterator<Item = Path> {
        self.places.iter().filter_map(move |place| Some(queue.pin(Place::parse(place)?, dependent)))
    }
}
