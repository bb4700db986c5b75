//! The handles on a claim. They turn calls into the events of the state machine, and carry out its actions.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::SetOnce;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, sleep, timeout};

use super::grant::{ClaimValidity, Grant};
use super::state::{Action, ClaimState, Event, LockNotes, Settle};
use crate::base::{Error, ErrorKind, MutexExt, Result};
use crate::commit::{CommitCallback, Rejection, WriteOutcome, WriteRequest};
use crate::consume::source::Source;
use crate::context::Running;
use crate::maintenance::{Chore, FollowUp};
use crate::message::transition::{self, Authority, SettleContext, Verdict};
use crate::message::{Change, LockRecord, Stored};
use crate::owner::Owner;
use crate::schema::layout::Log;
use crate::schema::{Name, QueueControl};
use crate::store::{Freshness, Space};

const REPORT_EVERY: Duration = Duration::from_millis(250);
/// How long a settle that has timed out spends on finding out whether the store is full.
const ASK_WHY: Duration = Duration::from_millis(200);

/// A message that this client has locked and read. Every clone of its job shares it.
pub(crate) struct Claim {
    pub message: Stored,
    pub queue: Name,
    pub token: u64,
    pub max_attempts: u32,
    pub validity: Arc<ClaimValidity>,
    /// The message's fields, once the handler has changed them.
    pub fields: Mutex<Option<String>>,
    /// The log that the message is in, once the store has answered its settle.
    pub settled: SetOnce<Result<Log>>,
    machine: Mutex<Machine>,
}

struct Machine {
    state: ClaimState,
    /// The grant keeps the client open, so it is dropped when the claim is settled, however long the user keeps the job.
    grant: Option<Arc<Grant>>,
}

/// The obligation to settle a claim. Dropping the guard settles the claim too, so no lock is ever forgotten.
pub(crate) struct ClaimGuard {
    pub payload: Bytes,
    /// Whether the user's code holds the guard. If so, dropping the guard fails the message rather than releases it.
    pub is_delivered: bool,
    /// Counts the message as running in this process, once the message has started.
    pub(super) running: Option<Running>,
    pub(super) grant: Arc<Grant>,
    pub(super) claim: Arc<Claim>,
}

/// A claim whose ack is part of a transaction. Dropping it without calling `committed` means that the transaction has
/// failed.
pub(crate) struct TransactionalAck(SettleWrite);

/// The write that removes a claim's lock. The lane has it planned again if the queue's settings change first.
struct SettleWrite {
    grant: Arc<Grant>,
    claim: Arc<Claim>,
    settle: Settle,
    /// When the message was handed out, if it was.
    since: Option<Instant>,
    planned: Option<Planned>,
}

/// What the latest plan of a [`SettleWrite`] will do if it commits.
struct Planned {
    follow_up: FollowUp,
    growth: u64,
    is_cancelled: bool,
}

impl Claim {
    /// A claim with no lock, for a job that a test has built.
    pub(crate) fn without_lock(message: Stored, queue: Name, max_attempts: u32, validity: Arc<ClaimValidity>) -> Self {
        let machine = Mutex::new(Machine { state: ClaimState::without_lock(), grant: None });
        let (fields, settled) = Default::default();
        Self { message, queue, token: 1, max_attempts, validity, fields, settled, machine }
    }

    /// Gives `event` to the state machine, and does what the machine says.
    fn raise(self: &Arc<Self>, grant: &Arc<Grant>, event: Event) {
        let mut machine = self.machine.locked();
        let action = machine.state.handle(event);
        if !machine.state.is_unsettled() {
            machine.grant = None;
        }
        // A lane that has closed answers a settle at once, which raises the next event.
        drop(machine);
        let count_run = |since| grant.source.meters.run_seconds.record(grant.counter.returned(since, true));
        match action {
            Action::SendSettle { settle, since } => {
                since.into_iter().for_each(count_run);
                let mut write = SettleWrite { grant: grant.clone(), claim: self.clone(), settle, since, planned: None };
                let request = write.request(&grant.source.control_cache.current());
                grant.owner.settle(request, write);
            }
            Action::CountAsUnused { since } => _ = grant.counter.returned(since, false),
            Action::CountAsAcked { since, has_late_result } => {
                count_run(since);
                if has_late_result {
                    self.warn_of_late_result();
                }
            }
            Action::WarnOfLateResult => self.warn_of_late_result(),
            // The methods that raise the events for these actions carry them out themselves.
            Action::StartReporting | Action::WriteLock(_) | Action::Lend { .. } | Action::Nothing => {}
        }
    }

    fn warn_of_late_result(&self) {
        tracing::error!(queue = ?self.queue, id = %self.message.id(), "a result was not stored, because a transaction had already acked the message; pass the result to ack_with");
    }

    /// Writes the lock if `event` calls for that, and returns `None` if not. The future gives whether the write has
    /// committed.
    pub(super) fn write_lock(&self, event: Event) -> Option<impl Future<Output = bool> + use<>> {
        // The machine's mutex stays locked, so that this write enters the lane ahead of the settle that deletes the lock.
        let mut machine = self.machine.locked();
        let Action::WriteLock(LockNotes { progress, is_alone }) = machine.state.handle(event) else { return None };
        let grant = machine.grant.as_ref()?;
        let lock = LockRecord { progress, is_alone, ..grant.lock.started() };
        Some(grant.write(transition::rewrite_lock(&self.message, &lock)))
    }

    /// Writes the handler's latest progress report to the lock, at once or after a pause.
    pub(crate) fn report(self: &Arc<Self>, progress: String) {
        let mut machine = self.machine.locked();
        if let (Action::StartReporting, Some(grant)) = (machine.state.handle(Event::Reported(progress)), &machine.grant)
        {
            let claim = self.clone();
            grant.source.engine.runtime.spawn(async move {
                while let Some(written) = claim.write_lock(Event::ReportDue) {
                    tokio::join!(biased; written, sleep(REPORT_EVERY));
                }
            });
        }
    }

    /// Lends the claim to a transaction that will ack it. Fails if the claim is settled, or is in another transaction.
    pub(crate) fn ack_in_transaction(self: &Arc<Self>, result: Option<Bytes>) -> Result<TransactionalAck> {
        let mut machine = self.machine.locked();
        let (Action::Lend { since }, Some(grant)) =
            (machine.state.handle(Event::TransactionBegan), machine.grant.clone())
        else {
            return Err(Error::new(
                ErrorKind::ClaimLost,
                format_args!("{} is settled, or being settled", self.message.id()),
            ));
        };
        let settle = Settle { verdict: Verdict::Complete { result }, can_wait: false };
        Ok(TransactionalAck(SettleWrite { grant, claim: self.clone(), settle, since: Some(since), planned: None }))
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        let name = self.message.address.name();
        self.validity.control_cache.as_ref().is_some_and(|cache| cache.current().cancel_of(name).is_some())
    }

    /// Completes when the claim is lost or in doubt, or the message is cancelled.
    pub(crate) async fn halted(&self) {
        let Some(control_cache) = &self.validity.control_cache else { return self.validity.ended().await };
        tokio::select! {
            biased;
            () = self.validity.ended() => {}
            () = control_cache.cancelled(self.message.address.name(), self.validity.since) => {}
        }
    }
}

impl ClaimGuard {
    pub(super) fn new(grant: &Arc<Grant>, message: Stored, payload: Bytes) -> Self {
        let claim = Claim {
            max_attempts: message.record.max_attempts.unwrap_or(grant.control.settings.max_attempts),
            message,
            queue: grant.source.selection.name.clone(),
            token: grant.token,
            validity: grant.validity.clone(),
            fields: Mutex::default(),
            settled: SetOnce::new(),
            machine: Mutex::new(Machine { state: ClaimState::default(), grant: Some(grant.clone()) }),
        };
        Self { payload, is_delivered: false, running: None, grant: grant.clone(), claim: Arc::new(claim) }
    }

    pub(crate) fn share(&self) -> Arc<Claim> {
        self.claim.clone()
    }

    pub(super) fn raise(&self, event: Event) {
        self.claim.raise(&self.grant, event);
    }

    /// Marks the claim as handed out. Returns `None`, and gives the message up, if the message must not start: its claim
    /// has come into doubt while it was prefetched, or it has been cancelled or has expired.
    pub(crate) fn hand_out(self) -> Option<Self> {
        self.raise(Event::HandedOut { at: Instant::now() });
        if !self.validity.holds() || self.is_cancelled() {
            self.raise(Event::TakenBack);
            return None;
        }
        let record = &self.message.record;
        if record.last_run.is_none() && record.crashes == 0 {
            let waited_ms = self.grant.lock.claimed_at_ms.saturating_sub(record.entered_at_ms());
            self.grant.source.meters.wait_seconds.record(waited_ms as f64 / 1e3);
        }
        self.unless_expired()
    }

    /// Returns `None`, and makes the message dead, if the message has expired.
    pub(crate) fn unless_expired(self) -> Option<Self> {
        let record = &self.message.record;
        if record.expires_at_ms.is_some() && record.has_expired(self.grant.source.engine.ctx.env.now_ms()) {
            self.settle_unused(Verdict::Expire);
            return None;
        }
        Some(self)
    }

    /// Sends the settle at once. The future waits for the store's answer, up to the request timeout.
    pub(crate) fn settle(self, verdict: Verdict) -> impl Future<Output = Result<()>> + Send + use<> {
        self.raise(Event::Settled(Settle { verdict, can_wait: false }));
        let (claim, source) = (self.share(), self.grant.source.clone());
        async move {
            // Callers await thousands of these futures in one task. Tokio's cooperative budget would make that task poll
            // them all many times.
            match source.engine.ctx.in_time(unconstrained(claim.settled.wait())).await {
                Ok(settled) => settled.clone().map(drop),
                Err(timed_out) => Err(explain_timeout(&source, timed_out).await),
            }
        }
    }

    /// Sends the settle without waiting for the answer, so that a worker can go on to its next message.
    pub(crate) fn settle_unawaited(self, verdict: Verdict) {
        self.raise(Event::Settled(Settle { verdict, can_wait: true }));
    }

    /// Settles a message that cannot be run. It counts neither as a run nor towards the consumer's limit.
    pub(crate) fn settle_unused(self, verdict: Verdict) {
        self.raise(Event::TakenBack);
        self.raise(Event::Settled(Settle { verdict, can_wait: false }));
    }

    /// Releases the claims, and waits for the store's answers however long they take.
    pub(crate) async fn release_all(guards: Vec<Self>) {
        let release = |guard: Self| {
            guard.raise(Event::Settled(Settle { verdict: Verdict::Release, can_wait: false }));
            guard.share()
        };
        for claim in guards.into_iter().map(release).collect::<Vec<_>>() {
            claim.settled.wait().await;
        }
    }
}

async fn explain_timeout(source: &Source, timed_out: Error) -> Error {
    let cause = match timeout(ASK_WHY, source.store().space(Freshness::Monotonic)).await {
        Ok(Ok(Some(Space { is_alarmed: true, .. }))) => Space::alarm(),
        _ => timed_out,
    };
    source.refused_settle(Rejection::unknown(cause))
}

impl std::ops::Deref for ClaimGuard {
    type Target = Claim;

    fn deref(&self) -> &Claim {
        &self.claim
    }
}

impl Drop for ClaimGuard {
    fn drop(&mut self) {
        if self.machine.locked().state.is_unsettled() {
            self.raise(Event::Dropped {
                is_valid: self.validity.holds(),
                is_panicking: self.running.is_some() && std::thread::panicking(),
                was_delivered: self.is_delivered,
            });
        }
    }
}

impl TransactionalAck {
    /// The owner of the lock. The transaction must go through this owner's lane.
    pub(crate) fn owner(&self) -> &Owner {
        &self.0.grant.owner
    }

    /// The change that acks the message, under the settings as they were last read. Fails if the message is cancelled.
    pub(crate) fn plan(&mut self) -> Result<Change> {
        let control = self.0.grant.source.control_cache.current().clone();
        if control.cancel_of(self.0.claim.message.address.name()).is_some() {
            Err(cancelled())
        } else {
            Ok(self.0.plan(&control))
        }
    }

    pub(crate) fn committed(self) {
        self.0.claim.raise(&self.0.grant, Event::TransactionEnded { is_committed: true });
        self.0.answered(Ok(()));
    }
}

impl Drop for TransactionalAck {
    fn drop(&mut self) {
        self.0.claim.raise(&self.0.grant, Event::TransactionEnded { is_committed: false });
    }
}

impl SettleWrite {
    /// Plans the change that settles the claim. If the message has been cancelled, the cancel overrides the verdict.
    fn plan(&mut self, control: &QueueControl) -> Change {
        let (ctx, message) = (&self.grant.source.engine.ctx, &self.claim.message);
        let cancel = control.cancel_of(message.address.name());
        let verdict =
            cancel.map_or_else(|| self.settle.verdict.clone(), |reason| Verdict::Cancel { reason: reason.into() });
        let context = SettleContext {
            run: self.since.map(|since| (ctx.name.as_str(), since)),
            fields: self.claim.fields.locked().clone(),
            is_over_budget: ctx.is_over_budget(),
            ..SettleContext::new(&*ctx.env, &control.settings, &ctx.host)
        };
        let change = transition::settle(message, Authority::Lock, verdict, context).under(control);
        let (follow_up, growth) = (FollowUp::of(&change), change.tally().growth());
        self.planned = Some(Planned { follow_up, growth, is_cancelled: cancel.is_some() });
        change
    }

    fn request(&mut self, control: &QueueControl) -> WriteRequest {
        let change = self.plan(control);
        if self.settle.can_wait && !change.is_awaited_by_others() {
            WriteRequest::unhurried(change)
        } else {
            change.into()
        }
    }

    fn answered(&self, outcome: Result<(), Rejection>) {
        let (Self { grant, claim, settle, .. }, Some(planned)) = (self, &self.planned) else { return };
        let (source, chores) = (&grant.source, &grant.source.engine.chores);
        claim.raise(grant, Event::Answered { is_committed: outcome.is_ok() });
        if outcome.is_ok() {
            self.report_commit(planned);
        }
        grant.follow_up(&planned.follow_up);
        chores.note_growth(source.queue(), planned.growth);
        if planned.is_cancelled {
            chores.add(source.queue(), Chore::ForgetCancels);
        }
        let _ = claim.settled.set(match outcome {
            Err(rejection) => Err(source.refused_settle(rejection)),
            Ok(()) if planned.is_cancelled => Err(cancelled()),
            Ok(()) if matches!(settle.verdict, Verdict::Release) => Ok(claim.message.log()),
            Ok(()) => Ok(planned.follow_up.goes_to.unwrap_or(Log::Completed)),
        });
        // This comes last, so that a worker which waits for its locks to go finds every outcome recorded.
        grant.counter.unlocked();
    }

    fn report_commit(&self, Planned { follow_up, is_cancelled, .. }: &Planned) {
        let (meters, verdict) = (&self.grant.source.meters, &self.settle.verdict);
        follow_up.count_in(meters);
        meters.failed.increment((verdict.spends_attempt() && !is_cancelled).into());
        if follow_up.goes_to == Some(Log::Dead) {
            let reason = match verdict {
                Verdict::Bury { reason } => Some(reason.as_str()),
                Verdict::Expire => Some(transition::EXPIRED),
                _ => None,
            };
            tracing::warn!(queue = ?self.claim.queue, id = %self.claim.message.id(), reason, cancelled = is_cancelled, "a message is dead");
        }
    }
}

impl CommitCallback for SettleWrite {
    fn replan(&mut self, control: &QueueControl) -> Option<WriteRequest> {
        tracing::trace!("a settle is planned again under newer settings");
        self.grant.source.control_cache.learn(control);
        Some(self.request(control))
    }

    fn finish(self: Box<Self>, outcome: WriteOutcome) {
        self.answered(outcome.map(drop));
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "it was cancelled while it ran")
}
