//! The nodes that make up a message.

use std::sync::Arc;

use bytes::Bytes;

use super::{Label, MessageId};
use crate::codec;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Bucket, Log, Place};
use crate::name::{Name, Priority};
use crate::store::{Node, Path, Version};
use crate::token::Uid;

/// The largest payload that can be published: 512 KiB.
pub const MAX_PAYLOAD_BYTES: usize = 512 * 1024;

/// A message that has yet to be stored.
#[derive(Clone, Debug, Default)]
pub(crate) struct Draft {
    pub payload: Bytes,
    pub title: Option<Name>,
    pub kind: Option<Name>,
    pub priority: Priority,
}

impl Draft {
    pub(crate) fn check_size(bytes: usize) -> Result<()> {
        if bytes <= MAX_PAYLOAD_BYTES {
            return Ok(());
        }
        let cause = format!("the payload has {bytes} bytes, over the limit of {MAX_PAYLOAD_BYTES} (512 KiB)");
        Err(Error::new(ErrorKind::TooLarge, cause))
    }
}

/// What a message's own node holds.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Record {
    #[prost(uint64, tag = "1")]
    pub published_at_ms: u64,
    /// Empty if the payload is in a body node.
    #[prost(bytes = "bytes", tag = "2")]
    pub payload: Bytes,
    #[prost(uint32, tag = "3")]
    pub body_bytes: u32,
    #[prost(string, optional, tag = "4")]
    pub title: Option<String>,
    #[prost(string, optional, tag = "5")]
    pub kind: Option<String>,
    /// How often its owner died while holding it.
    #[prost(uint32, tag = "6")]
    pub crashes: u32,
}

impl Record {
    pub(crate) fn payload_bytes(&self) -> usize {
        self.payload.len() + self.body_bytes as usize
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Lock {
    #[prost(fixed64, tag = "1")]
    pub owner: u64,
}

/// What a title's node holds: the id of its message.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Pointer {
    #[prost(string, tag = "1")]
    log: String,
    #[prost(uint64, tag = "2")]
    bucket: u64,
    #[prost(string, tag = "3")]
    uid: String,
}

impl Pointer {
    /// All but the bucket, which is not known until the message is about to be committed.
    pub(super) fn unplaced(log: Log, uid: Uid) -> Bytes {
        codec::encode(&Self { log: log.to_string(), bucket: 0, uid: uid.to_string() })
    }

    /// In Protocol Buffers, joining two messages merges their fields.
    pub(crate) fn place(unplaced: &Bytes, bucket: u64) -> Bytes {
        [&unplaced[..], &prost::Message::encode_to_vec(&Self { bucket, ..Self::default() })].concat().into()
    }

    pub(crate) fn follow(path: &Path, node: &Node) -> Result<MessageId> {
        let Self { log, bucket, uid } = codec::decode(path, node)?;
        let id =
            Log::parse(&log).zip(Uid::parse(&uid)).map(|(log, uid)| MessageId { origin: Place { log, bucket }, uid });
        id.ok_or_else(|| codec::unreadable(path, "it does not name a message"))
    }
}

/// Where a message is, as a listing shows it.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    pub bucket: Arc<Bucket>,
    pub label: Label,
    pub path: Path,
}

impl Slot {
    /// `None` if the name is not a message's.
    pub(crate) fn new(bucket: &Arc<Bucket>, name: &str) -> Option<Self> {
        Some(Self::labelled(bucket, name, Label::parse(name)?))
    }

    pub(crate) fn labelled(bucket: &Arc<Bucket>, name: &str, label: Label) -> Self {
        Self { bucket: bucket.clone(), label, path: bucket.messages.join(name) }
    }

    pub(crate) fn lock(&self) -> Path {
        self.bucket.locks.join(self.path.split().1)
    }

    pub(crate) fn body(&self) -> Option<Path> {
        self.label.body_kib.map(|_| self.bucket.queue.body(self.label.uid))
    }
}

/// A message as it was read, without its body.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub slot: Slot,
    pub record: Record,
    pub version: Version,
}

impl Stored {
    pub(crate) fn decode(slot: Slot, node: &Node) -> Result<Self> {
        Ok(Self { record: codec::decode(&slot.path, node)?, slot, version: node.version })
    }

    pub(crate) fn id(&self) -> MessageId {
        MessageId { origin: self.slot.bucket.place, uid: self.slot.label.uid }
    }

    pub(crate) fn priority(&self) -> Priority {
        let Log::Ready(priority) = self.slot.bucket.place.log;
        priority
    }

    /// The payload, given the body node if the message has one.
    pub(crate) fn payload(&self, body: Option<Node>) -> Result<Bytes> {
        let payload = body.map_or_else(|| self.record.payload.clone(), |body| body.data);
        if payload.len() == self.record.payload_bytes() {
            Ok(payload)
        } else {
            Err(codec::unreadable(&self.slot.path, "its body is missing or has the wrong length"))
        }
    }
}
