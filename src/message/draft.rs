//! Drafts: messages that are not stored yet, and the options that they are published with.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::id::MessageId;
use super::parents::{self, Losses};
use super::record::{NODE_BYTES, header_bytes};
use crate::base::env::{ms_after, ms_of};
use crate::base::{Error, ErrorKind, Result};
use crate::schema::{Digest, Name, Priority, Uid};

/// The largest payload or result: 512 KiB.
pub const MAX_PAYLOAD_BYTES: usize = 512 * 1024;
/// Headers are limited because they are part of the record, which every move copies and etcd loads for every listing.
const MAX_HEADER_BYTES: usize = 8 * 1024;
const MAX_HEADERS: usize = 64;

/// A message that is not stored yet.
#[derive(Clone, Debug)]
pub(crate) struct Draft {
    pub payload: Bytes,
    pub options: Arc<Options>,
}

/// Everything that a message is published with, other than its payload.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub title: Option<Name>,
    pub kind: Option<Name>,
    pub key: Option<Name>,
    pub parents: Vec<MessageId>,
    pub priority: Priority,
    pub headers: BTreeMap<String, String>,
    pub due: Option<When>,
    pub expires: Option<When>,
    pub max_attempts: Option<u32>,
    pub is_held: bool,
    pub is_kept: bool,
    pub unique: Option<Unique>,
    pub replaces: bool,
    /// `losses` and `digest` are filled in from the queue's state, just before the message is published.
    pub losses: Losses,
    pub digest: Option<Digest>,
}

/// A due time or an expiry, given as a delay or as a fixed time.
#[derive(Clone, Copy, Debug)]
pub(crate) enum When {
    After(Duration),
    At(SystemTime),
}

/// How long a message keeps equal messages from being published, or from running.
///
/// Two messages are equal if they have the same title. Messages with no title are equal if they have the same kind,
/// payload, key and parents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unique {
    /// Until the message is handed to a consumer. An equal message can then be published, and may run at the same time.
    UntilStarted,
    /// Until the message is completed, dead or deleted, or has expired without running. This is the default for a message
    /// with a title.
    UntilEnded,
    /// For this long after the message is published, whatever becomes of the message. This works as an idempotency key.
    For(Duration),
    /// Equal messages are all stored, but never run at the same time.
    WhileRunning,
}

impl When {
    pub(crate) fn ms(self, now_ms: u64) -> u64 {
        match self {
            Self::After(delay) => ms_after(now_ms, delay),
            Self::At(time) => ms_of(time),
        }
    }
}

impl Options {
    pub(crate) fn checked(self) -> Result<Self> {
        let is_unique = self.unique.map_or(self.title.is_some(), |unique| unique != Unique::WhileRunning);
        if self.replaces && !is_unique {
            Err(Error::invalid(
                "to replace another, a message must have a title or be unique; unique while running is not enough",
            ))
        } else if header_bytes(&self.headers) > MAX_HEADER_BYTES || self.headers.len() > MAX_HEADERS {
            Err(Error::new(ErrorKind::TooLarge, "a message takes at most 64 headers, of 8 KiB in all"))
        } else if self.max_attempts == Some(0) {
            Err(Error::invalid("max_attempts must be more than 0"))
        } else if self.unique == Some(Unique::For(Duration::ZERO)) {
            Err(Error::invalid("a message must be unique for longer than 0 s"))
        } else {
            parents::check(&self.parents, self.key.is_some()).map(|()| self)
        }
    }

    /// Refuses times with which the message could never run.
    pub(crate) fn check_times(&self, now_ms: u64) -> Result<()> {
        let (due_ms, expires_ms) = (self.due.map(|due| due.ms(now_ms)), self.expires.map(|expiry| expiry.ms(now_ms)));
        if expires_ms.is_some_and(|expires_ms| expires_ms <= now_ms) {
            Err(Error::invalid("its expiry has passed, so it could never run"))
        } else if due_ms.zip(expires_ms).is_some_and(|(due_ms, expires_ms)| expires_ms <= due_ms) {
            Err(Error::invalid(
                "it would expire before it is due, so it could never run; an expiry counts from publishing",
            ))
        } else {
            Ok(())
        }
    }
}

impl Draft {
    pub(crate) fn check_size(bytes: usize) -> Result<()> {
        if bytes <= MAX_PAYLOAD_BYTES {
            return Ok(());
        }
        let cause = format!("it has {bytes} bytes, over the limit of {MAX_PAYLOAD_BYTES} (512 KiB)");
        Err(Error::new(ErrorKind::TooLarge, cause))
    }

    pub(crate) fn bytes(&self) -> usize {
        let parents = parents::describe(&self.options.parents, self.options.losses).map_or(0, |(_, list)| list.len());
        self.payload.len() + header_bytes(&self.options.headers) + parents
    }

    /// An estimate of how many bytes of the root's budget the message will take.
    pub(crate) fn footprint(&self) -> u64 {
        let Options { title, kind, key, unique, parents, .. } = &*self.options;
        let names: usize = [title, kind, key].into_iter().flatten().map(|name| name.as_str().len()).sum();
        let has_node = [self.has_body(), title.is_some() || unique.is_some(), key.is_some(), !parents.is_empty()];
        (self.bytes() + names) as u64 + NODE_BYTES * (1 + has_node.into_iter().filter(|&has| has).count() as u64)
    }

    /// Whether the payload goes in a body node. etcd loads every value of a range that it lists, so larger payloads are
    /// kept out of the buckets.
    pub(crate) fn has_body(&self) -> bool {
        const MAX_INLINE_BYTES: usize = 1024;
        self.payload.len() > MAX_INLINE_BYTES
    }

    /// The digest that the message must take in order to be stored, and which an equal message may hold already.
    pub(crate) fn digest(&self) -> Option<Digest> {
        self.uniqueness().filter(|&(unique, _)| unique != Unique::WhileRunning).map(|(_, digest)| digest)
    }

    pub(crate) fn uniqueness(&self) -> Option<(Unique, Digest)> {
        let Options { title, unique, key, parents, digest, .. } = &*self.options;
        let unique = unique.or(title.as_ref().map(|_| Unique::UntilEnded))?;
        let digest = digest.unwrap_or_else(|| match title {
            Some(title) => Digest::digest(title.as_str().as_bytes()),
            None if key.is_none() && parents.is_empty() => self.payload_digest(),
            None => self.scoped_digest(),
        });
        Some((unique, digest))
    }

    pub(crate) fn is_unique_by_payload(&self) -> bool {
        self.options.title.is_none() && self.options.unique.is_some_and(|unique| unique != Unique::WhileRunning)
    }

    /// The digest of the kind and the payload. UTF-8 never has the byte 0xff, so the hashed bytes cannot equal a title,
    /// or those of another kind and payload.
    pub(crate) fn payload_digest(&self) -> Digest {
        Digest::digest(
            &[self.options.kind.as_ref().map_or("", Name::as_str).as_bytes(), &[0xff], &self.payload].concat(),
        )
    }

    /// The digest of the kind, the payload, the key and the set of parents. UTF-8 never has the separator 0xfe either.
    pub(crate) fn scoped_digest(&self) -> Digest {
        let Options { key, parents, .. } = &*self.options;
        let parents = Uid::pack(BTreeSet::from_iter(parents.iter().map(|parent| parent.uid)));
        let (content, key) = (self.payload_digest().bits().to_be_bytes(), key.as_ref().map_or("", Name::as_str));
        Digest::digest(&[&[0xfe], key.as_bytes(), &[0xfe], &content, &parents[..]].concat())
    }
}
