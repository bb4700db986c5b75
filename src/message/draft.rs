//! A message that has yet to be stored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::{MessageId, parents};
use crate::env::{ms_after, ms_of};
use crate::error::{Error, ErrorKind, Result};
use crate::name::{Name, Priority};
use crate::token::Digest;

/// The largest payload or result: 512 KiB.
pub const MAX_PAYLOAD_BYTES: usize = 512 * 1024;
/// They are part of the record, which every move copies and etcd loads for every listing.
const MAX_HEADER_BYTES: usize = 8 * 1024;
const MAX_HEADERS: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct Draft {
    pub payload: Bytes,
    pub options: Arc<Options>,
}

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
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum When {
    After(Duration),
    At(SystemTime),
}

/// For how long a message is the only one of its equals. Messages are equal if they have the same title or, having
/// none, the same kind and payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unique {
    /// Until it is handed to a consumer. An equal can then be published, and may run at the same time.
    UntilStarted,
    /// Until it is completed, dead or deleted. This is what a title means by itself.
    UntilEnded,
    /// For this long after it is published, whatever becomes of it: an idempotency key.
    For(Duration),
    /// Equals are all stored, but never run at the same time.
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
            Err(Error::invalid("only a message that is unique by its title or payload can replace another"))
        } else if header_bytes(&self.headers) > MAX_HEADER_BYTES || self.headers.len() > MAX_HEADERS {
            Err(Error::new(ErrorKind::TooLarge, "a message takes at most 64 headers, of 8 KiB in all"))
        } else if self.max_attempts == Some(0) {
            Err(Error::invalid("max_attempts must be more than 0"))
        } else if self.unique == Some(Unique::For(Duration::ZERO)) {
            Err(Error::invalid("a message must be unique for longer than 0 s"))
        } else if self.key.is_some() && !self.parents.is_empty() {
            Err(Error::invalid("a message can have a key or wait for parents, but not both"))
        } else {
            parents::check(&self.parents).map(|()| self)
        }
    }
}

pub(super) fn header_bytes(headers: &BTreeMap<String, String>) -> usize {
    headers.iter().map(|(name, value)| name.len() + value.len()).sum()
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
        let parents = parents::describe(&self.options.parents).map_or(0, |(_, list)| list.len());
        self.payload.len() + header_bytes(&self.options.headers) + parents
    }

    /// The digest that an equal would keep it from being stored with.
    pub(crate) fn digest(&self) -> Option<Digest> {
        self.uniqueness().filter(|&(unique, _)| unique != Unique::WhileRunning).map(|(_, digest)| digest)
    }

    pub(crate) fn uniqueness(&self) -> Option<(Unique, Digest)> {
        let Options { title, kind, unique, .. } = &*self.options;
        let unique = unique.or(title.as_ref().map(|_| Unique::UntilEnded))?;
        let digest = match title {
            Some(title) => Digest::digest(title.as_str().as_bytes()),
            // No text has the byte 0xff, so this equals neither a title nor another split into kind and payload.
            None => {
                Digest::digest(&[kind.as_ref().map_or("", Name::as_str).as_bytes(), &[0xff], &self.payload].concat())
            }
        };
        Some((unique, digest))
    }
}
