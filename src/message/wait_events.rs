//! Finished events, which tell the wait scheduler that a message has ended, and the ids of the wait lists that they name.

use std::fmt;

use crate::base::env::Env;
use crate::schema::{QueueId, Token, Uid, codec};
use crate::store::Op;

/// The hash of a message's key. Two keys with the same hash share a wait list, which delays their messages but does no
/// other harm.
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

/// Identifies a wait list by what its messages wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WaitListId {
    /// The messages wait for their turns on a key, and go on one at a time.
    Key(KeyHash),
    /// The messages wait for a parent to end, and then all go on at once.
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

/// A stored notice that a wait list may move on.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct FinishedEvent {
    #[prost(string, tag = "1")]
    list_text: String,
    /// For a key's wait list, the position of the first message that may not have had its turn yet.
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
    /// How many of the message's parents, counted from the end of its list, are known to have ended.
    #[prost(uint32, tag = "3")]
    pub parents_ended: u32,
}

/// All the work that one transaction leaves for the wait scheduler, stored in one node.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct FinishedEvents {
    #[prost(message, repeated, tag = "1")]
    pub events: Vec<FinishedEvent>,
    /// Children whose parents the wait scheduler must check.
    #[prost(message, repeated, tag = "2")]
    pub dependents: Vec<Waiter>,
}

impl FinishedEvents {
    /// The step that stores the events, or `None` if there is nothing to store. The node's name begins with the time, so
    /// that the oldest node is listed first.
    pub(crate) fn write(&self, queue: QueueId, env: &dyn Env) -> Option<Op> {
        (*self != Self::default()).then(|| {
            let name = format!("{}-{}", Token::<10>::new(env.now_ms()), Token::<12>::random(env));
            Op::WriteOwned { path: queue.finished_events().join(&name), data: codec::encode(self), is_new: true }
        })
    }
}
