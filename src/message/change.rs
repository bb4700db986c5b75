//! [`Change`]: the conditions and writes that a transition asks the store to commit.

use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::tally::{Row, Tally};
use super::tombstone::Tombstone;
use super::wait_events::{FinishedEvent, WaitListId};
use crate::schema::layout::{Log, Place};
use crate::schema::{QueueControl, QueueId, Uid};
use crate::store::{Load, Op, Path, Version};

/// Conditions and writes on one queue that commit together, and only while that queue exists.
///
/// Only transitions fill in the fields, so that the writes, the counts and the signals always agree.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub(super) queue: QueueId,
    pub(super) ops: Vec<Op>,
    appends: Option<Appends>,
    pub(super) tally: Tally,
    pub(super) signals: Signals,
    /// The version of the queue's settings that the change was planned under, which must still hold at the commit.
    settings_version: Option<Version>,
    /// Whether to create any missing directory that the change needs. A shard, for example, is created on first use.
    makes_dirs: bool,
    /// The messages that the change completes or deletes.
    pub(super) finished: SmallVec<Uid, 1>,
    /// The buckets from which the change removes a message or a lock.
    pub(super) vacated: SmallVec<Place, 1>,
}

/// Nodes to add to whichever bucket of `log` is open when the change is sent.
#[derive(Clone, Debug)]
pub(crate) struct Appends {
    pub log: Log,
    /// The label and the encoded record of each node.
    pub nodes: Vec<(Arc<str>, Bytes)>,
    /// The indexes, among the change's ops, of the writes whose [`Pointer`](super::record::Pointer) must be given the
    /// open bucket's number.
    pub pointers: Vec<usize>,
}

/// What a change tells the queue's other clients. A transaction writes each signal once for all of its changes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Signals {
    /// Whether the change puts work behind the consumers' cursors, so that the consumers must rewind.
    pub wakes: bool,
    /// Nodes to touch, because another client's write or watch depends on their versions.
    pub touches: Vec<Path>,
    /// The wait lists that can move on.
    pub events: Vec<FinishedEvent>,
    /// Tombstones for the removed messages that a child would need to know about.
    pub tombstones: Vec<Tombstone>,
}

impl Change {
    pub(crate) fn new(queue: QueueId) -> Self {
        Self {
            queue,
            ops: Vec::new(),
            appends: None,
            tally: Tally::default(),
            signals: Signals::default(),
            settings_version: None,
            makes_dirs: false,
            finished: SmallVec::new(),
            vacated: SmallVec::new(),
        }
    }

    /// Makes a change that writes only nodes which are not part of any message.
    pub(crate) fn of_ops(queue: QueueId, ops: impl IntoIterator<Item = Op>) -> Self {
        Self { ops: ops.into_iter().collect(), ..Self::new(queue) }
    }

    /// Asks for any missing directory that the change needs to be created.
    pub(crate) fn making_dirs(self) -> Self {
        Self { makes_dirs: true, ..self }
    }

    /// Adds the signals that the queue's settings call for, and makes the change conditional on those settings.
    pub(crate) fn under(mut self, control: &QueueControl) -> Self {
        self.settings_version = Some(control.version);
        if control.notices.has_dependents {
            self.signals.events.extend(self.finished.iter().map(|&uid| FinishedEvent::new(WaitListId::Parent(uid), 0)));
        }
        if control.settings.max_running.is_some() && self.tally.count(Row::Locks) < 0 {
            self.signals.touches.push(self.queue.vacancy());
        }
        self
    }

    /// Adds steps on nodes that are not part of any message.
    pub(crate) fn extend(&mut self, ops: impl IntoIterator<Item = Op>) {
        self.ops.extend(ops);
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

    /// Whether both changes are to the same queue, and agree on the log that they append to and on the settings version.
    pub(crate) fn can_merge(&self, other: &Self) -> bool {
        self.queue == other.queue
            && self.log().zip(other.log()).is_none_or(|(ours, theirs)| ours == theirs)
            && self.agrees_with(other)
    }

    /// Whether both changes can commit in one transaction. They cannot if they were planned under different settings of
    /// the same queue.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        self.queue != other.queue
            || self.settings_version.zip(other.settings_version).is_none_or(|(ours, theirs)| ours == theirs)
    }

    /// Absorbs `other`. Panics unless the two changes [can merge](Self::can_merge).
    pub(crate) fn merge(&mut self, other: Self) {
        assert!(self.can_merge(&other), "changes to different queues, logs or settings cannot be merged");
        let Self { queue: _, ops, appends, tally, signals, settings_version, makes_dirs, finished, vacated } = other;
        if let Some(Appends { log, nodes, pointers }) = appends {
            let appends = self.appends.get_or_insert_with(|| Appends { log, nodes: Vec::new(), pointers: Vec::new() });
            appends.nodes.extend(nodes);
            appends.pointers.extend(pointers.into_iter().map(|pointer| pointer + self.ops.len()));
        }
        self.ops.extend(ops);
        self.tally += tally;
        self.signals.merge(signals);
        self.settings_version = self.settings_version.or(settings_version);
        self.makes_dirs |= makes_dirs;
        self.finished.extend(finished);
        self.vacated.extend(vacated);
    }

    /// Removes the step on `path`, and returns whether there was such a step.
    pub(crate) fn remove_op(&mut self, path: &Path) -> bool {
        let Some(index) = self.ops.iter().position(|op| op.path() == path) else { return false };
        self.ops.remove(index);
        let pointers = self.appends.iter_mut().flat_map(|appends| &mut appends.pointers);
        pointers.filter(|pointer| **pointer > index).for_each(|pointer| *pointer -= 1);
        true
    }

    /// Adjusts the step on `path` after outside interference: a node that the change owns is missing when it should
    /// exist, or exists when it should be missing.
    pub(crate) fn adjust_to_outside_change(&mut self, path: &Path) {
        match self.ops.iter_mut().find(|op| op.path() == path) {
            Some(Op::WriteOwned { is_new, .. }) => *is_new = !*is_new,
            _ => _ = self.remove_op(path),
        }
    }

    /// Where this change creates a node that `other` deletes, overwrites the node instead and removes the deletion from
    /// `other`.
    pub(crate) fn take_over_nodes_from(&mut self, other: &mut Self) {
        for op in &mut self.ops {
            if let Op::Create { path, data } = op
                && other.remove_op(path)
            {
                *op = Op::WriteOwned { path: path.clone(), data: data.clone(), is_new: false };
            }
        }
    }

    pub(crate) fn queue(&self) -> QueueId {
        self.queue
    }

    pub(crate) fn ops(&self) -> &[Op] {
        &self.ops
    }

    pub(crate) fn appends(&self) -> Option<&Appends> {
        self.appends.as_ref()
    }

    /// The log that the change appends to.
    pub(crate) fn log(&self) -> Option<Log> {
        self.appends.as_ref().map(|appends| appends.log)
    }

    /// The change's effect on the queue's counts.
    pub(crate) fn tally(&self) -> &Tally {
        &self.tally
    }

    pub(crate) fn signals(&self) -> &Signals {
        &self.signals
    }

    pub(crate) fn settings_version(&self) -> Option<Version> {
        self.settings_version
    }

    pub(crate) fn makes_dirs(&self) -> bool {
        self.makes_dirs
    }

    pub(crate) fn vacated(&self) -> &[Place] {
        &self.vacated
    }

    /// Whether the change may let a waiting message go on, and so gives the wait scheduler work.
    pub(crate) fn may_end_a_wait(&self) -> bool {
        !self.signals.events.is_empty() || self.log() == Some(Log::Waiting)
    }

    /// Whether another message or another client may be held up until the change commits.
    pub(crate) fn is_awaited_by_others(&self) -> bool {
        let Signals { wakes, touches, events, .. } = &self.signals;
        *wakes || !touches.is_empty() || !events.is_empty() || self.appends.is_some()
    }

    /// Whether the change keeps a completed message whose result a child may be waiting for.
    pub(crate) fn may_keep_a_result(&self) -> bool {
        let is_signalled = |&uid: &Uid| self.signals.events.contains(&FinishedEvent::new(WaitListId::Parent(uid), 0));
        self.log() == Some(Log::Completed) && self.finished.iter().any(is_signalled)
    }

    /// What the change's own steps add to the size of a transaction, if its appends go to `dir`.
    pub(crate) fn load(&self, dir: &Path) -> Load {
        let appends = self.appended().map(|(label, data)| Load::of_append(dir, label.len() + data.len()));
        self.ops.iter().map(Op::load).chain(appends).sum()
    }

    /// How many bytes of data the change stores. A deletion stores none.
    pub(crate) fn stored_bytes(&self) -> usize {
        self.value_sizes().sum()
    }

    pub(crate) fn largest_value(&self) -> usize {
        self.value_sizes().max().unwrap_or(0)
    }

    fn appended(&self) -> impl Iterator<Item = &(Arc<str>, Bytes)> {
        self.appends.iter().flat_map(|appends| &appends.nodes)
    }

    fn value_sizes(&self) -> impl Iterator<Item = usize> {
        let written = self.ops.iter().map(|op| match op {
            Op::Update { data, .. } | Op::WriteOwned { data, .. } => data.len(),
            _ => 0,
        });
        self.appended().map(|(_, data)| data.len()).chain(written)
    }
}

impl Signals {
    fn merge(&mut self, Self { wakes, touches, events, tombstones }: Self) {
        self.wakes |= wakes;
        self.touches.extend(touches);
        self.events.extend(events);
        self.tombstones.extend(tombstones);
    }
}
