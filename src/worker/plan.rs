//! A worker's routes and options, which the builder passes to a run, and the `WorkLog` that the run returns.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

use super::failure::Failure;
use crate::api::Queue;
use crate::base::Result;
use crate::consume::ClaimGuard;
use crate::message::transition::Verdict;

/// A worker's concurrency and timing options.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) slots: usize,
    pub(super) pause: Duration,
    pub(super) timeout: Option<Duration>,
    pub(super) backoff: Option<Duration>,
    pub(super) shutdown_timeout: Duration,
}

/// The user's rule from `run_while`. The worker stops when the rule returns `false`.
pub(super) type StopRule = Box<dyn FnMut(&WorkLog) -> bool + Send>;

/// What a worker did in one run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkLog {
    /// Handlers that ran to their end, those that failed included.
    pub processed: u64,
    /// Handlers that returned an error, panicked or ran out of time. A snooze is not a failure.
    pub failed: u64,
    /// Handlers that released their message, or that were stopped by the shutdown timeout, by a cancel or because their
    /// claim was in doubt.
    pub cancelled: u64,
    /// Transactions that tried to claim messages.
    pub claims: u64,
    /// Those of the `claims` that failed because another consumer claimed a message first.
    pub lost_races: u64,
}

/// A user's handler with its payload type erased. Returns the claim and the handler's future, or `None` if the payload does
/// not decode.
pub(super) type Handler = Arc<dyn Fn(ClaimGuard) -> Option<(ClaimGuard, Handling)> + Send + Sync>;
pub(super) type Handling = BoxFuture<'static, Result<Verdict, Failure>>;

/// A handler, with the queue and the kinds that it handles.
pub(super) struct Route {
    pub(super) queue: Queue<()>,
    pub(super) handler: Handler,
}
