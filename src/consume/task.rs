//! What a claim shares with its handler.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::SetOnce;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::lock::Hold;
use super::rulebook::Rulebook;
use crate::error::Result;
use crate::layout::Log;
use crate::message::{self, Stored, transition};
use crate::name::Name;
use crate::owner::Term;
use crate::sync::Lock;

const REPORT_EVERY: Duration = Duration::from_millis(250);

pub(crate) struct Task {
    pub message: Stored,
    pub queue: Name,
    pub token: u64,
    pub max_attempts: u32,
    pub tenure: Arc<Tenure>,
    /// The message's fields, once the handler has changed them.
    pub fields: Mutex<Option<String>>,
    pub(super) hold: Mutex<Hold>,
    /// The log that the message is in once the store has answered its settle.
    pub settled: SetOnce<Result<Log>>,
    progress: Mutex<Progress>,
    /// What the lock holds, once that has been written again since the claim.
    rewritten: Mutex<Option<Box<message::Lock>>>,
}

/// For how long a claim can be relied on.
pub(crate) struct Tenure {
    pub since: Instant,
    pub term: Arc<Term>,
    pub destroyed: CancellationToken,
    /// `None` for a job that a test has built.
    pub rulebook: Option<Arc<Rulebook>>,
}

#[derive(Default)]
struct Progress {
    unsent: Option<String>,
    is_reporting: bool,
}

impl Tenure {
    pub(crate) fn holds(&self) -> bool {
        self.term.holds() && !self.destroyed.is_cancelled()
    }

    pub(crate) async fn ended(&self) {
        self.destroyed.run_until_cancelled(self.term.ended()).await;
    }
}

impl Task {
    /// It has no lock yet.
    pub(crate) fn new(message: Stored, queue: Name, token: u64, max_attempts: u32, tenure: Arc<Tenure>) -> Self {
        let (fields, hold, settled, progress, rewritten) = Default::default();
        Self { message, queue, token, max_attempts, tenure, fields, hold, settled, progress, rewritten }
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.tenure.rulebook.as_ref().is_some_and(|book| book.current().cancel_of(self.message.slot.name()).is_some())
    }

    /// Completes when the claim is lost or in doubt, or the message is cancelled.
    pub(crate) async fn halted(&self) {
        let Some(rulebook) = &self.tenure.rulebook else { return self.tenure.ended().await };
        tokio::select! {
            biased;
            () = self.tenure.ended() => {}
            () = rulebook.cancelled(self.message.slot.name(), self.tenure.since) => {}
        }
    }

    /// Writes the latest report to the lock, now or after a pause.
    pub(crate) fn report(self: &Arc<Self>, progress: String) {
        let mut state = self.progress.locked();
        state.unsent = Some(progress);
        let runtime = self.hold.locked().grant().map(|grant| grant.source.engine.runtime.clone());
        if let Some(runtime) = runtime.filter(|_| !std::mem::replace(&mut state.is_reporting, true)) {
            runtime.spawn(self.clone().keep_reporting());
        }
    }

    async fn keep_reporting(self: Arc<Self>) {
        loop {
            let is_written = {
                let mut state = self.progress.locked();
                let is_written = state
                    .unsent
                    .take()
                    .and_then(|progress| self.rewrite_lock(move |lock| lock.progress = Some(progress)));
                state.is_reporting = is_written.is_some();
                is_written
            };
            let Some(is_written) = is_written else { return };
            tokio::join!(biased; is_written, tokio::time::sleep(REPORT_EVERY));
        }
    }

    /// Writes to the lock that the message has started, and whether it is the only one running in the process.
    pub(super) fn note_start(&self, is_alone: bool) -> Option<BoxFuture<'static, bool>> {
        self.rewrite_lock(|lock| lock.is_alone = is_alone)
    }

    /// `None` if the task does not have its lock. The future says whether the write has committed.
    fn rewrite_lock(&self, edit: impl FnOnce(&mut message::Lock)) -> Option<BoxFuture<'static, bool>> {
        // With the hold locked, so that the write is in the lane ahead of whatever deletes the lock.
        let (hold, mut rewritten) = (self.hold.locked(), self.rewritten.locked());
        let grant = hold.grant()?;
        let lock = rewritten.get_or_insert_with(|| Box::new(grant.lock.started()));
        edit(lock);
        Some(Box::pin(grant.write(transition::rewrite_lock(&self.message, lock))))
    }
}
