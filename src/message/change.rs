//! What a transition asks of the store.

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
/// Only transitions fill in its parts, so that the writes, the counts and the signals always agree.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub(super) queue: QueueId,
    pub(super) ops: Vec<Op>,
    appends: Option<Appends>,
    pub(super) tally: Tally,
    pub(super) signals: Signals,
    /// The version of the queue's settings that it was planned under, which must still hold when it commits.
    settings_version: Option<Version>,
    /// Whether a directory that it needs is to be made if that is missing, as a shard is on first use.
    makes_dirs: bool,
    /// The messages that it completes or deletes.
    pub(super) finished: SmallVec<Uid, 1>,
    /// The buckets from which it removes a message or a lock.
    pub(super) vacated: SmallVec<Place, 1>,
}

/// Nodes to add to whichever bucket of `log` is open when the change is sent.
#[derive(Clone, Debug)]
pub(crate) struct Appends {
    pub log: Log,
    /// Each is a label and a record.
    pub nodes: Vec<(Arc<str>, Bytes)>,
    /// The indexes, among the change's ops, of the writes whose [`Pointer`](super::record::Pointer) must be given that bucket.
    pub pointers: Vec<usize>,
}

/// What a change tells the queue's other clients. A transaction writes each signal once for all of its changes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Signals {
    /// Whether it puts work behind the consumers' cursors, so that they must go back.
    pub wakes: bool,
    /// Nodes to touch, because another client's write or watch depends on their versions.
    pub touches: Vec<Path>,
    /// The wait lists that can move on.
    pub events: Vec<FinishedEvent>,
    /// For removed messages that a child would need to know of.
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

    /// A change of nodes that are no part of any message.
    pub(crate) fn of_ops(queue: QueueId, ops: impl IntoIterator<Item = Op>) -> Self {
        Self { ops: ops.into_iter().collect(), ..Self::new(queue) }
    }

    /// Has the directories that it needs made if they are missing.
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

    /// Adds steps on nodes that are no part of any message.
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

    /// Whether the two are of one queue, and do not differ in the log that they append to or the settings they go by.
    pub(crate) fn can_merge(&self, other: &Self) -> bool {
        self.queue == other.queue
            && self.log().zip(other.log()).is_none_or(|(own, its)| own == its)
            && self.agrees_with(other)
    }

    /// Whether both can commit in one transaction, which they cannot if they went by different settings of one queue.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        self.queue != other.queue
            || self.settings_version.zip(other.settings_version).is_none_or(|(own, its)| own == its)
    }

    /// Takes in all of a change that it [can merge](Self::can_merge) with.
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

    /// Leaves out the step on `path`, if there is one. Returns whether there was.
    pub(crate) fn remove_op(&mut self, path: &Path) -> bool {
        let Some(index) = self.ops.iter().position(|op| op.path() == path) else { return false };
        self.ops.remove(index);
        let pointers = self.appends.iter_mut().flat_map(|appends| &mut appends.pointers);
        pointers.filter(|pointer| **pointer > index).for_each(|pointer| *pointer -= 1);
        true
    }

    /// Allows for a node that the change owns being missing when it should be there, or there when it should be missing.
    pub(crate) fn allow_for_meddling(&mut self, path: &Path) {
        match self.ops.iter_mut().find(|op| op.path() == path) {
            Some(Op::WriteOwned { is_new, .. }) => *is_new = !*is_new,
            _ => _ = self.remove_op(path),
        }
    }

    /// If this change creates a node that `other` deletes, overwrites the node instead, and spares `other` the deletion.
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

    /// The log that it appends to.
    pub(crate) fn log(&self) -> Option<Log> {
        self.appends.as_ref().map(|appends| appends.log)
    }

    /// Its effect on the queue's counts.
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

    /// Whether a waiting message may be able to go on because of it.
    pub(crate) fn stirs_waiting(&self) -> bool {
        !self.signals.events.is_empty() || self.log() == Some(Log::Waiting)
    }

    /// Whether another message or another client may be held up until it commits.
    pub(crate) fn is_awaited_by_others(&self) -> bool {
        let Signals { wakes, touches, events, .. } = &self.signals;
        *wakes || !touches.is_empty() || !events.is_empty() || self.appends.is_some()
    }

    /// Whether it keeps a completed message whose result a child may be waiting for.
    pub(crate) fn may_keep_a_result(&self) -> bool {
        let is_signalled = |&uid: &Uid| self.signals.events.contains(&FinishedEvent::new(WaitListId::Parent(uid), 0));
        self.log() == Some(Log::Completed) && self.finished.iter().any(is_signalled)
    }

    /// The size of its own steps, with its appends going to `dir`.
    pub(crate) fn load(&self, dir: &Path) -> Load {
        let appends = self.appended().map(|(label, data)| Load::of_append(dir, label.len() + data.len()));
        self.ops.iter().map(Op::load).chain(appends).sum()
    }

    /// The bytes of data that it stores, which for a deletion is none.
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
