//! A task's lock in the hands of a transaction.

use std::sync::Arc;

use bytes::Bytes;

use super::leaving::{Leaving, cancelled};
use super::lock::{HeldLock, Hold, Intent, Parting};
use super::task::Task;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Change;
use crate::message::transition::Verdict;
use crate::owner::{Errand, Owner};
use crate::sync::Lock as _;

/// Dropping it gives the lock back.
pub(crate) struct Loan {
    task: Arc<Task>,
    lock: Option<HeldLock>,
    planned: Option<Leaving>,
}

impl Task {
    pub(crate) fn lend(self: &Arc<Self>) -> Result<Loan> {
        let mut hold = self.hold.locked();
        match std::mem::replace(&mut *hold, Hold::Lent(None)) {
            Hold::Held(lock) => Ok(Loan { task: self.clone(), lock: Some(lock), planned: None }),
            other => {
                *hold = other;
                Err(Error::new(
                    ErrorKind::ClaimLost,
                    format_args!("{} is settled, or being settled", self.message.id()),
                ))
            }
        }
    }
}

impl Loan {
    pub(crate) fn owner(&self) -> Option<&Arc<Owner>> {
        self.lock.as_ref().map(|lock| &lock.grant().standing.owner)
    }

    /// The change that acks the message, by the rules as they were last read.
    pub(crate) fn plan(&mut self, result: Option<Bytes>) -> Result<Change> {
        let (lock, task) = (self.lock.as_ref().ok_or_else(Error::closed)?, &self.task);
        let parting = Parting::by(Intent::Settle(Verdict::Complete { result }));
        let leaving = self.planned.insert(Leaving::new(lock, task.message.slot.clone(), Some(task.clone()), parting));
        let change = leaving.plan(&lock.grant().source.rulebook.current());
        if leaving.is_cancelled { Err(cancelled()) } else { Ok(change) }
    }

    /// The last plan has committed.
    pub(crate) fn spend(mut self) {
        if let Some((mut lock, leaving)) = self.lock.take().zip(self.planned.take()) {
            lock.spend();
            Box::new(leaving).finish(Ok(Default::default()));
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let returned = self.lock.take().map_or(Hold::Gone, Hold::Held);
        let lent = std::mem::replace(&mut *self.task.hold.locked(), returned);
        if let Hold::Lent(Some(parting)) = lent {
            self.task.give_up(parting);
        }
    }
}
