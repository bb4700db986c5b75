//! A locked message, and the ways to give it up. A lock that is dropped is released, so none is ever forgotten.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::source::Source;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Log;
use crate::message::transition::{self, Grip, Occasion, Verdict};
use crate::message::{self, Change, Slot, Stored};
use crate::name::Name;
use crate::owner::{Outcome, Rejection, Standing, Term};
use crate::settings::Settings;
use crate::store::{Freshness, Space};
use crate::sync::Lock as _;

/// How long a settle that has timed out spends on finding out whether the store is full.
const ASK_WHY: std::time::Duration = std::time::Duration::from_millis(200);

/// A message that this client has locked and read.
pub(crate) struct Claim {
    pub task: Arc<Task>,
    pub payload: Bytes,
    /// Whether dropping it is a failure rather than a release.
    pub fails_on_drop: bool,
    lock: Lock,
}

/// What a claim shares with its handler.
pub(crate) struct Task {
    pub message: Stored,
    pub queue: Name,
    pub token: u64,
    pub max_attempts: u32,
    pub tenure: Arc<Tenure>,
    /// The message's fields, once the handler has changed them.
    pub fields: Mutex<Option<String>>,
}

/// For how long a claim can be relied on.
pub(crate) struct Tenure {
    pub term: Arc<Term>,
    pub destroyed: CancellationToken,
}

/// What the locks of one transaction have in common.
pub(super) struct Grant {
    pub source: Arc<Source>,
    pub standing: Standing,
    pub tenure: Arc<Tenure>,
    pub settings: Arc<Settings>,
    pub token: u64,
    pub lock: message::Lock,
}

pub(super) struct Lock {
    grant: Arc<Grant>,
    /// `None` once it has been settled.
    slot: Option<Slot>,
    handed_out: Option<Instant>,
}

/// A settle that is on its way. It goes on whether or not this is kept.
pub(crate) struct Settling {
    outcome: oneshot::Receiver<Outcome>,
    source: Arc<Source>,
}

impl Tenure {
    pub(crate) fn holds(&self) -> bool {
        self.term.holds() && !self.destroyed.is_cancelled()
    }

    pub(crate) async fn ended(&self) {
        self.destroyed.run_until_cancelled(self.term.ended()).await;
    }
}

impl Grant {
    /// Changes a message that stays locked, and says whether that was done.
    fn insist(&self, change: Change) -> impl Future<Output = bool> + use<> {
        let (sender, is_done) = oneshot::channel();
        self.standing.owner.settle(change, move |outcome| _ = sender.send(outcome.is_ok()));
        async { is_done.await.unwrap_or(false) }
    }
}

impl Claim {
    pub(super) fn new(lock: Lock, message: Stored, payload: Bytes) -> Self {
        let Grant { source, tenure, token, settings, .. } = &*lock.grant;
        let (queue, tenure) = (source.selection.name.clone(), tenure.clone());
        let max_attempts = message.record.max_attempts.unwrap_or(settings.max_attempts);
        let task = Task { message, queue, token: *token, max_attempts, tenure, fields: Mutex::new(None) };
        Self { task: Arc::new(task), payload, fails_on_drop: false, lock }
    }

    pub(crate) fn settle(mut self, verdict: Verdict) -> Settling {
        let change = self.plan(verdict, true);
        self.lock.settle_and_tell(change)
    }

    /// For a worker, which goes on to its next message meanwhile.
    pub(crate) fn settle_unawaited(mut self, verdict: Verdict) {
        let mut change = self.plan(verdict, true);
        change.is_unhurried = change.log().is_none() && !change.wakes;
        self.lock.settle(change, None);
    }

    pub(crate) fn release(mut self) -> Settling {
        self.lock.settle_and_tell(transition::release(&self.task.message.slot))
    }

    /// Makes dead a message that was handed out and turned out to be of no use. It does not count towards a limit.
    pub(crate) fn bury(mut self, reason: String) {
        self.lock.take_back();
        let change = self.plan(Verdict::Bury { reason }, false);
        self.lock.settle(change, None);
    }

    /// For a message that is unique until it starts. It may start once this gives `true`; any sooner, an equal that
    /// is published after the start could be taken for a duplicate. Call it before the task is shared.
    pub(crate) fn free_digest(&mut self) -> Option<BoxFuture<'static, bool>> {
        self.task.message.record.unique.as_ref()?;
        let change = transition::free_digest(&mut Arc::get_mut(&mut self.task)?.message)?;
        Some(Box::pin(self.lock.grant.insist(change)))
    }

    /// From when this gives `true`, the death of this process counts against the message.
    pub(crate) fn start_suspect(&self) -> impl Future<Output = bool> + use<> {
        self.lock.grant.insist(transition::start_suspect(&self.task.message, &self.lock.grant.lock))
    }

    fn plan(&self, verdict: Verdict, has_run: bool) -> Change {
        let Grant { source, settings, .. } = &*self.lock.grant;
        let (ctx, Task { message, queue, fields, .. }) = (&source.engine.ctx, &*self.task);
        let run = self.lock.handed_out.filter(|_| has_run).map(|since| (ctx.name.as_str(), since));
        let occasion = Occasion { env: &*ctx.env, settings, host: &ctx.host, run, fields: fields.locked().take() };
        let change = transition::settle(message, Grip::Lock, verdict, occasion);
        if run.is_some() && change.log() == Some(Log::Dead) {
            tracing::warn!(?queue, id = %message.id(), attempts = message.record.attempts.saturating_add(1), "a message is dead");
        }
        change
    }

    /// `None` if the claim has come into doubt while it waited. It is then released.
    pub(super) fn hand_out(mut self) -> Option<Self> {
        self.lock.handed_out = Some(Instant::now());
        if !self.task.tenure.holds() {
            self.lock.take_back();
            return None;
        }
        Some(self)
    }

    pub(super) fn weight(&self) -> usize {
        self.task.message.slot.label.weight()
    }

    pub(super) fn is_from(&self, source: &Arc<Source>) -> bool {
        Arc::ptr_eq(&self.lock.grant.source, source)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // One that was given up because its claim is in doubt has not failed.
        if self.fails_on_drop && self.lock.slot.is_some() && self.task.tenure.holds() {
            let error = "the delivery was dropped without being settled".to_owned();
            let change = self.plan(Verdict::Fail { error, backoff: None }, true);
            self.lock.settle(change, None);
        }
    }
}

impl Lock {
    pub(super) fn new(grant: &Arc<Grant>, slot: Slot) -> Self {
        Self { grant: grant.clone(), slot: Some(slot), handed_out: None }
    }

    /// For a message that turned out to be gone.
    pub(super) fn give_back(mut self) {
        if let Some(change) = self.slot.as_ref().map(transition::unlock) {
            self.settle(change, None);
        }
    }

    /// Releases a message that this consumer cannot read, and keeps it from taking that one again.
    pub(super) fn set_aside(self) {
        self.grant.source.selection.set_aside.locked().extend(self.slot.as_ref().map(|slot| slot.label.uid));
    }

    fn take_back(&mut self) {
        if let Some(since) = self.handed_out.take() {
            self.grant.source.inbox.returned(since, false);
        }
    }

    fn settle_and_tell(&mut self, change: Change) -> Settling {
        let (sender, outcome) = oneshot::channel();
        self.settle(change, Some(sender));
        Settling { outcome, source: self.grant.source.clone() }
    }

    fn settle(&mut self, change: Change, tell: Option<oneshot::Sender<Outcome>>) {
        let Some(Slot { bucket, .. }) = self.slot.take() else { return };
        let (source, wakes, is_kept) = (self.grant.source.clone(), change.wakes, change.log() == Some(Log::Completed));
        if let Some(since) = self.handed_out.take() {
            source.inbox.returned(since, true);
        }
        self.grant.standing.owner.settle(change, move |outcome| {
            if wakes {
                source.ask_for_restart();
            }
            if is_kept {
                source.engine.trimmer.note_completions(source.queue());
            }
            source.engine.trimmer.note(&bucket);
            source.inbox.unlocked();
            tell.map(|sender| sender.send(outcome));
        });
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(slot) = &self.slot {
            self.settle(transition::release(slot), None);
        }
    }
}

impl Settling {
    /// Waits for the store's answer, up to the request timeout.
    pub(crate) async fn confirmed(self) -> Result<()> {
        let Engine { ctx, closing, .. } = &*self.source.engine;
        let outcome = match ctx.in_time(self.outcome).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(Rejection::unknown(Error::closed())),
            Err(timed_out) => match timeout(ASK_WHY, ctx.store.space(Freshness::Monotonic)).await {
                Ok(Ok(Some(Space { is_alarmed: true, .. }))) => Err(Rejection::unknown(Space::alarm())),
                _ => Err(Rejection::unknown(timed_out)),
            },
        };
        outcome.map(drop).map_err(|rejection| match rejection {
            Rejection::Fenced if closing.is_cancelled() => Error::closed(),
            Rejection::Fenced => Error::new(
                ErrorKind::ClaimLost,
                "the claim was lost: this client was out of touch for longer than its orphan grace",
            ),
            Rejection::Conflict { .. } | Rejection::Outdated => {
                Error::new(ErrorKind::Unreadable, "the message's nodes were changed by hand")
            }
            Rejection::QueueGone => self.source.destroyed(),
            Rejection::Failed(error) => error,
        })
    }

    /// Waits for the store's answer, whatever it is and however long it takes.
    pub(super) async fn finished(self) {
        let _ = self.outcome.await;
    }
}
