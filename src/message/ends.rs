//! What a message that ends tells those that may be waiting for it.

use std::fmt;

use crate::codec;
use crate::env::Env;
use crate::store::Op;
use crate::token::{Generation, Token, Uid};

/// Two keys that share a hash share a line, which only holds them back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct KeyHash(u64);

impl KeyHash {
    pub(crate) fn of(key: &str) -> Self {
        Self(Token::<12>::digest(key.as_bytes()).bits() as u64)
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        Token::<12>::parse(text).map(|token| Self(token.bits() as u64))
    }
}

impl fmt::Display for KeyHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Token::<12>::new(self.0).fmt(f)
    }
}

/// What some waiting messages stand in line for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LineId {
    /// Their turns on a key, one after another.
    Key(KeyHash),
    /// The end of a parent, all at once.
    Parent(Uid),
}

impl LineId {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        KeyHash::parse(text).map(Self::Key).or_else(|| Uid::parse(text).map(Self::Parent))
    }
}

impl fmt::Display for LineId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(hash) => hash.fmt(f),
            Self::Parent(uid) => uid.fmt(f),
        }
    }
}

/// A line may move on.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct End {
    #[prost(string, tag = "1")]
    pub line: String,
    /// In a key's line, the first turn that may not have been had.
    #[prost(uint64, tag = "2")]
    pub next_turn: u64,
}

impl End {
    pub(crate) fn new(line: LineId, next_turn: u64) -> Self {
        Self { line: line.to_string(), next_turn }
    }
}

/// A message in the waiting log.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Waiter {
    #[prost(uint64, tag = "1")]
    pub bucket: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    /// How many of its last parents are known to have ended.
    #[prost(uint32, tag = "3")]
    pub parents_ended: u32,
}

/// Work for the usher. All that one transaction has for it goes in one node.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Note {
    #[prost(message, repeated, tag = "1")]
    pub ends: Vec<End>,
    /// Messages whose parents are to be looked at.
    #[prost(message, repeated, tag = "2")]
    pub dependents: Vec<Waiter>,
}

impl Note {
    /// Named so that the oldest is listed first.
    pub(crate) fn leave(&self, queue: Generation, env: &dyn Env) -> Option<Op> {
        (*self != Self::default()).then(|| {
            let name = format!("{}-{}", Token::<10>::new(env.now_ms()), Token::<12>::random(env));
            Op::WriteOwned { path: queue.ends().join(&name), data: codec::encode(self), is_new: true }
        })
    }
}
