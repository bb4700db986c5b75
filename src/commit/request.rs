//! The write request, which is what a sender gives to a lane.

use smallvec::SmallVec;

use crate::message::Change;
use crate::schema::QueueId;
use crate::schema::layout::Log;
use crate::store::{Op, Path};

/// A queue, and one of its logs.
pub(crate) type LogKey = (QueueId, Log);

/// Changes to any queues, and steps that are in no queue, which all commit together or not at all.
#[derive(Debug, Default)]
pub(crate) struct WriteRequest {
    /// Steps on the root's own nodes, or on a user's keys.
    pub(super) ops: Vec<Op>,
    pub(super) changes: SmallVec<Change, 1>,
    /// Nodes to read once the request has committed.
    pub(super) then_read: Vec<Path>,
    pub(super) company: Company,
}

/// Whether a request shares its transaction with others.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Company {
    /// The request shares a transaction with whatever is waiting when the lane is free.
    #[default]
    Any,
    /// Nobody waits for the request, so it may be held back a moment for others to join it.
    WorthWaitingFor,
    /// The request goes alone. The store may refuse it for a reason of its own, which must not fail other requests.
    None,
}

impl WriteRequest {
    pub(crate) fn new(ops: Vec<Op>, changes: Vec<Change>) -> Self {
        Self { ops, changes: changes.into(), ..Self::default() }
    }

    /// A request for a change that nobody is waiting for.
    pub(crate) fn unhurried(change: Change) -> Self {
        Self { company: Company::WorthWaitingFor, ..change.into() }
    }

    /// Gives the request a transaction of its own.
    pub(crate) fn alone(self) -> Self {
        Self { company: Company::None, ..self }
    }

    pub(crate) fn then_reading(self, then_read: Vec<Path>) -> Self {
        Self { then_read, ..self }
    }

    /// Adds `change`, merging it into one of the request's changes if possible. The lane then has only one change to place
    /// for each log.
    pub(crate) fn merge(&mut self, change: Change) {
        match self.changes.iter_mut().find(|own| own.can_merge(&change)) {
            Some(own) => own.merge(change),
            None => self.changes.push(change),
        }
    }

    pub(crate) fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// The logs that the request appends to.
    pub(super) fn logs(&self) -> impl Iterator<Item = LogKey> {
        self.changes.iter().filter_map(|change| Some((change.queue(), change.log()?)))
    }

    /// All the request's steps except the appends.
    pub(super) fn all_ops(&self) -> impl Iterator<Item = &Op> {
        self.ops.iter().chain(self.changes.iter().flat_map(Change::ops))
    }
}

impl From<Change> for WriteRequest {
    fn from(change: Change) -> Self {
        Self { changes: SmallVec::from([change]), ..Self::default() }
    }
}
