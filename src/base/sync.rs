//! Locking and waiting.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;
use tokio::task::coop::{Unconstrained, unconstrained};

pub(crate) trait MutexExt<T> {
    /// Locks the mutex and ignores poisoning. Some of these locks are taken in `Drop`, where a second panic would abort.
    fn locked(&self) -> MutexGuard<'_, T>;
}

impl<T> MutexExt<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Waits for an answer without using Tokio's cooperative scheduling budget. Callers await thousands of answers in one task.
/// Once that task's budget was spent, every pending answer would be polled and woken again for each few that complete.
pub(crate) fn answered<T>(answer: oneshot::Receiver<T>) -> Unconstrained<oneshot::Receiver<T>> {
    unconstrained(answer)
}
