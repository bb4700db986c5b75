//! What a transition asks of the store.

use std::sync::Arc;

use bytes::Bytes;

use super::tombstone::Tombstone;
use super::{End, LineId, Row, Tally};
use crate::layout::Log;
use crate::rules::Rules;
use crate::store::{Load, Op, Path, Version};
use crate::token::{Generation, Uid};

/// Conditions and writes on one queue that commit together, and only while that queue exists.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub queue: Generation,
    pub ops: Vec<Op>,
    pub appends: Option<Appends>,
    /// Nodes to read once it has committed.
    pub then_read: Vec<Path>,
    pub tally: Tally,
    /// The version of the queue's settings that it was planned by, which must still hold.
    pub settings: Option<Version>,
    /// A node to touch. Changes that touch the same one can share a transaction.
    pub touches: Option<Path>,
    /// Whether it puts work behind the consumers' cursors, so that they must go back.
    pub wakes: bool,
    /// Whether the directories of its new nodes are shards, which are made on first use.
    pub makes_dirs: bool,
    /// Whether nothing waits for it, so that it may wait a moment for company.
    pub is_unhurried: bool,
    /// Whether the store may refuse it for a reason of its own, which must not fail others.
    pub goes_alone: bool,
    /// The message that it completes or deletes.
    pub finishes: Option<Uid>,
    /// For the note that its transaction leaves.
    pub ends: Vec<End>,
    /// For the message that it removes, if a child would need to know.
    pub tombstone: Option<Box<Tombstone>>,
    /// Changes to other logs or queues, which commit with it. They have none of their own.
    pub also: Vec<Change>,
}

/// Nodes to add to whichever bucket of `log` is open at the time.
#[derive(Clone, Debug)]
pub(crate) struct Appends {
    pub log: Log,
    /// Each a label and a record.
    pub nodes: Vec<(Arc<str>, Bytes)>,
    /// The indexes in `ops` of writes whose [`Pointer`](super::Pointer) is to be told that bucket.
    pub pointers: Vec<usize>,
}

impl Change {
    pub(crate) fn new(queue: Generation) -> Self {
        Self {
            queue,
            ops: Vec::new(),
            appends: None,
            then_read: Vec::new(),
            tally: Tally::default(),
            settings: None,
            touches: None,
            wakes: false,
            makes_dirs: false,
            is_unhurried: false,
            goes_alone: false,
            finishes: None,
            ends: Vec::new(),
            tombstone: None,
            also: Vec::new(),
        }
    }

    /// Adds what the queue's rules ask of it, on condition that they still hold.
    pub(crate) fn under(mut self, rules: &Rules) -> Self {
        self.settings = Some(rules.version);
        if let Some(uid) = self.finishes.filter(|_| rules.notices.has_dependents) {
            self.ends.push(End::new(LineId::Parent(uid), 0));
        }
        if rules.settings.max_running.is_some() && self.tally.count(Row::Locks) < 0 {
            self.touches = Some(self.queue.vacancy());
        }
        self
    }

    pub(crate) fn parts(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::once(self).chain(&self.also)
    }

    /// Whether a waiting message may be able to go on because of it.
    pub(crate) fn stirs_waiting(&self) -> bool {
        !self.ends.is_empty() || self.log() == Some(Log::Waiting)
    }

    /// All the appends of one change must go to the same log.
    pub(super) fn append(&mut self, log: Log, node: (Arc<str>, Bytes), pointer: Option<Op>) {
        let appends =
            self.appends.get_or_insert_with(|| Appends { log, nodes: Vec::with_capacity(1), pointers: Vec::new() });
        debug_assert_eq!(appends.log, log);
        appends.nodes.push(node);
        appends.pointers.extend(pointer.as_ref().map(|_| self.ops.len()));
        self.ops.extend(pointer);
        self.makes_dirs = true;
    }

    /// Takes in the writes of another change, whose appends go to the same log.
    pub(crate) fn absorb(&mut self, other: Self) {
        if let Some(Appends { log, nodes, pointers }) = other.appends {
            let appends = self.appends.get_or_insert_with(|| Appends { log, nodes: Vec::new(), pointers: Vec::new() });
            appends.nodes.extend(nodes);
            appends.pointers.extend(pointers.into_iter().map(|pointer| pointer + self.ops.len()));
        }
        self.ops.extend(other.ops);
        self.tally += other.tally;
        self.makes_dirs |= other.makes_dirs;
    }

    /// Allows for a node that it owns not being as it should: missing, or there already.
    pub(crate) fn mend(&mut self, path: &Path) {
        let Some(index) = self.ops.iter().position(|op| op.path() == path) else { return };
        if let Op::WriteOwned { is_new, .. } = &mut self.ops[index] {
            *is_new = !*is_new;
            return;
        }
        self.ops.remove(index);
        let pointers = self.appends.iter_mut().flat_map(|appends| &mut appends.pointers);
        pointers.filter(|pointer| **pointer > index).for_each(|pointer| *pointer -= 1);
    }

    /// Takes in another change, which has nothing but writes and appends, as part of the one for its log.
    pub(crate) fn join(&mut self, other: Self) {
        let is_alike = |part: &Self| part.queue == other.queue && part.log().is_none_or(|log| Some(log) == other.log());
        match self.also.iter().position(is_alike) {
            _ if is_alike(self) => self.absorb(other),
            Some(index) => self.also[index].absorb(other),
            None => self.also.push(other),
        }
    }

    /// The size of its own steps, with its appends going to `dir`.
    pub(crate) fn load(&self, dir: &Path) -> Load {
        let nodes = self.appends.iter().flat_map(|appends| &appends.nodes);
        let appends = nodes.map(|(label, data)| Load::of_append(dir, label.len() + data.len()));
        self.ops.iter().map(Op::load).chain(appends).fold(Load::of_reads(&self.then_read), |sum, load| sum + load)
    }

    /// The bytes of data that it stores, which for a deletion is none.
    pub(crate) fn stored_bytes(&self) -> usize {
        self.value_sizes().sum()
    }

    pub(crate) fn largest_value(&self) -> usize {
        self.value_sizes().max().unwrap_or(0)
    }

    fn value_sizes(&self) -> impl Iterator<Item = usize> {
        let written = self.ops.iter().map(|op| match op {
            Op::Update { data, .. } | Op::WriteOwned { data, .. } => data.len(),
            _ => 0,
        });
        self.appends.iter().flat_map(|appends| &appends.nodes).map(|(_, data)| data.len()).chain(written)
    }

    /// Whether it keeps a completed message whose result a child may be waiting for.
    pub(crate) fn may_pin_a_result(&self) -> bool {
        let is_noted = |uid| self.ends.contains(&End::new(LineId::Parent(uid), 0));
        self.log() == Some(Log::Completed) && self.finishes.is_some_and(is_noted)
    }

    pub(crate) fn log(&self) -> Option<Log> {
        self.appends.as_ref().map(|appends| appends.log)
    }
}
