//! A message that this client has locked and read.

use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::lock::{Grant, HeldLock, Hold, Intent, Parting};
use super::source::Source;
use super::task::Task;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::message::Stored;
use crate::message::transition::{self, Verdict};
use crate::owner::{Outcome, Rejection};
use crate::quarantine::Running;
use crate::store::{Freshness, Space};
use crate::sync::{Lock as _, answered};

/// How long a settle that has timed out spends on finding out whether the store is full.
const ASK_WHY: std::time::Duration = std::time::Duration::from_millis(200);

pub(crate) struct Claim {
    pub task: Arc<Task>,
    pub payload: Bytes,
    /// Whether dropping it is a failure rather than a release.
    pub fails_on_drop: bool,
    /// From when it starts.
    pub(super) running: Option<Running>,
    grant: Arc<Grant>,
    is_settled: bool,
}

/// A settle that is on its way. It goes on whether or not this is kept.
pub(crate) struct Settling {
    outcome: oneshot::Receiver<Outcome>,
    source: Arc<Source>,
}

impl Claim {
    pub(super) fn new(lock: HeldLock, message: Stored, payload: Bytes) -> Self {
        let grant = lock.grant().clone();
        let max_attempts = message.record.max_attempts.unwrap_or(grant.rules.settings.max_attempts);
        let task =
            Task::new(message, grant.source.selection.name.clone(), grant.token, max_attempts, grant.tenure.clone());
        *task.hold.locked() = Hold::Held(lock);
        Self { task: Arc::new(task), payload, fails_on_drop: false, running: None, grant, is_settled: false }
    }

    pub(crate) fn settle(self, verdict: Verdict) -> Settling {
        self.give_up_and_tell(Intent::Settle(verdict))
    }

    /// For a worker, which goes on to its next message meanwhile.
    pub(crate) fn settle_unawaited(mut self, verdict: Verdict) {
        self.give_up(Parting { is_unhurried: true, ..Parting::by(Intent::Settle(verdict)) });
    }

    pub(crate) fn release(self) -> Settling {
        self.give_up_and_tell(Intent::Release)
    }

    /// Makes dead a message that was handed out and turned out to be of no use. It does not count towards a limit.
    pub(crate) fn bury(mut self, verdict: Verdict) {
        self.with_lock(HeldLock::take_back);
        self.give_up(Parting::by(Intent::Settle(verdict)));
    }

    /// Makes the message dead if it is too late to start it.
    pub(crate) fn unless_expired(self) -> Option<Self> {
        let record = &self.task.message.record;
        if record.expires_at_ms.is_some() && record.has_expired(self.engine().ctx.env.now_ms()) {
            self.bury(Verdict::Expire);
            return None;
        }
        Some(self)
    }

    /// For a message that is unique until it starts. It may start once this gives `true`; any sooner, an equal that
    /// is published after the start could be taken for a duplicate. Call it before the task is shared.
    pub(super) fn free_digest(&mut self) -> Option<BoxFuture<'static, bool>> {
        self.task.message.record.unique.as_ref()?;
        let change = transition::free_digest(&mut Arc::get_mut(&mut self.task)?.message)?;
        Some(Box::pin(self.grant.write(change)))
    }

    /// `None` if the claim has come into doubt while it waited, or the message has been cancelled or has expired. It is then
    /// given up.
    pub(super) fn hand_out(self) -> Option<Self> {
        self.with_lock(|lock| lock.handed_out = Some(Instant::now()));
        if !self.task.tenure.holds() || self.task.is_cancelled() {
            self.with_lock(HeldLock::take_back);
            return None;
        }
        let record = &self.task.message.record;
        if record.last_run.is_none() && record.crashes == 0 {
            let waited_ms = self.grant.lock.claimed_at_ms.saturating_sub(record.entered_at_ms());
            self.grant.source.meters.wait_seconds.record(waited_ms as f64 / 1e3);
        }
        self.unless_expired()
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.grant.source.engine
    }

    pub(super) fn max_crashes(&self) -> u32 {
        self.grant.rules.settings.max_crashes
    }

    pub(super) fn weight(&self) -> usize {
        self.task.message.slot.label.weight()
    }

    pub(super) fn is_from(&self, source: &Arc<Source>) -> bool {
        Arc::ptr_eq(&self.grant.source, source)
    }

    pub(super) fn with_lock(&self, act: impl FnOnce(&mut HeldLock)) {
        if let Hold::Held(lock) = &mut *self.task.hold.locked() {
            act(lock);
        }
    }

    fn give_up_and_tell(mut self, intent: Intent) -> Settling {
        let (sender, outcome) = oneshot::channel();
        self.give_up(Parting { tell: Some(sender), ..Parting::by(intent) });
        Settling { outcome, source: self.grant.source.clone() }
    }

    fn give_up(&mut self, parting: Parting) {
        self.is_settled = true;
        self.task.give_up(parting);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.is_settled {
            // One that was given up because its claim is in doubt has not failed.
            let error = match () {
                () if !self.task.tenure.holds() => None,
                // Released, it would cause the same panic again at once, and for ever.
                () if self.running.is_some() && std::thread::panicking() => Some("its consumer panicked"),
                () => self.fails_on_drop.then_some("the delivery was dropped without being settled"),
            };
            let fail = |error: &str| Intent::Settle(Verdict::Fail { error: error.into(), backoff: None });
            self.give_up(Parting::by(error.map_or(Intent::Release, fail)));
        }
    }
}

impl Settling {
    /// Waits for the store's answer, up to the request timeout.
    pub(crate) async fn confirmed(self) -> Result<()> {
        let ctx = &self.source.engine.ctx;
        let outcome = match ctx.in_time(answered(self.outcome)).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(Rejection::unknown(Error::closed())),
            Err(timed_out) => match timeout(ASK_WHY, ctx.store.space(Freshness::Monotonic)).await {
                Ok(Ok(Some(Space { is_alarmed: true, .. }))) => Err(Rejection::unknown(Space::alarm())),
                _ => Err(Rejection::unknown(timed_out)),
            },
        };
        outcome.map(drop).map_err(|rejection| self.source.refused_settle(rejection))
    }

    /// Waits for the store's answer, whatever it is and however long it takes.
    pub(super) async fn finished(self) {
        let _ = self.outcome.await;
    }
}
