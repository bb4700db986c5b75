//! What a transition asks of the store.

use std::sync::Arc;

use bytes::Bytes;

use super::Tally;
use crate::layout::Log;
use crate::store::{Op, Path};
use crate::token::Generation;

/// Conditions and writes on one queue that commit together, and only while that queue exists.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub queue: Generation,
    pub ops: Vec<Op>,
    pub append: Option<Append>,
    /// Nodes to read once it has committed.
    pub then_read: Vec<Path>,
    pub tally: Tally,
    /// Whether it puts work behind the consumers' cursors, so that they must go back.
    pub wakes: bool,
    /// Whether the directories of its new nodes are shards, which are made on first use.
    pub makes_dirs: bool,
}

/// A node to add to whichever bucket of `log` is open at the time.
#[derive(Clone, Debug)]
pub(crate) struct Append {
    pub log: Log,
    pub label: Arc<str>,
    pub data: Bytes,
    /// The index in `ops` of a write whose [`Pointer`](super::Pointer) is to be told that bucket.
    pub pointer: Option<usize>,
}

impl Change {
    pub(crate) fn new(queue: Generation) -> Self {
        Self {
            queue,
            ops: Vec::new(),
            append: None,
            then_read: Vec::new(),
            tally: Tally::default(),
            wakes: false,
            makes_dirs: false,
        }
    }
}
