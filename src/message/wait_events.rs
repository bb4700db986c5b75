//! What a message that ends tells those that may be waiting for it.

use std::fmt;

use crate::base::env::Env;
use crate::schema::{QueueId, Token, Uid, codec};
use crate::store::Op;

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
pub(crate) enum WaitListId {
    /// Their turns on a key, one after another.
    Key(KeyHash),
    /// The end of a parent, all at once.
    Parent(Uid),
}

impl WaitListId {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        KeyHash::parse(text).map(Self::Key).or_else(|| Uid::parse(text).map(Self::Parent))
    }
}

impl fmt::Display for WaitListId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(hash) => hash.fmt(f),
            Self::Parent(uid) => uid.fmt(f),
        }
    }
}

/// A line may move on.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct FinishedEvent {
    #[prost(string, tag = "1")]
    list_text: String,
    /// In a key's line, the first turn that may not have been had.
    #[prost(uint64, tag = "2")]
    pub next_turn: u64,
}

impl FinishedEvent {
    pub(crate) fn new(wait_list: WaitListId, next_turn: u64) -> Self {
        Self { list_text: wait_list.to_string(), next_turn }
    }

    /// `None` if the stored name is damaged.
    pub(crate) fn wait_list(&self) -> Option<WaitListId> {
        WaitListId::parse(&self.list_text)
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
pub(crate) struct FinishedEvents {
    #[prost(message, repeated, tag = "1")]
    pub events: Vec<FinishedEvent>,
    /// Messages whose parents are to be looked at.
    #[prost(message, repeated, tag = "2")]
    pub dependents: Vec<Waiter>,
}

impl FinishedEvents {
    /// Named so that the oldest is listed first.
    pub(crate) fn leave(&self, queue: QueueId, env: &dyn Env) -> Option<Op> {
        (*self != Self::default()).then(|| {
            let name = format!("{}-{}", Token::<10>::new(env.now_ms()), Token::<12>::random(env));
            Op::WriteOwned { path: queue.finished_events().join(&name), data: codec::encode(self), is_new: true }
        })
    }
}
