//! Locking and waiting.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;
use tokio::task::coop::{Unconstrained, unconstrained};

pub(crate) trait MutexExt<T> {
    /// Ignores poisoning, since `Drop` takes some of these locks, where a second panic would abort.
    fn locked(&self) -> MutexGuard<'_, T>;
}

impl<T> MutexExt<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Waits for an answer outside Tokio's budget. Callers await thousands of these in one task, and once its budget is spent
/// each of them would be polled and woken again for every few that complete.
pub(crate) fn answered<T>(answer: oneshot::Receiver<T>) -> Unconstrained<oneshot::Receiver<T>> {
    unconstrained(answer)
}
