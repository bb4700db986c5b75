//! What a worker has been told to do, and what it reports of a run.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

use super::failure::Failure;
use crate::api::Queue;
use crate::base::Result;
use crate::consume::ClaimGuard;
use crate::message::transition::Verdict;

#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) slots: usize,
    pub(super) pause: Duration,
    pub(super) timeout: Option<Duration>,
    pub(super) backoff: Option<Duration>,
    pub(super) shutdown_timeout: Duration,
}

/// Whether to go on.
pub(super) type StopRule = Box<dyn FnMut(&WorkLog) -> bool + Send>;

/// What a worker did in one run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkLog {
    /// Handlers that ran to their end, those that failed included.
    pub processed: u64,
    /// Handlers that returned an error, panicked or ran out of time. A snooze is not a failure.
    pub failed: u64,
    /// Handlers that were stopped, by the shutdown timeout, by a cancel or because their claim was in doubt, or that
    /// released their message.
    pub cancelled: u64,
    /// Transactions that tried to claim messages.
    pub claims: u64,
    /// Those among them that another consumer got in ahead of.
    pub lost_races: u64,
}

/// Starts the handler, or gives `None` if the payload does not decode.
pub(super) type Handler = Arc<dyn Fn(ClaimGuard) -> Option<(ClaimGuard, Handling)> + Send + Sync>;
pub(super) type Handling = BoxFuture<'static, Result<Verdict, Failure>>;

pub(super) struct Route {
    pub(super) queue: Queue<()>,
    pub(super) handler: Handler,
}
