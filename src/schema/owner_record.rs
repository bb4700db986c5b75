//! The record in an owner's node, and reading the records of many owners.

use std::time::Duration;

use super::codec;
use super::token::OwnerId;
use crate::base::Result;
use crate::store::{Freshness, Path, Store};

/// Who an owner is, and what another client needs in order to recover the owner's claims.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct OwnerRecord {
    /// Rises with each write of this record, by any client.
    #[prost(uint64, tag = "1")]
    pub revision: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub host: String,
    #[prost(uint32, tag = "4")]
    pub pid: u32,
    #[prost(uint32, tag = "5")]
    pub grace_ms: u32,
    #[prost(uint32, tag = "6")]
    pub lane_count: u32,
    /// The ids of the queues in which the owner may hold locks.
    #[prost(fixed64, repeated, tag = "7")]
    pub queues: Vec<u64>,
    #[prost(message, repeated, tag = "8")]
    pub registrations: Vec<ConsumerRecord>,
    /// Once this is set, the owner cannot return, and any client may finish removing the owner.
    #[prost(bool, tag = "9")]
    pub is_fenced: bool,
}

/// A subscription or worker, as the other consumers of its queue know it.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct ConsumerRecord {
    #[prost(fixed64, tag = "1")]
    pub queue: u64,
    /// Distinguishes this registration from the owner's other registrations.
    #[prost(uint64, tag = "2")]
    pub number: u64,
    /// The hashes of the kinds that the consumer takes. Empty means all kinds.
    #[prost(uint32, repeated, tag = "3")]
    pub kinds: Vec<u32>,
}

impl OwnerRecord {
    /// Keeps a damaged `lane_count` from causing a huge read.
    const MAX_LANES: u32 = 16;

    /// Whether everything of the owner's has been removed, and the record remains only because a foreign node is under
    /// it.
    pub(crate) fn is_kept_by_foreign_node(&self) -> bool {
        self.is_fenced && self.lane_count == 0
    }

    pub(crate) fn grace(&self) -> Duration {
        Duration::from_millis(self.grace_ms.into())
    }

    pub(crate) fn lanes(&self, owner: OwnerId) -> impl Iterator<Item = Path> + use<> {
        (0..self.lane_count.min(Self::MAX_LANES)).map(move |number| owner.lane(number))
    }
}

/// The records of those `owners` that exist and can be read.
pub(crate) async fn read_records(
    store: &(dyn Store + 'static),
    owners: &[OwnerId],
) -> Result<Vec<(OwnerId, OwnerRecord)>> {
    const AT_ONCE: usize = 256;
    let mut records = Vec::new();
    for owners in owners.chunks(AT_ONCE) {
        let paths: Vec<Path> = owners.iter().map(|owner| owner.record()).collect();
        let nodes = store.read_all(&paths, Freshness::Monotonic).await?;
        for ((&owner, path), node) in owners.iter().zip(&paths).zip(nodes) {
            records.extend(node.and_then(|node| codec::or_report(codec::decode(path, &node))).map(|r| (owner, r)));
        }
    }
    Ok(records)
}
