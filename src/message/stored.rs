//! A stored message and its address.

use std::sync::Arc;

use bytes::Bytes;

use super::id::MessageId;
use super::label::Label;
use super::record::MessageRecord;
use crate::base::Result;
use crate::schema::layout::{Bucket, Log};
use crate::schema::{Digest, QueueId, codec};
use crate::store::{Node, Path, Version};

/// Where a message is, as a listing shows it.
#[derive(Clone, Debug)]
pub(crate) struct Address {
    pub bucket: Arc<Bucket>,
    pub label: Label,
    pub path: Path,
}

impl Address {
    /// `None` if the name is not a message's.
    pub(crate) fn new(bucket: &Arc<Bucket>, name: &str) -> Option<Self> {
        Some(Self::labelled(bucket, name, Label::parse(name)?))
    }

    pub(crate) fn labelled(bucket: &Arc<Bucket>, name: &str, label: Label) -> Self {
        Self { bucket: bucket.clone(), label, path: bucket.messages.join(name) }
    }

    /// How many of the first `addresses` together weigh no more than `bytes`. The answer is at least 1.
    pub(crate) fn within<'a>(addresses: impl Iterator<Item = &'a Self>, bytes: usize) -> usize {
        let totals = addresses.scan(0, |total, address| {
            *total += address.label.weight();
            Some(*total)
        });
        totals.take_while(|&total| total <= bytes).count().max(1)
    }

    /// Splits `addresses` into pieces that are small enough to read at once.
    pub(crate) fn pieces(mut addresses: &[Self]) -> impl Iterator<Item = &[Self]> {
        std::iter::from_fn(move || addresses.split_off(..Self::within(addresses.iter(), 1 << 20)))
    }

    pub(crate) fn name(&self) -> &str {
        self.path.split().1
    }

    pub(crate) fn lock(&self) -> Path {
        self.bucket.locks.join(self.name())
    }

    pub(crate) fn run_lock(&self) -> Option<Path> {
        self.label.exclusive.map(|digest| self.bucket.queue.run_lock(digest))
    }

    pub(crate) fn body(&self) -> Option<Path> {
        self.label.has_body.then(|| self.bucket.queue.body(self.label.uid))
    }
}

/// A message as it was read, without its body.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub address: Address,
    pub record: MessageRecord,
    pub version: Version,
}

impl Stored {
    pub(crate) fn decode(address: Address, node: &Node) -> Result<Self> {
        Ok(Self { record: codec::decode(&address.path, node)?, address, version: node.version })
    }

    pub(crate) fn id(&self) -> MessageId {
        MessageId { origin: self.record.origin().unwrap_or(self.address.bucket.place), uid: self.address.label.uid }
    }

    pub(crate) fn queue(&self) -> QueueId {
        self.address.bucket.queue
    }

    pub(crate) fn log(&self) -> Log {
        self.address.bucket.place.log
    }

    pub(crate) fn is_suspect(&self) -> bool {
        self.record.is_suspect()
    }

    /// Whether a suspect must run with no other message beside it. The crash that makes a message dead must be a crash
    /// that no other message can have caused.
    pub(crate) fn should_run_alone(&self, max_crashes: u32) -> bool {
        self.record.crashes_running.saturating_add(1) >= max_crashes
    }

    pub(crate) fn has_crashed_too_often(&self, max_crashes: u32) -> bool {
        self.record.crashes_running >= max_crashes && self.record.has_crashed_alone
    }

    /// The path of the digest that is tied to this message. The message holds the digest only until the message ends.
    pub(crate) fn digest(&self) -> Option<Path> {
        self.record.unique.as_ref().and_then(|unique| Digest::parse(&unique.digest)).map(|d| self.queue().digest(d))
    }

    /// Whether the message is dead or completed. An imported dead message counts even while it is in the waiting log,
    /// where it waits for the turn with which it will block its key.
    pub(crate) fn has_ended(&self) -> bool {
        self.log().has_ended() || self.record.next_log() == Some(Log::Dead)
    }

    pub(crate) fn has_expired(&self, now_ms: u64) -> bool {
        !self.has_ended() && self.record.has_expired(now_ms)
    }

    /// Whether the message has yet to finish waiting for its parents. A message that was made dead while it waited will
    /// wait again if it is retried.
    pub(crate) fn waits_for_parents(&self) -> bool {
        self.record.dependency.as_ref().is_some_and(|dependency| !dependency.is_met)
    }

    pub(crate) fn parents(&self) -> Option<Path> {
        self.record.dependency.as_ref().map(|_| self.queue().parents(self.address.label.uid))
    }

    pub(crate) fn result(&self) -> Option<Path> {
        self.record.result_bytes.map(|_| self.queue().result(self.address.label.uid))
    }

    /// The payload, given the body node if the message has one.
    pub(crate) fn payload(&self, body: Option<Node>) -> Result<Bytes> {
        let payload = body.map_or_else(|| self.record.payload.clone(), |body| body.data);
        if payload.len() == self.record.payload_bytes() {
            Ok(payload)
        } else {
            Err(codec::unreadable(&self.address.path, "its payload is missing or has the wrong length"))
        }
    }
}
